"""Pairing by saved scores, `score` on samples, and the prompts that no judge is paid for."""

import csv
import json
import re
import shutil
from pathlib import Path

import documents
import pytest
import rules
import tiny
from server import chat_server

from prefloop.core.errors import RunError, UserError

RELEASED = Path(__file__).parents[1] / "fixtures" / "v1" / "longreward"
PAIR_FILES = ("pairs.jsonl", "pairs.trl.jsonl")
LOST = "This one never gets a verdict on its logic."


def contents(result, names=PAIR_FILES):
    return [(result.folder / name).read_bytes() for name in names]


def column(result, file, name):
    return [row[name] for row in tiny.read_rows(result.folder / file)]


def moody(request):
    """Rates by chance, so that weights matter. It finds no statement in "Hello", and cannot rate LOST's logic."""
    kind, response = rules.kind(request), rules.fields(request).get("response")
    if (kind, response) == ("statements", "Hello"):
        return "<none/>"
    if (kind, response) == ("logicality", LOST):
        return "Hm."
    is_rating = kind in ("helpfulness", "logicality", "completeness")
    return f"[[{request['seed'] % 11}]]" if is_rating else rules.judge(request)


@pytest.fixture
def files():
    keys = documents.write(4, samples=3)
    more = [{"id": n, "response": text} for n in range(4) for text in ("Hello", LOST)]
    return keys | {"samples": tiny.write_rows(Path("all.jsonl"), tiny.read_rows(Path(keys["samples"])) + more)}


def test_saved_scores_give_the_pairs_that_the_judge_gives_under_any_weights(run, files, policy):
    weightings = [["helpfulness=0.3", "faithfulness=2.7"], ["logicality=0"], ["helpfulness=0", "completeness=0"]]
    with chat_server(moody) as (url, _):
        judge = documents.reward_keys(url, f"retriever.model={policy}")  # Its tokenizer loads fast.
        first = run("pairs", *judge, **files, min_gap=0.5)
        reruns = [run("pairs", *judge, *(f"reward.weights.{key}" for key in keys), **files) for keys in weightings]
    again = run("pairs", samples=first.folder / "scored.jsonl", min_gap=0.5)
    everything = (*PAIR_FILES, "scored.jsonl", "summary.json")
    assert contents(again, everything) == contents(first, everything)
    assert (first.summary["failures"], first.summary["no_statements"]) == (4, 4)

    source = first  # Each reweighing starts from the last one's file, which must have lost nothing.
    for weights, rerun in zip(weightings, reruns, strict=True):
        source = run("pairs", *(f"weights.{key}" for key in weights), samples=source.folder)
        assert contents(source) == contents(rerun) != contents(first)
        assert column(source, "scored.jsonl", "score") == column(rerun, "scored.jsonl", "score")
        assert source.summary["failures"] == (0 if "logicality=0" in weights else 4)


def test_a_released_runs_scores_give_its_pairs(run):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    assert tiny.read_rows(run("pairs", samples="finished").folder / "pairs.jsonl") == tiny.read_rows(
        Path("finished/pairs.jsonl")
    )
    only = [f"weights.{name}=0" for name in ("helpfulness", "logicality", "faithfulness")]
    completeness = [row["dimensions"]["completeness"] for row in tiny.read_rows(Path("finished/scored.jsonl"))]
    assert column(run("pairs", *only, samples="finished"), "scored.jsonl", "score") == completeness


def test_a_released_run_that_was_scoring_a_prompt_without_a_pair_goes_on(run):
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    with chat_server(rules.judge) as (url, requests):
        result = run("unfinished/config.yaml", f"reward.judge.url={url}", "reward.judge.token_budget=null")
    assert column(result, "scored.jsonl", "score") == [
        row["score"] for row in tiny.read_rows(Path("finished/scored.jsonl"))
    ]
    assert tiny.read_rows(result.folder / "pairs.jsonl") == tiny.read_rows(Path("finished/pairs.jsonl"))
    assert requests and "(0)?" not in json.dumps(requests)


def test_sampled_pairs_come_back_where_ids_and_prompts_repeat(run, policy, function_reward):
    rows = [{"id": n, "prompt": prompt} for n, prompt in [(1, "Why?"), (1, "Warum?"), (2, "Why?"), (1, "Why?")]]
    keys = ("sampling.n=3", "sampling.max_new_tokens=4", "allow_cut_off=true")
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    first = run("pairs", *function_reward("sum(map(ord, r))"), *keys, model=policy, data=data)
    again = run("pairs", samples=first.folder, allow_cut_off=True)
    assert contents(again) == contents(first) and b"sampled_ids" in contents(again)[0]
    assert again.summary == first.summary | {"samples_past_limit": 0} and first.summary["pairs"] == 2


def test_a_table_of_ones_own_scores_is_paired(run):
    data = documents.write(2)["data"]
    with Path("mine.csv").open("w", newline="") as file:
        rows = [(0, "a", "1,5"), (0, "b", "10"), (0, "c", ""), (0, "d", "nan"), (1, "e", "2"), (1, "f", "3")]
        csv.writer(file, delimiter=";").writerows([("ID", "Response", "Score"), *rows])
    result = run("pairs", "data.limit=1", data=data, samples="mine.csv")
    (pair,) = tiny.read_rows(result.folder / "pairs.jsonl")
    assert (pair["chosen"], pair["rejected"], pair["meta"]["rejected_score"]) == ("b", "a", 1.5)
    assert (result.summary["failures"], result.summary["samples_past_limit"]) == (2, 2)


RATED = {"score": 5, "dimensions": {"helpfulness": 4, "logicality": 6, "faithfulness": None, "completeness": None}}


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({}, [], "samples: .* holds no `score`. Set `reward`"),
        ({}, ["dry_run=true"], "holds no `score`"),
        ({"score": "good"}, [], "line 1: score: .*valid number"),
        ({"score": 1}, ["weights.logicality=2"], "weights: .* holds no `dimensions`"),
        (RATED, ["weights.logicality=2"], "Set weights.faithfulness=0 weights.completeness=0"),
        (RATED | {"base_score": 4}, ["weights.logicality=2"], "debiased under the old weights"),
        (RATED, ["weights.logicality=2", "reward=exact"], "weights: weighs saved scores"),
        (RATED, ["hide_document=true"], "hide_document: needs `reward`"),
        (RATED | {"prompt_hash": "abc"}, [], "line 1: this score is for another prompt"),
    ],
)
def test_what_cannot_be_paired_by_is_refused(run, columns, keys, message):
    samples = tiny.write_rows(Path("saved.jsonl"), [{"id": 0, "response": text} | columns for text in "ab"])
    with pytest.raises(UserError, match=message):
        run("pairs", *keys, data=documents.write(1)["data"], samples=samples)


def test_dimensions_without_a_judges_reasons_are_weighed_and_shown(run):
    rows = [
        {"id": 0, "response": text, "dimensions": {"helpfulness": helpful, "faithfulness": faithful}}
        for text, helpful, faithful in [("a", 10, 2), ("b", 2, 6)]
    ]
    keys = {"data": documents.write(1)["data"], "samples": tiny.write_rows(Path("saved.jsonl"), rows)}
    result = run("pairs", "weights.logicality=0", "weights.completeness=0", "weights.faithfulness=3", **keys)
    assert column(result, "scored.jsonl", "score") == [(10 + 3 * 2) / 4, (2 + 3 * 6) / 4]
    assert "faithfulness 6.000" in (result.folder / "report.html").read_text()


def test_score_takes_samples_and_pairs_takes_its_scores(run, function_reward):
    rows = [{"id": 2, "response": "ccc"}, {"id": 0, "response": "a", "finished": False}, {"id": 2, "response": "bb"}]
    keys = {"data": documents.write(3)["data"], "samples": tiny.write_rows(Path("mine.jsonl"), rows)}
    scored = run("score", *function_reward("len(r)"), **keys)
    assert column(scored, "scores.jsonl", "scores") == [[1], [], [3, 2]]
    assert [scored.summary[key] for key in ("rows", "responses", "unanswered", "cut_off")] == [3, 3, 1, 1]
    assert column(run("pairs", samples=scored.folder), "pairs.jsonl", "chosen") == ["ccc"]
    assert run("score", *function_reward("-len(r)"), samples=scored.folder).summary["score"]["value"] == -2


@pytest.fixture
def mostly_hopeless():
    """Only the last of five prompts can give a pair. `!` marks a candidate that was cut off."""
    answers = [["a"], ["a", "bb!"], ["a", "a "], ["a", "b b b"], ["a", "bb", "cccc!"]]
    rows = [{"id": n, "response": a, "finished": "!" not in a} for n, texts in enumerate(answers) for a in texts]
    samples = tiny.write_rows(Path("few.jsonl"), rows)
    return {"data": documents.write(5)["data"], "samples": samples, "max_length_ratio": 2}


def by_length(request):
    return f"[[{len(re.findall('<response>(.*?)</response>', request['messages'][-1]['content'])[-1])}]]"


def judge_at(url):
    return ["reward=judge", f"reward.judge.url={url}", "reward.judge.model=judge"]


def test_no_judge_is_paid_for_a_prompt_that_cannot_give_a_pair(run, mostly_hopeless):
    with chat_server(by_length) as (url, requests):
        forecast = run("pairs", *judge_at(url), **mostly_hopeless, dry_run=True).summary["forecast"]
        result = run("pairs", *judge_at(url), **mostly_hopeless)
        assert all("(4)?" in json.dumps(request) for request in requests)
        assert len(requests) == forecast["reward.judge"]["calls"]["value"] == 3
        everything = run("pairs", *judge_at(url), **mostly_hopeless, judge_all=True)
    reasons = ("too_few_scores", "too_few_finished", "identical", "no_length_match", "pairs")
    assert [result.summary[key] for key in (*reasons, "unjudged", "failures")] == [1, 1, 1, 1, 1, 7, 0]
    assert column(result, "scored.jsonl", "score") == [None] * 7 + [1, 2, 5]
    assert contents(result) == contents(everything) and None not in column(everything, "scored.jsonl", "score")

    assert run("pairs", samples=result.folder, max_length_ratio=2).summary == result.summary
    looser = run("pairs", samples=result.folder, allow_cut_off=True).summary
    assert looser["pairs"] == 1 and "could pair 2 of the prompts" in looser["note"]
    assert run("pairs", samples=everything.folder, allow_cut_off=True).summary["pairs"] == 3


def test_where_no_prompt_can_give_a_pair_nothing_is_paid_and_the_samples_are_kept(run, mostly_hopeless):
    with chat_server(by_length) as (url, requests):
        keys = [*judge_at(url), "min_scored=4", "out=out"]
        assert run("pairs", *keys, **mostly_hopeless, dry_run=True).summary["forecast"] == {}
        with pytest.raises(RunError, match="No prompt gave a pair"):
            run("pairs", *keys, **mostly_hopeless)
        assert not requests
        assert run("pairs", *judge_at(url), samples="out").summary["pairs"] == 2


def test_a_reward_that_costs_nothing_scores_every_prompt(run, mostly_hopeless, function_reward):
    result = run("pairs", *function_reward("len(r)"), **mostly_hopeless)
    assert column(result, "scored.jsonl", "score") == [1, 1, 3, 1, 2, 1, 5, 1, 2, 5]
