from pathlib import Path

import pytest
import tiny
from server import chat_server

from prefloop.data.errors import RunError, UserError


@pytest.fixture
def prompts():
    return tiny.write_rows(Path("sft.jsonl"), [{"idx": n, "context": f"Doc {n}", "query": "Why?"} for n in range(4)])


def test_best_is_paired_with_worst_and_every_other_prompt_is_counted(run, prompts, function_reward):
    answers = {0: ["5", "fail", "9", "-1"], 1: ["3", "3.0"], 2: ["4", "fail"]}
    rows = [{"idx": f"{n}-{i}", "query": "Why?", "answer": a} for n, own in answers.items() for i, a in enumerate(own)]
    samples = tiny.write_rows(Path("samples.jsonl"), rows)
    result = run("pairs", *function_reward("None if r == 'fail' else float(r)"), data=prompts, samples=samples)
    (pair,) = tiny.read_rows(result.folder / "pairs.jsonl")
    assert (pair["id"], pair["chosen"], pair["rejected"], pair["strength"]) == (0, "9", "-1", 1)
    assert pair["prompt"] == [{"role": "user", "content": "Doc 0\n\nWhy?"}]
    assert [row["score"] for row in tiny.read_rows(result.folder / "scored.jsonl")] == [5, None, 9, -1, 3, 3, 4, None]
    counts = {"prompts": 4, "pairs": 1, "ties": 1, "too_few_scores": 2, "failures": 2}
    assert {key: result.summary[key] for key in counts} == counts


def test_sampling_is_seeded_and_its_output_feeds_dpo_and_pairs(run, policy, prompts, function_reward):
    keys = (*function_reward("sum(map(ord, r))"), f"data={prompts}")
    sampling = (f"model={policy}", "sampling.n=3", "sampling.max_new_tokens=8")
    first, again, other = (
        run("pairs", *keys, *sampling, seed=s, out=f"run{i}").folder for i, s in enumerate((0, 0, 1))
    )
    scored = tiny.read_rows(first / "scored.jsonl")
    assert len({row["response"] for row in scored}) == 12
    assert scored == tiny.read_rows(again / "scored.jsonl") != tiny.read_rows(other / "scored.jsonl")
    rescored = run("pairs", *keys, samples=first / "scored.jsonl").folder
    assert tiny.read_rows(rescored / "pairs.jsonl") == tiny.read_rows(first / "pairs.jsonl")
    assert run("dpo", model=policy, data=first).summary["pairs"] == 4


def test_candidates_from_a_server(run, prompts, function_reward):
    with chat_server(lambda request: (str(request["seed"]), "length")) as (url, requests):
        keys = (f"sampling.url={url}", "sampling.model=policy", "sampling.n=2", "sampling.temperature=0.8")
        result = run("pairs", *function_reward("int(r)"), *keys, data=prompts)
    assert (result.summary["pairs"], result.summary["cut_off"], len(requests)) == (4, 8, 8)
    assert {(r["model"], r["temperature"], r["top_p"], r["max_tokens"]) for r in requests} == {("policy", 0.8, 1, 1024)}


def test_no_pair_at_all_is_an_error(run, policy, prompts, function_reward):
    with pytest.raises(RunError, match=r"No prompt gave a pair: \{'ties': 4\}"):
        run("pairs", *function_reward("1"), "sampling.max_new_tokens=2", model=policy, data=prompts)


def test_a_sample_for_an_unknown_prompt_is_refused(run, prompts, function_reward):
    samples = tiny.write_rows(Path("samples.jsonl"), [{"idx": "9-0", "answer": "a"}])
    with pytest.raises(UserError, match="line 1: `data` has no prompt with the id 9"):
        run("pairs", *function_reward("1"), data=prompts, samples=samples)


def test_samples_past_a_limit_are_counted(run, prompts, function_reward):
    samples = tiny.write_rows(Path("samples.jsonl"), [{"id": n // 2, "response": str(n)} for n in range(8)])
    summary = run("pairs", *function_reward("int(r)"), "data.limit=1", data=prompts, samples=samples).summary
    assert (summary["pairs"], summary["samples_past_limit"]) == (1, 6)
