"""Findings that say what a poor accuracy means, and the items on which two rewards disagree."""

from pathlib import Path

import numpy as np
import pytest
import tiny

from prefloop.stats.diagnosis import Diagnosis

RANDOM = np.random.default_rng(0)
LONGER = RANDOM.random(600) < 0.65


def chance(share):
    return RANDOM.random(600) < share


@pytest.mark.parametrize(
    ("wins", "said"),
    [
        (np.arange(600) % 2 == 0, "has learned nothing"),
        (chance(np.where(LONGER, 0.85, 0.15)), "mostly follows length"),
        (chance(np.where(LONGER, 0.9, 0.7)), None),
        (chance(0.62), None),
        (chance(0.3), "below chance"),
        (np.arange(12) < 8, "12 pairs cannot show"),
    ],
)
def test_a_reward_that_knows_nothing_or_only_length_is_called_so(wins, said):
    count = len(wins)
    sentences = list(Diagnosis(wins, np.zeros(count), ["en"] * count, range(count)).on_learning(LONGER[:count]))
    assert [said in sentence for sentence in sentences] == ([True] if said else [])


def test_truncation_is_named_only_for_a_language_that_is_behind_and_cut_more():
    languages = np.resize(["en", "th", "de"], 600)
    cut = chance(np.where(languages == "th", 0.7, 0.03))

    def said(wins):
        return " ".join(Diagnosis(wins, cut, languages.tolist(), range(600)).on_truncation())

    assert "may explain why th is behind" in said(chance(np.where(cut, 0.5, 0.9)))
    assert "may explain" not in said(chance(np.where(languages == "de", 0.5, 0.9)))
    assert said(np.ones(600)) == ""


def test_rm_and_bench_split_their_accuracy_by_truncation(run, scorer):
    rows = [{"prompt": "word " * 80 * (n % 3 == 0) + f"Q{n}", "chosen": f"a{n}", "rejected": "b"} for n in range(9)]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    trained = run("rm", model=scorer, data=data, eval_data=data, max_length=64)
    right = np.array(
        [np.subtract(*row["scores"]) > 0 for row in tiny.read_rows(trained.folder / "validation_scores.jsonl")]
    )
    expected = {"truncated": (right[::3].mean(), 3), "whole": (np.delete(right, [0, 3, 6]).mean(), 6)}
    bench = run("bench", "reward=model", f"reward.path={trained.folder}", data=data)
    for figures in (trained.summary["validation"], bench.summary):
        assert {name: (part["value"], part["n"]) for name, part in figures["by_truncation"].items()} == expected


def test_a_report_lists_the_items_on_which_two_rewards_disagree(run, function_reward):
    pairs = [("long yes", "no"), ("yes", "<i>long no"), ("long enough", "yes"), ("no", "long yes")]
    rows = [
        {"id": n, "prompt": f"Q{n}", "chosen": chosen, "rejected": rejected}
        for n, (chosen, rejected) in enumerate(pairs)
    ]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    run("bench", *function_reward("len(r)"), data=data, out="length")
    run("bench", *function_reward("float('yes' in r)"), data=data, out="content")
    report = run("report", "runs=[length,content]")
    lines = tiny.read_rows(report.folder / "disagreements.jsonl")
    assert [(line["id"], line["right"], line["chosen"]) for line in lines] == [
        (1, "content", "yes"),
        (2, "length", "long enough"),
    ]
    assert "&lt;i&gt;long no" in (report.folder / "report.html").read_text().partition("content and length disagree")[2]
    Path("length/mistakes.jsonl").unlink()  # Some stored runs lack it.
    lines = tiny.read_rows(run("report", "runs=[length,content]", out="older").folder / "disagreements.jsonl")
    assert sorted((line["id"], "chosen" in line) for line in lines) == [(1, False), (2, True)]
