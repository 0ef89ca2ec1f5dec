"""What is asked of a server before sampling, and what a run can do without it."""

from pathlib import Path

import documents
import pytest
import rules
import tiny
from server import chat_server

from prefloop.core.errors import RunError, UserError

SMALL = ["sampling.n=3", "sampling.max_new_tokens=4", "allow_cut_off=true"]


@pytest.fixture
def data():
    return tiny.write_rows(Path("rows.jsonl"), [{"prompt": f"Question {n}?"} for n in range(2)])


def judge_keys(url, *more, at="reward"):
    return [f"{at}=judge", *(f"{at}.judge.{key}" for key in (f"url={url}", "model=judge", *more))]


def rate(request):
    return f"[[{1 + request['seed'] % 10}]]"


def refusing_top_p(request):
    return (400, "Unsupported parameter: 'top_p'", {}) if "top_p" in request else rate(request)


def responses(result):
    return [row["response"] for row in tiny.read_rows(result.folder / "scored.jsonl")]


@pytest.mark.parametrize("at", ["reward", "reward.parts.a"])
def test_a_field_that_the_judge_refuses_is_found_before_sampling(run, policy, data, at):
    with chat_server(refusing_top_p, {"judge": "openai"}, probes=True) as (url, _):
        keys = [*([] if at == "reward" else ["reward=mix"]), *judge_keys(url, at=at), *SMALL]
        with (
            tiny.embedded_tokens() as passes,
            pytest.raises(UserError, match=f"^{at}.judge: the server refuses `top_p`"),
        ):
            run("pairs", *keys, model=policy, data=data, out="out")
        assert passes == []
        assert run("pairs", *keys, f"{at}.judge.extra.top_p=null", model=policy, data=data, out="out").summary["pairs"]


@pytest.mark.parametrize("later", ["reward.judge", "winner"])
def test_it_is_also_found_before_a_served_policy_is_paid(run, data, later):
    with (
        chat_server(lambda _: (400, "`top_p` and `temperature` exclude each other", {}), probes=True) as (url, _),
        chat_server(lambda _: "Hi", probes=True) as (policy_url, sampled),
    ):
        keys = judge_keys(url) if later == "reward.judge" else [f"winner.url={url}", "winner.model=large"]
        with pytest.raises(UserError, match=f"^{later}: .*exclude each other"):
            run("pairs", *keys, f"sampling.url={policy_url}", "sampling.model=m", data=data)
    assert sampled == []


@pytest.mark.parametrize("out", [[], ["out=out"]])
def test_samples_survive_a_change_of_judge(run, policy, data, out):
    keys = [*SMALL, f"model={policy}", f"data={data}"]
    with chat_server(lambda request: rate(request) if request["max_tokens"] > 50 else ("So", "length")) as (url, _):
        expected = run("pairs", *keys, *judge_keys(url), out="elsewhere/clean")
        with pytest.raises(RunError, match="cut off"):
            run("pairs", *keys, *judge_keys(url, "max_new_tokens=8"), *out)
        if out:
            with pytest.raises(UserError, match="holds another run"):
                run("pairs", *keys, *judge_keys(url), "seed=1", *out)
        else:
            assert responses(run("pairs", *keys, *judge_keys(url), "seed=1")) != responses(expected)
        with tiny.embedded_tokens() as passes:
            assert responses(run("pairs", *keys, *judge_keys(url), *out)) == responses(expected)
    assert passes == []


def test_one_judges_saved_scores_are_not_taken_for_anothers(run, policy, data):
    keys = [*SMALL, f"model={policy}", f"data={data}"]
    with chat_server(lambda r: 402 if r["model"] == "judge" and "1?" in str(r) else rate(r)) as (url, _):
        with pytest.raises(RunError, match="out of credit"):
            run("pairs", *keys, *judge_keys(url, "concurrency=1"), out="first")
        with pytest.raises(UserError, match="holds another run"):
            run("pairs", *keys, *judge_keys(url, "model=other"), out="first")
    with chat_server(rate) as (url, requests), tiny.embedded_tokens() as passes:
        run("pairs", *keys, *judge_keys(url, "model=other"), out="second")
    assert passes == [] and len(requests) == 6


@pytest.mark.parametrize("source", ["a file", "a server", "this process"])
def test_pairing_anew_needs_no_server_when_every_reply_is_cached(run, policy, source):
    files = documents.write(2, samples=3)

    def script(request):
        if "input" in request:
            return {"data": [{"index": n, "embedding": [1, len(text)]} for n, text in enumerate(request["input"])]}
        return (
            documents.facts(request["seed"] % 8)[request["seed"] % 4]
            if request["model"] == "m"
            else rules.judge(request)
        )

    with chat_server(script, {name: {"owned_by": "vllm", "root": name} for name in ("judge", "m")}) as (url, _):
        keys = documents.reward_keys(url, "retriever.search=dense", f"retriever.url={url}", "retriever.model=embedder")
        keys += [f"data={files['data']}", f"reward.retriever.tokenizer={policy}"]
        keys += {
            "a file": [f"samples={files['samples']}"],
            "a server": [f"sampling.url={url}", "sampling.model=m", *SMALL],
            "this process": [f"model={policy}", *SMALL],
        }[source]
        first = run("pairs", *keys)
    again = run("pairs", *keys, "min_gap=0.001")
    assert again.folder != first.folder
    assert tiny.read_rows(again.folder / "scored.jsonl") == tiny.read_rows(first.folder / "scored.jsonl")
    if source != "a file":  # New samples will need the judge.
        with tiny.embedded_tokens() as passes, pytest.raises(UserError, match=r"reward\.judge\.url: cannot connect"):
            run("pairs", *keys, "seed=1")
        assert passes == []
