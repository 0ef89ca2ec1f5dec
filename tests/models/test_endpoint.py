"""One server: what is sent, what is retried, what is cached, and what stops a run."""

import asyncio
import socket
import sqlite3
import threading
import time
from itertools import count
from pathlib import Path

import pytest
from server import chat_server, completion

from prefloop.core.errors import RunError, UserError
from prefloop.llm.background import in_order, result_of
from prefloop.llm.endpoint import Endpoint, EndpointConfig
from prefloop.llm.judges import JudgeConfig, Question


def requests_for(*texts):
    return [{"messages": [{"role": "user", "content": text}], "max_tokens": 9, "temperature": 1} for text in texts]


def complete(url, *texts, model="m", attempt=0, **keys):
    endpoint = Endpoint(EndpointConfig(url=url, **keys), model, "judge")
    return result_of(endpoint.complete(requests_for(*texts), attempt))


def test_a_reply_is_cached_by_model_request_and_attempt_and_not_by_url():
    numbers = count()
    with chat_server(lambda _: str(next(numbers))) as (url, _):
        changes = [{}, {}, {"model": "n"}, {"attempt": 1}, {"extra": {"top_k": 3}}, {"cache": False}, {}]
        assert [complete(url, "a", **change)[0].text for change in changes] == list("0012340")
        assert [reply.text for reply in complete(url, "b", "a", "b")] == ["5", "0", "5"]
    with chat_server(lambda _: 500) as (url, _):
        assert complete(url, "a")[0].text == "0"


def test_a_version_1_cache_opens():
    """The key is pinned: another would have every user pay again."""
    Path(".cache").mkdir()
    with sqlite3.connect(".cache/replies-v1.sqlite") as file:
        file.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID")
        file.execute(
            "INSERT INTO replies VALUES (?, ?)",
            ("4c0f114e2befe0413aa4b2e5638b4da9", '{"text": "kept", "finished": true}'),
        )
    with chat_server(lambda _: 500) as (url, _):
        assert complete(url, "a")[0].text == "kept"


def test_a_damaged_cache_is_named():
    Path(".cache").mkdir()
    Path(".cache/replies-v1.sqlite").write_text("not a database" * 99)
    with chat_server(lambda _: "Hi") as (url, _), pytest.raises(RunError, match=r"replies-v1\.sqlite.*PREFLOOP_CACHE"):
        complete(url, "a")


def test_back_off_doubles_and_follows_retry_after_and_a_failure_is_not_cached(monkeypatch):
    pauses, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: sleep(pauses.append(seconds) or 0))
    replies = iter([(500, "", {}), (503, "", {}), (429, "", {"Retry-After": 7}), (502, "", {}), (500, "", {}), "Hi"])
    with chat_server(lambda _: next(replies)) as (url, _):
        assert complete(url, "a", retries=4)[0].error.startswith("HTTP 500")
        assert complete(url, "a")[0].text == "Hi"
    assert pauses == pytest.approx([0.5, 1, 7, 4], rel=0.25) and pauses[2] == 7


def test_exactly_as_many_requests_are_in_flight_as_allowed():
    full, flying, most = threading.Barrier(5, timeout=20), [], []

    def script(request):
        flying.append(1)
        full.wait()
        time.sleep(0.02)
        most.append(len(flying))
        flying.pop()
        return "Hi"

    with chat_server(script) as (url, _):
        assert {reply.text for reply in complete(url, *map(str, range(20)), concurrency=5)} == {"Hi"}
    assert max(most) == 5


def test_a_slow_item_holds_up_no_others_work_and_results_keep_their_order():
    last_done = asyncio.Event()

    async def work(n):
        await asyncio.wait_for(last_done.wait(), 20) if n == 0 else await asyncio.sleep(0)
        if n == 29:
            last_done.set()
        return n

    assert list(in_order(work, range(30), window=3)) == list(range(30))


def test_the_error_of_a_later_prompt_is_raised_while_it_shares_a_call_with_an_earlier_one():
    def script(request):
        return 402 if request["messages"][0]["content"] == "b" else time.sleep(0.5) or "Hi"

    with chat_server(script) as (url, _), pytest.raises(RunError, match="out of credit"):
        endpoint = Endpoint(EndpointConfig(url=url), "m", "judge")
        list(in_order(endpoint.complete, [requests_for("a"), requests_for("a", "b")], window=9))


def test_requests_can_be_made_from_a_running_event_loop_as_in_a_notebook():
    async def cell(url):
        return complete(url, "a")[0].text

    with chat_server(lambda _: "Hi") as (url, _):
        assert asyncio.run(cell(url)) == "Hi"


@pytest.mark.parametrize(
    ("owner", "neutral"),
    [
        ("vllm", {"top_k": -1, "min_p": 0, "repetition_penalty": 1}),
        ("llamacpp", {"top_k": 0, "min_p": 0, "repeat_penalty": 1}),
        ("openai", {}),
    ],
)
def test_a_servers_own_sampling_defaults_are_turned_off_and_extra_fields_pass_through(owner, neutral):
    with chat_server(lambda _: "Hi", {"m": owner}) as (url, requests):
        complete(url, "a", extra={"temperature": None, "logit_bias": {7: -100}})
    expected = {"model": "m", "messages": requests_for("a")[0]["messages"], "max_tokens": 9, "authorization": None}
    assert requests == [expected | neutral | {"logit_bias": {"7": -100}}]


def test_a_reasoning_model_gets_its_tokens_under_the_name_it_wants_and_its_thoughts_do_not_count():
    def script(request):
        if "max_tokens" in request:
            return 400, "Unsupported parameter: 'max_tokens' … Use 'max_completion_tokens' instead.", {}
        reply = completion([{"type": "thinking", "thinking": "[[1]]"}, {"type": "text", "text": "<think>a</think>b"}])
        reply["choices"][0]["message"]["reasoning_content"] = "[[2]]"
        return reply

    with chat_server(script) as (url, requests):
        judge = JudgeConfig(url=url, model="m", max_new_tokens=100, reasoning_tokens=4000).load()
        (reply,) = result_of(judge.ask([Question(requests_for("a")[0]["messages"])], 1, 0))
    assert (reply.text, requests[-1]["max_completion_tokens"]) == ("b", 4100)


@pytest.mark.parametrize(
    "body", [b'{"choi', {}, {"choices": []}, {"choices": [{"message": None}]}, completion("[[9]]", "abort")]
)
def test_a_reply_of_another_shape_is_a_failure(body):
    with chat_server(lambda _: body) as (url, _):
        (found,) = complete(url, "a", retries=0)
    assert found.error and not found.text


@pytest.mark.parametrize(
    ("status", "said", "kind", "message"),
    [
        (401, "sk-secret is wrong", UserError, "judge.url: the server refused the key in OPENAI_API_KEY"),
        (400, "API key not valid", UserError, "refused the key"),
        (403, "sk-secret may not", UserError, "may not use m"),
        (404, "", UserError, "no model m"),
        (308, "", UserError, "no such route"),
        (400, "Invalid model name passed in", UserError, "judge.model"),
        (400, "Unsupported value: 'temperature'", UserError, r"judge\.extra\.temperature=null"),
        (429, "insufficient_quota", RunError, "out of credit"),
    ],
)
def test_a_lasting_fault_stops_at_once_and_shows_no_key(monkeypatch, status, said, kind, message):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with chat_server(lambda _: (status, said, {})) as (url, requests), pytest.raises(kind, match=message) as raised:
        complete(url, *map(str, range(50)), concurrency=1)
    assert len(requests) <= 2 and requests[0]["authorization"] == "Bearer sk-secret"
    assert "sk-secret" not in str(raised.value)


def test_a_prompt_that_is_too_long_fails_alone():
    said = "This model's maximum context length is 8 tokens. 'max_tokens' or 'max_completion_tokens' is too large."
    with chat_server(lambda r: (400, said, {}) if r["messages"][0]["content"] == "long" else "Hi") as (url, requests):
        long, short = complete(url, "long", "short", concurrency=1)
    assert "maximum context length" in long.error and short.text == "Hi" and len(requests) == 2


def test_a_request_that_times_out_is_hung_up_on_so_that_the_server_can_drop_it():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        (found,) = complete(f"http://127.0.0.1:{silent.getsockname()[1]}/v1", "a", timeout=0.2, retries=0)
        for method in (b"GET", b"POST"):
            with silent.accept()[0] as connection, connection.makefile("rb") as stream:
                connection.settimeout(10)
                assert stream.read().startswith(method)
    assert found.error == "the server did not answer in time"


def test_a_web_page_at_the_url_stops_the_run():
    with chat_server(lambda _: b"<HTML>Log in") as (url, _), pytest.raises(UserError, match="is a web page"):
        complete(url, "a")


def test_an_outage_stops_the_run():
    with chat_server(lambda _: 503) as (url, _), pytest.raises(RunError, match="fails every request"):
        complete(url, *map(str, range(200)), retries=1)


def test_the_check_finds_a_dead_url_and_an_unknown_name_and_lets_an_alias_pass():
    with socket.socket() as unused, pytest.raises(UserError, match=r"judge\.url: cannot connect"):
        unused.bind(("127.0.0.1", 0))
        JudgeConfig(url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1", model="m").check("judge")
    with chat_server(lambda r: "Hi" if r["model"] == "alias" else 404, {"real": "vllm"}) as (url, requests):
        for name in ("real", "alias"):
            JudgeConfig(url=url, model=name).check("judge")
        assert len(requests) == 1
        with pytest.raises(UserError, match=f"judge.url: should be {url}"):
            JudgeConfig(url=url.removesuffix("/v1"), model="real").check("judge")
        with pytest.raises(UserError, match="lists real, and no typo"):
            JudgeConfig(url=url, model="typo").check("judge")
