"""One row for each vote: gathering them, and what they say of the raters."""

import json
from math import log
from pathlib import Path

import numpy as np
import pytest
import tiny
import voting
import weights
from scipy.special import expit

from prefloop.core.errors import UserError
from prefloop.data.cleaning.selection import SelectionConfig, select
from prefloop.data.labels import support
from prefloop.data.records import Group
from prefloop.eval.raters import Votes
from prefloop.stats.reliability import rater_log_odds

HONEST = {name: voting.honest(0.85) for name in ("ana", "bo", "cy", "di")}


def vote(prompt, a, b, winner, rater):
    return {"prompt": prompt, "response_a": a, "response_b": b, "winner": winner, "rater": rater}


BALLOTS = [
    vote("P", "yes it is", "no", "a", "Ana"),
    vote("P ", "no", "yes\xa0it is ", "b", "Bo"),
    vote("P", "no", "yes it is", "a", "Cy"),
    vote("Q", "one", "three", "a", "Ana"),
    vote("Q", "one", "three", "B", "ana "),  # She has changed her mind.
    vote("Q", "one", "three", "b", "Bo"),
    vote("R", "left", "right", "a", "Bo"),
    vote("R", "left", "right", "b", "Cy"),
    vote("S", "open", "still", "", ""),
]


def test_votes_become_pairs_with_each_raters_verdict(run):
    result = run("inspect", data=voting.write_csv("votes.csv", BALLOTS))
    summary = result.summary
    counts = {"rows": 9, "gathered": 5, "repeated_votes": 1, "pairs": 2, "ties": 1, "unlabelled": 1}
    assert {key: summary[key] for key in counts} == counts
    assert summary["duplicates"] == summary["contradictions"] == 0
    p, q, r, _ = tiny.read_rows(result.folder / "records.jsonl")
    assert [(row["id"], row["chosen"], row["strength"]) for row in (p, q, r)] == [
        (0, "yes it is", 1),
        (3, "three", 1),
        (6, "left", 0),
    ]
    entries = [(entry["rater"], entry["score"], entry["shown_first"]) for entry in p["meta"]["individual_preference"]]
    assert entries == [("Ana", -1, 1), ("Bo", -1, 2), ("Cy", 1, 2)]
    assert summary["agreement"]["same_side"]["value"] == pytest.approx((1 / 3 + 1 + 0) / 3)
    by_hand = {"Cy": (2, 0, 0.5, 0.5), "Bo": (3, (0.5 + 1 + 0) / 3, 1 / 3, 2 / 3), "Ana": (2, 0.75, 0.5, 1)}
    for raters in (summary["raters"], run("inspect", data=result.folder).summary["raters"]):
        assert list(raters) == list(by_hand)
        for name, rater in raters.items():
            shares = [rater[key]["value"] for key in ("agreement", "picks_first", "picks_longer")]
            assert (rater["votes"], *shares) == pytest.approx(by_hand[name])


def test_training_counts_each_pair_once_and_accounts_for_every_vote(run, scorer):
    data = voting.write_csv("votes.csv", BALLOTS)
    summary = run("rm", model=scorer, data=data, soft_labels=True).summary
    assert [summary[key] for key in ("rows", "pairs", "ties", "gathered", "unvoted")] == [9, 2, 1, 5, 1]
    assert [support(pair) for pair in select(SelectionConfig(data=data)).train] == pytest.approx([2 / 3, 1, 0.5])
    assert len(select(SelectionConfig(data=data, eval_data=data)).held_out) == 3


def test_a_file_for_each_rater_gives_the_same_pairs():
    rows = voting.votes(HONEST, 12, seed=0)
    files = [voting.write_csv(f"{name}.csv", [row for row in rows if row["rater"] == name]) for name in HONEST]

    def verdicts(data):
        return {
            (pair.prompt_key(), pair.responses[0], support(pair)) for pair in select(SelectionConfig(data=data)).train
        }

    assert verdicts(files) == verdicts(voting.write_csv("all.csv", rows))


def test_votes_without_raters_are_gathered_where_most_pairs_repeat_and_otherwise_the_cost_is_named(run):
    rows = [{key: cell for key, cell in row.items() if key != "rater"} for row in voting.votes(HONEST, 20, seed=0)]
    assert select(SelectionConfig(data=voting.write_csv("votes.csv", rows))).counts["gathered"] == 40
    singles = [row | {"prompt": f"Other {index}"} for index, row in enumerate(rows)]
    data = voting.write_csv("mixed.csv", rows + singles)
    assert "less than split ones. gather_votes=true" in select(SelectionConfig(data=data)).note
    assert "gather_votes=true" in run("inspect", data=data).summary["findings"][0]
    gathered = select(SelectionConfig(data=data, gather_votes=True))
    assert (len(gathered.train), gathered.note) == (80, None)


def test_a_run_that_began_with_a_row_for_each_vote_goes_on_so(run, scorer):
    data = voting.write_csv("votes.csv", voting.votes(HONEST, 6, seed=3))
    keys = [
        *weights.sgd(learning_rate=0.1, save_steps=2, max_steps=4),
        f"model={scorer}",
        "batch_size=2",
        f"data={data}",
    ]
    folder = run("rm", *keys, "gather_votes=false", out="old").folder
    expected = weights.saved(folder)
    record = json.loads((folder / "run.json").read_text())
    del record["identity"]["gather_votes"], record["began_with"]
    (folder / "run.json").write_text(json.dumps(record))
    weights.interrupt(folder, after=2)
    assert "gathered" not in run("rm", *keys, out="old").summary
    assert weights.largest_change(weights.saved(folder), expected) < 1e-7


def test_raters_who_guess_or_lean_are_named(run):
    raters = HONEST | {"coin": voting.guessing, "left": voting.always_first, "<b>wordy": voting.always_longer}
    result = run("inspect", data=voting.write_csv("votes.csv", voting.votes(raters, 300, seed=0, per_pair=4)))
    said = "\n".join(result.summary["findings"])
    assert (
        "Rater coin may be guessing" in said and "Rater left picks the response that is shown first in 100.0%" in said
    )
    assert "Rater <b>wordy picks the longer response in" in said
    assert not any(f"Rater {name} " in said for name in HONEST)
    assert "<b>wordy" not in (page := (result.folder / "report.html").read_text()) and "&lt;b&gt;wordy" in page


def test_what_few_raters_can_show_and_what_they_cannot(run):
    alone = voting.votes({"left": voting.always_first, "ana": HONEST["ana"]}, 80, seed=0, per_pair=1)
    side, advice = run("inspect", data=voting.write_csv("alone.csv", alone)).summary["findings"]
    assert side.startswith("Rater left picks the response that is shown first in 100") and "three raters" in advice
    crowd = [vote("P", "x", "y", winner, "crowd") for winner in "aab"]
    assert select(SelectionConfig(data=voting.write_csv("crowd.csv", crowd))).train[0].responses == ("x", "y")


def simulated_findings(raters, pairs, seed, per_pair):
    """As `inspect` does it, without the files."""
    entries = {}
    for row in voting.votes(raters, pairs, seed, per_pair):
        sides = tuple(sorted([row["response_a"], row["response_b"]]))
        entry = {"rater": row["rater"], "shown_first": 1 + sides.index(row["response_a"])}
        entry["score"] = -1 if row[f"response_{row['winner']}"] == sides[0] else 1
        entries.setdefault((row["prompt"], sides), []).append(entry)
    groups = [
        Group(0, [], sides, 1, meta={"overall_preference": -1, "individual_preference": votes})
        for (_, sides), votes in entries.items()
    ]
    votes = Votes(groups, np.arange(len(groups)))
    figures = votes.raters()
    return list(figures), [line for line in votes.findings(figures) if line.startswith("Rater")]


@pytest.mark.slow
@pytest.mark.parametrize(("pairs", "per_pair"), [(200, 3), (400, 2), (60, 5)])
def test_a_guesser_agrees_least_and_honest_raters_are_seldom_accused(pairs, per_pair):
    unequal = {f"r{place}": voting.honest(share) for place, share in enumerate([0.78, 0.8, 0.85, 0.85, 0.9])}
    accused = np.mean([bool(simulated_findings(unequal, pairs, seed, per_pair)[1]) for seed in range(300)])
    planted = [simulated_findings(HONEST | {"coin": voting.guessing}, pairs, seed, per_pair) for seed in range(100)]
    lowest = np.mean([names[0] == "coin" for names, _ in planted])
    named = np.mean([any("coin may be guessing" in line for line in lines) for _, lines in planted])
    print(f"accused {accused:.3f}, lowest {lowest:.2f}, named {named:.2f}")
    assert accused <= 0.07 and lowest >= 0.95 and named >= 0.5


def test_the_raters_accuracies_are_recovered():
    random, accuracies = np.random.default_rng(0), np.array([0.95, 0.8, 0.65, 0.5, 0.3])
    pair, rater = np.divmod(np.arange(5 * 4000), 5)
    side = random.choice([-1, 1], 4000)[pair] * np.where(random.random(len(pair)) < accuracies[rater], 1, -1)
    assert expit(rater_log_odds(pair, rater, side)) == pytest.approx([0.95, 0.8, 0.65, 0.5, 0.5], abs=0.025)
    assert rater_log_odds(np.arange(2), np.arange(2), np.ones(2)) == pytest.approx([log(3)] * 2)  # Nobody checks them.


def test_weighing_lets_a_reliable_rater_outvote_guessers(run):
    raters = dict.fromkeys("abc", voting.honest(0.9)) | dict.fromkeys("wxyz", voting.guessing)
    data = voting.write_csv("votes.csv", voting.votes(raters, 300, seed=0, per_pair=7))

    def right(**keys):
        return np.mean(["good" in pair.responses[0] for pair in select(SelectionConfig(**keys)).train])

    assert right(data=data, weigh_raters=True) > max(0.95, right(data=data) + 0.04)
    assert right(data=data, weigh_raters=True, min_agreement=0.9) > 0.98
    assert right(data=str(run("inspect", data=data).folder), weigh_raters=True) == right(data=data, weigh_raters=True)
    with pytest.raises(UserError, match="weigh_raters: no vote"):
        right(data=tiny.write_rows(Path("pairs.jsonl"), tiny.preference_rows()), weigh_raters=True)
