from pathlib import Path

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from server import chat_server

from prefloop.core.errors import RunError, UserError
from prefloop.data.records import Sample
from prefloop.train.pairing.rules import PairingRules, choose


@pytest.fixture
def prompts():
    return tiny.write_rows(Path("sft.jsonl"), [{"idx": n, "context": f"Doc {n}", "query": "Why?"} for n in range(4)])


def test_best_is_paired_with_worst_and_every_other_prompt_is_counted(run, prompts, function_reward):
    answers = {0: ["5", "fail", "9", "-1"], 1: ["3", "3.0"], 2: ["4", "fail"]}
    rows = [
        {"idx": f"{n}-{i}", "query": "Why?", "answer": a} for n, texts in answers.items() for i, a in enumerate(texts)
    ]
    samples = tiny.write_rows(Path("samples.jsonl"), rows)
    result = run("pairs", *function_reward("None if r == 'fail' else float(r)"), data=prompts, samples=samples)
    (pair,) = tiny.read_rows(result.folder / "pairs.jsonl")
    assert (pair["id"], pair["chosen"], pair["rejected"], pair["strength"]) == (0, "9", "-1", 1)
    assert pair["prompt"] == [{"role": "user", "content": "Doc 0\n\nWhy?"}]
    assert [row["score"] for row in tiny.read_rows(result.folder / "scored.jsonl")] == [5, None, 9, -1, 3, 3, 4, None]
    counts = {"prompts": 4, "pairs": 1, "ties": 1, "too_few_scores": 2, "failures": 2}
    assert {key: result.summary[key] for key in counts} == counts


def test_sampling_is_seeded_and_its_output_feeds_dpo_and_pairs(run, policy, prompts, function_reward):
    keys = (*function_reward("sum(map(ord, r))"), f"data={prompts}", "allow_cut_off=true")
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
        result = run("pairs", *function_reward("int(r)"), *keys, data=prompts, allow_cut_off=True)
    assert (result.summary["pairs"], result.summary["cut_off"], len(requests)) == (4, 8, 8)
    assert {(r["model"], r["temperature"], r["top_p"], r["max_tokens"]) for r in requests} == {("policy", 0.8, 1, 1024)}


def test_no_pair_at_all_is_an_error(run, policy, prompts, function_reward):
    with pytest.raises(RunError, match=r"No prompt gave a pair: \{'ties': 4\}.*samples=.*scored.jsonl"):
        run(
            "pairs",
            *function_reward("1"),
            "sampling.max_new_tokens=2",
            "allow_cut_off=true",
            model=policy,
            data=prompts,
        )


def test_a_sample_for_an_unknown_prompt_is_refused(run, prompts, function_reward):
    samples = tiny.write_rows(Path("samples.jsonl"), [{"idx": "9-0", "answer": "a"}])
    with pytest.raises(UserError, match="line 1: `data` has no prompt with the id 9"):
        run("pairs", *function_reward("1"), data=prompts, samples=samples)


def test_samples_past_a_limit_are_counted(run, prompts, function_reward):
    samples = tiny.write_rows(Path("samples.jsonl"), [{"id": n // 2, "response": str(n)} for n in range(8)])
    summary = run("pairs", *function_reward("int(r)"), "data.limit=1", data=prompts, samples=samples).summary
    assert (summary["pairs"], summary["samples_past_limit"]) == (1, 6)


def test_each_rule_leaves_out_its_prompt_and_is_counted(run, function_reward):
    """A response is its score, then words. `!` marks one that was cut off."""
    answers = [
        ["9 a!", "7 a", "5 a", "2 a"],  # The best is cut off, so the second best is chosen.
        ["9 a!", "7 a!", "5 a", "2 a"],  # too_few_finished
        ["9 a", "x a", "x b", "2 a"],  # too_few_scores
        ["4 a", "4 a ", "4 a"],  # identical
        ["4 a", "4 b", "4 c"],  # ties
        ["4.4 a", "4.2 a", "4 a"],  # small_gap
        ["9 a b c d e f g h", "6 a b", "1 a b"],  # The best is too long, so the second best is chosen.
        ["9 a b c d e f g h", "6 a b c", "1 a"],  # no_length_match
        ["0.7 a", "0.3 a", "0.2 a"],  # A gap of exactly `min_gap`, which floats put just below it.
    ]
    data = tiny.write_rows(Path("p.jsonl"), [{"idx": n, "context": f"Doc {n}", "query": "Q"} for n in range(9)])
    rows = [{"id": n, "response": a, "finished": "!" not in a} for n, texts in enumerate(answers) for a in texts]
    keys = {"data": data, "samples": tiny.write_rows(Path("samples.jsonl"), rows), "longreward_format": True}
    keys |= {"min_scored": 3, "min_gap": 0.5, "max_length_ratio": 1.5}
    reward = function_reward("None if r[0] == 'x' else float(r.split()[0])")
    result = run("pairs", *reward, **keys)
    assert tiny.read_rows(result.folder / "pairs.longreward.jsonl") == [
        {"idx": n, "context": f"Doc {n}", "query": "Q", "win_response": win, "lose_response": lose}
        for n, win, lose in [(0, "7 a", "2 a"), (6, "6 a b", "1 a b"), (8, "0.7 a", "0.2 a")]
    ]
    reasons = ("too_few_finished", "too_few_scores", "identical", "ties", "small_gap", "no_length_match")
    assert [result.summary[key] for key in (*reasons, "pairs", "cut_off")] == [1] * 6 + [3, 3]
    allowed = run("pairs", *reward, **keys, allow_cut_off=True).folder
    assert [row["chosen"] for row in tiny.read_rows(allowed / "pairs.jsonl")[:2]] == ["9 a!", "9 a!"]


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "c d"]), st.booleans(), st.sampled_from([None, 0, 1, 2]))))
def test_a_pair_is_never_a_tie_a_repeat_a_failure_or_cut_off_and_none_is_better(candidates):
    choice = choose([Sample(text, end) for text, end, _ in candidates], [s for *_, s in candidates], PairingRules())
    sound = [(text, score) for text, finished, score in candidates if finished and score is not None]
    widest = max((a - b for one, a in sound for other, b in sound if one != other), default=0)
    if isinstance(choice, str):
        assert widest == 0
    else:
        (chosen, finished, high), (rejected, also, low) = (candidates[index] for index in choice)
        assert finished and also and chosen != rejected and high - low == widest > 0


def test_when_every_candidate_is_cut_off_nothing_is_scored_and_the_folder_stays_free(run, prompts, function_reward):
    with chat_server(lambda request: (str(request["seed"]), "length")) as (url, requests):
        keys = (f"sampling.url={url}", "sampling.model=policy", "sampling.n=2", f"data={prompts}", "out=out")
        with pytest.raises(RunError, match="allow_cut_off=true"):
            run("pairs", *function_reward("1 / 0"), *keys)
        assert run("pairs", *function_reward("int(r)"), *keys, allow_cut_off=True).summary["pairs"] == 4
    assert len(requests) == 8


def test_a_prompt_that_the_server_refuses_is_counted_and_the_rest_go_on(run, prompts, function_reward):
    def script(request):
        return 400 if "Doc 2" in request["messages"][0]["content"] else str(request["seed"])

    with chat_server(script) as (url, _):
        keys = (f"sampling.url={url}", "sampling.model=policy", "sampling.n=3")
        summary = run("pairs", *function_reward("int(r)"), *keys, data=prompts).summary
    assert [summary[key] for key in ("pairs", "sampling_failures", "responses", "too_few_scores")] == [3, 3, 9, 1]


def test_a_served_policys_document_is_cut_in_the_middle(run, policy, function_reward):
    data = tiny.write_rows(Path("p.jsonl"), [{"context": "Start " + "word " * 500 + "end", "query": "Why?"}])
    with chat_server(lambda request: str(request["seed"])) as (url, requests):
        keys = (f"sampling.url={url}", "sampling.model=policy", "sampling.max_new_tokens=20", "max_length=120")
        assert run("pairs", *function_reward("int(r)"), *keys, model=policy, data=data).summary["truncated"] == 1
    sent = requests[0]["messages"]
    assert sent[0]["content"].startswith("Start") and sent[0]["content"].endswith("end\n\nWhy?")
    assert 80 < len(tiny.tokenizer().apply_chat_template(sent, add_generation_prompt=True)["input_ids"]) <= 100


def test_the_short_context_baseline_sees_no_document_and_its_pairs_keep_theirs(run, prompts, function_reward):
    samples = tiny.write_rows(Path("samples.jsonl"), [{"id": 0, "response": text} for text in ("a", "bb")])
    reward = function_reward("len(r) if prompt == [{'role': 'user', 'content': 'Why?'}] else None")
    folder = run("pairs", *reward, data=prompts, samples=samples, hide_document=True).folder
    (pair,) = tiny.read_rows(folder / "pairs.jsonl")
    assert (pair["prompt"][0]["content"], pair["chosen"]) == ("Doc 0\n\nWhy?", "bb")


def test_the_larger_models_answer_wins(run, prompts):
    def script(request):
        number = request["messages"][0]["content"][4]
        return {"1": "same", "2": ("cut", "length")}.get(number, f"{request['model']} {number}")

    with chat_server(script) as (url, requests):
        keys = (f"sampling.url={url}", "sampling.model=small", "winner=large", f"winner.url={url}")
        result = run("longreward/pairs_larger_model", *keys, data=prompts)
    found = [(row["chosen"], row["rejected"]) for row in tiny.read_rows(result.folder / "pairs.jsonl")]
    assert found == [("large 0", "small 0"), ("large 3", "small 3")]
    assert (result.summary["identical"], result.summary["too_few_finished"], len(requests)) == (1, 1, 8)
