"""A judge that is guided at a server. The server's probabilities are dictated, so each mean is a hand calculation."""

import re
from math import log
from pathlib import Path

import documents
import pytest
import rules
import tiny
from server import chat_server, completion

from prefloop.llm.background import result_of
from prefloop.llm.judges import JudgeConfig, Question
from prefloop.llm.verdicts import answer_all, last_verdict, scale
from prefloop.rewards.longreward.faithfulness import SUPPORT

ASKED = [{"role": "user", "content": "Rate it."}]
# The next token's probabilities, by what follows the last `[[`.
TOKENS = {
    "": {"1": 0.2, "7": 0.1, "0": 0.1, "Ful": 0.15, "F": 0.05, "Part": 0.1, "No": 0.1, "Good": 0.2},
    "1": {"0": 0.6, "]]": 0.2, "5": 0.2},
}
RATING = 0.5 * (0.75 * 10 + 0.25 * 1) + 0.25 * 7
SUPPORTED = 0.5 * 1 + 0.25 * 0.5


def guidable(analysis):
    """A script that writes `analysis(request)` when it is asked freely, and otherwise one of TOKENS."""

    def script(request):
        if not request.get("logprobs"):
            return analysis(request)
        tokens = TOKENS[request["messages"][-1]["content"].rpartition("[[")[2]]
        top = [{"token": token, "logprob": log(share)} for token, share in tokens.items()]
        reply = completion(top[0]["token"], "length")
        reply["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
        return reply

    return script


def verdict(url, labels, **keys):
    judge = JudgeConfig(url=url, model="m", **{"guided": "always", "retries": 0} | keys).load()
    return result_of(answer_all(judge, [Question(ASKED, labels)], last_verdict))[0]


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
@pytest.mark.parametrize(("labels", "mean", "calls"), [(scale(0, 10), RATING, 3), (SUPPORT, SUPPORTED, 2)])
def test_a_verdict_is_the_mean_of_the_labels_also_where_they_have_several_tokens(owner, labels, mean, calls):
    with chat_server(guidable(lambda _: "Fine."), {"m": owner}) as (url, requests):
        assert verdict(url, labels).value == pytest.approx(mean)
    forced = requests[1]
    allowed = forced["structured_outputs"]["choice"] if owner == "vllm" else re.findall('"(.*?)"', forced["grammar"])
    assert allowed == [f"{label}]]" for label in labels] and len(requests) == calls
    assert verdict(url, labels).value == pytest.approx(mean)  # The server has gone.


def thinking(text, reasoning, reason="stop"):
    reply = completion(text, reason)
    reply["choices"][0]["message"]["reasoning"] = reasoning
    return reply


@pytest.mark.parametrize(
    ("reply", "start"),
    [
        ("Not [[2]] but [[3]].", "Not [[2]] but [["),
        (("It is cut o", "length"), "It is cut o\nVerdict: [["),
        ("<think>Maybe [[2]].</think>So [[3]]", "Maybe [[2]].\n\nSo [["),
        (thinking("Unsure.", "Maybe [[2]]."), "Maybe [[2]].\n\nUnsure.\nVerdict: [["),
        (thinking(None, "Maybe [[2]], or", "length"), "Maybe [[2]], or\n\nVerdict: [["),
    ],
)
def test_the_verdict_is_weighed_after_all_that_the_judge_has_thought_and_written(reply, start):
    with chat_server(guidable(lambda _: reply), {"m": "vllm"}) as (url, requests):
        assert verdict(url, scale(0, 10)).value == pytest.approx(RATING)
    assert requests[1]["messages"] == [*ASKED, {"role": "assistant", "content": start}]


def test_guiding_is_asked_for_and_reuses_the_analyses_of_an_unguided_run():
    with chat_server(guidable(lambda _: "[[3]]"), {"m": "vllm"}) as (url, requests):
        assert (verdict(url, scale(0, 10), guided=True).value, len(requests)) == (3, 1)
        assert verdict(url, scale(0, 10)).value == pytest.approx(RATING)
    assert [request["max_tokens"] for request in requests] == [1024, 1, 1]
    assert JudgeConfig(url=url, model="m").identity() == {"model": "m"}
    assert JudgeConfig(url=url, model="m", guided="always").identity() == {"model": "m", "guided": "always"}


@pytest.mark.parametrize(
    ("owner", "second", "value"),
    [
        ("openai", "7", 3),
        ("vllm", (400, "No prefill", {}), 3),
        ("vllm", "Well", 3),
        ("vllm", "7", 7),
        ("vllm", 503, None),
    ],
)
def test_a_server_that_offers_less_gives_the_forced_or_the_written_verdict(caplog, owner, second, value):
    with chat_server(lambda request: second if request["max_tokens"] == 1 else "[[3]]", {"m": owner}) as (url, _):
        assert verdict(url, scale(0, 10)).value == value
    assert ("cannot be guided" in caplog.text) == (value == 3)


def test_in_fast_mode_a_pools_lines_count_and_the_statements_that_it_lacks_are_guided(run, policy):
    """The judge writes no list until one is begun for it. That list and the pool's reply are cut off."""
    first, second, third, _ = documents.facts(0)

    def analysis(request):
        if rules.kind(request) == "statements":
            listed = f"statement>{first}</statement><statement>{second}</statement><statement>{third[:9]}"
            return (listed, "length") if request["messages"][-1]["content"] == "<" else "Some facts."
        return ("S1: So it says. [[Fully supported]]\nS2: It", "length") if rules.kind(request) == "supports" else "Hm"

    only = [f"weights.{name}=0" for name in ("helpfulness", "logicality", "completeness")]
    with chat_server(guidable(analysis), {"judge": "vllm"}) as (url, _):
        keys = documents.reward_keys(url, "mode=fast", "judge.guided=always", f"retriever.tokenizer={policy}", *only)
        (row,) = tiny.read_rows(run("score", *keys, data=documents.write(1)["data"]).folder / "scores.jsonl")
    assert row["scores"] == [pytest.approx(10 * (1 + SUPPORTED) / 2)] and row["truncated"]


def test_a_dry_run_counts_a_call_for_each_guided_verdict(run):
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Hi", "responses": ["a", "b", "c"]}])
    keys = [
        "reward=judge",
        "reward.judge.url=http://127.0.0.1/v1",
        "reward.judge.model=m",
        "reward.judge.guided=always",
    ]
    assert run("score", *keys, data=data, dry_run=True).summary["forecast"]["reward.judge"]["calls"]["value"] == 6
