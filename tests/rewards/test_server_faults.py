"""Servers that fail in mid-run, reply with something else than an answer, or change behind their URL."""

import asyncio
import json
import shutil
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

import documents
import pytest
import rules
import served
import tiny
from server import chat_server, completion
from transformers import AutoTokenizer

from prefloop.core.caching.cache import ReplyCache
from prefloop.core.errors import RunError, UserError
from prefloop.llm.background import result_of
from prefloop.llm.endpoint import Endpoint, EndpointConfig
from prefloop.llm.judges import JudgeConfig, Question
from prefloop.llm.verdicts import answer_all, whole_text
from prefloop.rewards.longreward.retrieval import Retriever, RetrieverConfig


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr("prefloop.llm.server.FIRST_PAUSE", 0.001)


def numbered_rows(number):
    rows = [{"prompt": "Say a number.", "response": str(n)} for n in range(number)]
    return tiny.write_rows(Path("numbers.jsonl"), rows)


def number_in(request):
    return int(rules.fields(request)["response"])


def rate_by_number(request):
    return f"[[{1 + number_in(request) % 10}]]"


def judge_keys(url, *more, at="reward"):
    return [f"{at}=judge", *(f"{at}.judge.{key}" for key in (f"url={url}", "model=judge", *more))]


def scores(result):
    return [score for row in tiny.read_rows(result.folder / "scores.jsonl") for score in row["scores"]]


def saved_items(folder):
    lines = [line for file in Path(folder, "progress").glob("*.jsonl") for line in tiny.read_rows(file)]
    return sorted(index for line in lines for index in line["items"])


def ask(url, text="Hi", **keys):
    request = {"messages": [{"role": "user", "content": text}], "max_tokens": 9}
    endpoint = Endpoint(EndpointConfig(url=url, **keys), "m", "judge")
    return result_of(endpoint.complete([request]))[0], endpoint.meter.usage


@pytest.mark.parametrize(("garbage", "replies"), [("!!!!", 25), ("G" * 40, 10**6), ("ut est ab 的 non", 10**6)])
def test_a_judge_that_wrote_garbage_and_is_mended_gives_a_clean_runs_scores(run, policy, garbage, replies):
    """The first is mended while the run goes on, and the others after it has stopped. The last looks like text."""
    files, numbers = documents.write(4, samples=2) | {"reward.retriever.tokenizer": policy}, count()
    with chat_server(rules.judge) as (url, _):
        clean = run("pairs", *documents.reward_keys(url, "judge.cache=false"), **files, out="clean")
    with chat_server(lambda request: garbage if next(numbers) < replies else rules.judge(request)) as (url, _):
        keys = documents.reward_keys(url, "judge.patience=2", "judge.retries=1")
        if replies > 1000:
            with pytest.raises(RunError):
                run("pairs", *keys, **files, out="mended")
            replies = 0
        mended = run("pairs", *keys, **files, out="mended")
    assert tiny.read_rows(mended.folder / "scored.jsonl") == tiny.read_rows(clean.folder / "scored.jsonl")


def test_garbage_that_is_already_in_the_cache_is_no_note():
    questions = [Question([{"role": "user", "content": "Take notes."}])]
    with chat_server(lambda _: "A note.") as (url, _):
        judge = JudgeConfig(url=url, model="m").load()
        (first,) = result_of(answer_all(judge, questions, whole_text))
        ReplyCache().replace(first.reply.key, {"text": "!!!!", "finished": True})
        assert result_of(answer_all(judge, questions, whole_text))[0].value == "A note."


@pytest.mark.parametrize(
    ("text", "counted"),
    [("word " * 50_000, 2050), ("灯塔是用花岗岩建造的。" * 5000, 3000), ("word " * 5000, 4096)],
    ids=["English", "Chinese", "just over the window"],
)
def test_a_prompt_that_the_server_has_cut_stops_the_run_and_its_reply_is_not_kept(text, counted):
    with chat_server(lambda _: completion("Fine.", usage={"prompt_tokens": counted})) as (url, requests):
        with pytest.raises(RunError, match=f"cut a prompt: it counts {counted:,} tokens"):
            ask(url, text)
        assert ask(url, text, allow_cut_prompts=True)[0].text == "Fine." and len(requests) == 2


def test_a_real_tokenizers_count_is_not_taken_for_a_cut():
    """This tokenizer has a large vocabulary for many languages, and drops runs of spaces."""
    tokenizer = AutoTokenizer.from_pretrained(tiny.MINILM)
    texts = ["The lighthouse was built of granite. ", "灯塔是用花岗岩建造的。", f"| a |{' ' * 60}|{'-' * 64}|\n"]
    texts += ["ผึ้งผสมเกสรในสวนผลไม้ ", "للكمان أربعة أوتار. "]

    def counting(request):
        return completion("Fine.", usage={"prompt_tokens": len(tokenizer.encode(request["messages"][0]["content"]))})

    with chat_server(counting) as (url, _):
        for text in texts:
            reply, spent = ask(url, text * 300)
            assert reply.text == "Fine." and spent.prompt_tokens > 1000


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"owned_by": "vllm", "root": "/runs/a"}, {"owned_by": "vllm", "root": "/runs/b"}),
        ({"owned_by": "llamacpp", "meta": {"size": 1}}, {"owned_by": "llamacpp", "meta": {"size": 2}}),
        ({"owned_by": "library", "created": 1}, {"owned_by": "library", "created": 2}),
    ],
)
def test_other_weights_under_the_same_name_have_replies_of_their_own(caplog, old, new):
    numbers, models = count(), {}
    with chat_server(lambda _: str(next(numbers)), models) as (url, _):
        replies = [ask(url)[0].text]  # As a release that knew only the name has stored it.
        for models["m"] in (old, new, old, {"created": 7} | new):
            replies.append(ask(url)[0].text)
    assert [*replies, ask(url)[0].text] == list("001011") and "cached apart" in caplog.text
    with chat_server(lambda _: "asked", {"m": old | {"root": "/moved", "created": 3, "meta": {"size": 3}}}) as (url, _):
        assert ask(url, same_weights=True)[0].text == "1"


def test_a_run_does_not_go_on_with_other_weights(run):
    models, data = {"judge": {"owned_by": "vllm", "root": "/runs/a"}}, numbered_rows(6)

    def restarting(request):
        if number_in(request) == 3 and models["judge"]["root"] == "/runs/a":
            models["judge"]["root"] = "/runs/b"
            return 503
        return rate_by_number(request)

    with chat_server(restarting, models) as (url, _):
        keys = judge_keys(url, "concurrency=1")
        for _ in ("in mid-run", "when it is resumed"):
            with pytest.raises(RunError, match="began with /runs/a as judge, and the server now has /runs/b"):
                run("score", *keys, data=data, out="out")
            assert 3 not in saved_items("out")
        assert scores(run("score", *keys, "reward.judge.same_weights=true", data=data, out="out")) == [1, 2, 3, 4, 5, 6]


def test_a_sample_without_content_is_a_counted_failure(run, function_reward):
    replies = iter([completion(None), "A long one.", completion(None, "content_filter"), "Short."])
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Hi"}])
    with chat_server(lambda _: next(replies)) as (url, _):
        keys = [f"sampling.url={url}", "sampling.model=m", "sampling.n=4", "allow_cut_off=true"]
        result = run("pairs", *keys, *function_reward("len(r)"), data=data)
    (pair,) = tiny.read_rows(result.folder / "pairs.jsonl")
    assert (result.summary["sampling_failures"], pair["rejected"]) == (2, "Short.")


@pytest.mark.parametrize("fault", [(404, "No route", {}), {"error": {"message": "Overloaded"}}, {"choices": []}])
def test_a_fault_in_mid_run_is_waited_out_and_a_lost_score_is_tried_again_by_the_same_command(run, monkeypatch, fault):
    pauses, sleep, data = [], asyncio.sleep, numbered_rows(4)
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(pauses.append(seconds) or 0))
    with chat_server(lambda request: fault if number_in(request) == 2 else rate_by_number(request)) as (url, _):
        keys = ["concurrency=1", "retries=3", "cache=false"]
        assert scores(run("score", *judge_keys(url, *keys), data=data)) == [1, 2, None, 4]
    assert pauses[:3] == pytest.approx([0.001, 0.002, 0.004], rel=0.25)
    with pytest.raises(UserError, match="cannot connect"):
        run("score", *judge_keys(url, *keys), data=data)
    (record,) = Path("runs").glob("*/run.json")
    assert json.loads(record.read_text())["status"] == "finished"
    with chat_server(rate_by_number) as (url, requests):
        for _ in range(2):
            assert scores(run("score", *judge_keys(url, *keys), data=data)) == [1, 2, 3, 4]
    assert list(map(number_in, requests)) == [2] and not record.with_name("progress").exists()


def test_scores_that_fail_at_every_start_do_not_keep_a_run_from_finishing(run):
    data = numbered_rows(6)
    with chat_server(lambda request: 500 if number_in(request) % 2 else rate_by_number(request)) as (url, _):
        for _ in range(2):
            result = run("score", *judge_keys(url, "retries=0", "patience=2"), data=data)
            assert scores(result) == [1, None, 3, None, 5, None]


@pytest.mark.parametrize("reward", ["judge", "mix", "longreward", "sampling"])
def test_prompts_after_one_that_is_never_answered_are_saved(run, policy, function_reward, reward):
    files, seen_saved = documents.write(6, samples=2), []

    def script(request):
        if "(0)?" in request["messages"][-1]["content"] and not seen_saved:
            deadline = time.monotonic() + 30
            while len(saved_items("out")) < 4 and time.monotonic() < deadline:
                time.sleep(0.02)
            seen_saved.append(saved_items("out"))
        if reward == "longreward":
            return rules.judge(request)
        if reward == "sampling":
            return f"{request['messages'][-1]['content'][-3]} {request['seed']}"
        return f"[[{1 + int(rules.fields(request)['user'][-3]) + rules.fields(request)['response'].count('.')}]]"

    with chat_server(script) as (url, _):
        parts = [*judge_keys(url, at="reward.parts.a"), *judge_keys(url, "cache=false", at="reward.parts.b")]
        keys = {
            "judge": judge_keys(url),
            "mix": ["reward=mix", *parts],
            "longreward": documents.reward_keys(url, f"retriever.tokenizer={policy}"),
            "sampling": [f"sampling.url={url}", "sampling.model=m", "sampling.n=2", *function_reward("int(r[2:])")],
        }[reward]
        keys += [f"data={files['data']}", *([] if reward == "sampling" else [f"samples={files['samples']}"])]
        rows = tiny.read_rows(run("pairs", *keys, out="out").folder / "scored.jsonl")
    assert len(seen_saved[0]) >= 4 and 0 not in seen_saved[0]
    if reward == "sampling":
        assert [row["response"][0] for row in rows] == list("001122334455")
    elif reward == "longreward":
        assert all(row["statements"][0]["statement"] == documents.facts(row["id"])[0] for row in rows)
    else:
        assert [row["score"] for row in rows] == [(1 + (reward == "mix")) * (n + k) for n in range(6) for k in (2, 3)]


def test_a_reply_of_a_gigabyte_is_a_failure_and_is_not_read_to_its_end():
    sent, ended = [], threading.Event()

    def endless(handler):
        handler.send_response(200)
        handler.end_headers()
        with suppress(ConnectionError):
            while len(sent) < 1024:
                sent.append(handler.wfile.write(b" " * 2**20))
        ended.set()

    with chat_server(lambda _: endless) as (url, requests):
        assert "over 64 MiB" in ask(url)[0].error
    assert ended.wait(60) and len(sent) < 200 and len(requests) == 1


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        ({"prompt_tokens": "12", "completion_tokens": "7.0"}, (12, 7)),
        # What cannot be read is estimated: 4 tokens a message, and one for 4 bytes.
        ({"prompt_tokens": "many", "completion_tokens": [7]}, (5, 2)),
        ("none", (5, 2)),
    ],
)
def test_token_counts_of_another_type_are_read_or_estimated(usage, counts):
    with chat_server(lambda _: completion("Fine.", usage=usage)) as (url, _):
        reply, spent = ask(url)
    assert (reply.text, spent.prompt_tokens, spent.completion_tokens) == ("Fine.", *counts)


def test_failures_are_counted_by_cause(run, caplog):
    def script(request):
        n = number_in(request)
        faults = [(400, f"{5000 + n} tokens are too many", {})] * 3 + [f"[[{20 + n}]]"] * 2 + [(503, "Busy", {})]
        return faults[n] if n < 6 else "[[5]]"

    with chat_server(script) as (url, _):
        run("score", *judge_keys(url, "retries=0"), data=numbered_rows(7))
    first, *causes = next(message for message in caplog.messages if "failed on" in message).splitlines()
    assert first == "The reward failed on 6 of 7 responses: 3 causes"
    assert [line.split()[:3] for line in causes] == [["3", "×", "HTTP"], ["2", "×", "[[23]]"], ["1", "×", "HTTP"]]


@pytest.mark.parametrize(("status", "kind"), [(401, UserError), (403, RunError), (503, RunError)])
def test_a_server_that_fails_during_the_probes_of_style_stops_the_run(run, status, kind):
    rows = [
        {"prompt": f"Q{n}", "chosen": "It is so. That is known.", "rejected": "It is not. Or so."} for n in range(4)
    ]
    known = {text for row in rows for text in row.values()}
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    with (
        chat_server(lambda request: "[[5]]" if rules.fields(request)["response"] in known else status) as (url, _),
        pytest.raises(kind, match="refused"),
    ):
        run("style", *judge_keys(url, "retries=0"), data=data, probes=1, out="out")
    assert not Path("out/summary.json").exists()


def test_a_served_reward_that_is_replaced_stops_the_run(run):
    """The policy's server stands in for hours of sampling, during which the reward's server is restarted."""
    for name, sign in {"long": "", "short": "-"}.items():
        Path(f"{name}.py").write_text(
            f"def f(prompt, responses, meta):\n    return [{sign}len(r) for r in responses]\n"
        )
    data, numbers = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Hi"}]), count(1)
    with ExitStack() as serving:

        def restart(name, port):
            serving.close()
            return serving.enter_context(
                served.in_thread("reward=function", f"reward.target={name}.py:f", f"port={port}")
            )

        def sample(request):
            if (number := next(numbers)) == 1:
                restart("short", urlsplit(url).port)
            return "a" * number

        url = restart("long", 0)
        with chat_server(sample) as (policy_url, _):
            keys = ["reward=http", f"reward.url={url}", f"sampling.url={policy_url}", "sampling.model=m"]
            keys += ["sampling.n=2", "sampling.concurrency=1"]
            with pytest.raises(RunError, match="now serves another reward"):
                run("pairs", *keys, data=data)
            restart("long", urlsplit(url).port)
            (pair,) = tiny.read_rows(run("pairs", *keys, data=data).folder / "pairs.jsonl")
    assert pair["chosen"] == "aa"


def test_a_classifier_at_vllm_that_is_replaced_stops_the_run(run):
    models = {"rm": {"owned_by": "vllm", "root": "/runs/a"}}

    def script(request):
        if request["messages"][-1]["content"] == "2" and models["rm"]["root"] == "/runs/a":
            models["rm"]["root"] = "/runs/b"
            return 503
        return {"data": [{"probs": [1.0]}]}

    with chat_server(script, models) as (url, _), pytest.raises(RunError, match="now serves another reward"):
        run("score", "reward=http", "reward.api=vllm", f"reward.url={url}", "reward.model=rm", data=numbered_rows(4))


@pytest.mark.parametrize("known_by", ["root", "tokenizer", "prompts"])
def test_a_served_embedding_model_gets_its_prompts(policy, known_by):
    prompts = {"query": "query: ", "document": "passage: "}
    shutil.copytree(policy, "embedder")
    Path("embedder/config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    models = {"m": {"owned_by": "vllm", "root": "embedder" if known_by == "root" else "m"}}
    keys = {"root": {}, "tokenizer": {"tokenizer": "embedder"}, "prompts": {"prompts": prompts}}[known_by]
    with chat_server(lambda _: {"data": [{"index": 0, "embedding": [1, 0]}]}, models) as (url, requests):
        retriever = Retriever(RetrieverConfig(url=url, model="m", **{"tokenizer": str(policy)} | keys))
        for role in prompts:
            result_of(retriever.embed(["Granite."], role))
    assert [request["input"] for request in requests] == [["query: Granite."], ["passage: Granite."]]
