"""`serve` under a trainer's traffic: bursts, stalled uploads, clients that leave, huge rows and a failing reward."""

import json
import logging
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import Queue

import pytest
import served
import tiny
from served import PATIENCE, call, metrics, reply_on, send, wait_for

from prefloop.core.errors import RunError
from prefloop.rewards.kinds import implicit, model


class Gate:
    """A function reward whose score is the response's number. A prompt that starts with `hold` waits to be let go."""

    def __init__(self):
        self.prompts, self.held, self.open = [], Queue(), threading.Event()

    def __call__(self, prompt, responses):
        self.prompts.append(text := prompt[-1]["content"][:20].strip())
        if text.startswith("hold"):
            self.held.put(text)
            self.open.wait(PATIENCE)
        if text.startswith("run "):
            exec(responses[0])
        return [None if response == "none" else float(response) for response in responses]

    @contextmanager
    def serving(self, *keys):
        with served.in_thread("reward=function", "reward.target=gated.py:reward", "reward.timeout=600", *keys) as url:
            try:
                yield url
            finally:
                self.open.set()

    def hold(self, url, prompt="hold"):
        """Send a request, and return its connection once the reward is at work on it."""
        connection = send(f"{url}/score", row(prompt))
        self.held.get(timeout=PATIENCE)
        return connection


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setitem(sys.modules, "the_gate", gate := Gate())
    Path("gated.py").write_text("import sys\nreward = lambda *arguments: sys.modules['the_gate'](*arguments)\n")
    return gate


@pytest.fixture
def usual_limit_on_open_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < 4096:
        pytest.skip("The hard limit on open files leaves no room for both ends of 1,024 connections.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def row(prompt, response="1"):
    return {"prompt": prompt, "response": response}


def scores_on(connection):
    status, reply = reply_on(connection)
    assert status == 200, reply
    return reply["scores"]


def test_1024_single_requests_at_once_all_wait_their_turn(gate, usual_limit_on_open_files):
    def single(number):
        return {"query": [f"Q{number // 8}: {number}"], "prompts": [f"Q{number // 8}: "], "labels": [""]}

    with gate.serving() as url:
        first = gate.hold(url)
        connections = [send(f"{url}/get_reward", single(number)) for number in range(1024)]
        wait_for(url, at_work=256, waiting=1025 - 256)
        gate.open.set()
        replies = list(map(reply_on, connections))
        assert [(status, reply["rewards"]) for status, reply in replies] == [(200, [n]) for n in range(1024)]
        assert scores_on(first) == [1]


def test_max_requests_limits_those_at_work_and_the_others_follow_in_order(gate):
    with gate.serving("max_requests=1") as url:
        connections = [gate.hold(url)]
        for number in range(1, 4):
            connections.append(send(f"{url}/score", row(f"Q{number}")))
            wait_for(url, at_work=1, waiting=number)
        gate.open.set()
        assert list(map(scores_on, connections)) == [[1]] * 4
    assert gate.prompts == ["hold", "Q1", "Q2", "Q3"]


def test_large_uploads_are_paused_while_others_hold_the_bytes(gate):
    padded = [json.dumps(row(f"Q{number}", str(number))).encode().ljust(5_000_000) for number in range(4)]
    with gate.serving("max_held_bytes=22000000") as url, ThreadPoolExecutor(4) as pool:  # Half is for two of them.
        first = gate.hold(url)
        replies = [pool.submit(lambda body: scores_on(send(f"{url}/score", body)), body) for body in padded]
        wait_for(url, at_work=3, waiting=2)
        small = send(f"{url}/score", row("small"))
        wait_for(url, at_work=4, waiting=2)
        gate.open.set()
        assert [reply.result() for reply in replies] == [[0], [1], [2], [3]]
        assert scores_on(first) == scores_on(small) == [1]


def test_when_waiting_requests_fill_the_memory_another_is_asked_to_come_again(gate):
    with gate.serving("max_held_bytes=1048576") as url:
        connections = [gate.hold(url), *(send(f"{url}/score", row("Q")) for _ in range(14))]
        wait_for(url, at_work=15)  # Each counts as a little over 32 KiB, of 512.
        status, reply = call(f"{url}/score", row("Q"))
        assert status == 429 and "max_held_bytes" in reply["error"]
        gate.open.set()
        assert list(map(scores_on, connections)) == [[1]] * 15
        assert call(f"{url}/score", row("Q"))[0] == 200


def test_256_stalled_uploads_keep_nobody_out(gate):
    with gate.serving("body_timeout=600") as url, ExitStack() as stalled:
        for _ in range(256):
            stalled.enter_context(send(f"{url}/score", b'{"prompt": "', length=16 * 2**20))
        wait_for(url, waiting=256)
        assert call(f"{url}/score", row("small"))[0] == call(f"{url}/score", row("large " * 300_000))[0] == 200
        wait_for(url, waiting=256, at_work=0)
        stalled.close()
        wait_for(url, waiting=0)
        assert metrics(url)['prefloop_requests_dropped_total{reason="left"}'] == 256


@pytest.mark.parametrize("sent", [0, 100, 100_000])
def test_a_stalled_upload_gets_408_and_gives_its_room_back(gate, sent):
    with gate.serving("body_timeout=0.2", "max_held_bytes=1048576") as url:
        connection = send(f"{url}/score", b" " * sent, length=2**20)
        with connection, connection.makefile("rb") as stream:
            reply = stream.read()  # To the end, which the server makes by closing the connection.
        assert reply.startswith(b"HTTP/1.1 408") and b"body_timeout" in reply
        assert call(f"{url}/score", row("Q"))[0] == 200
        assert metrics(url)['prefloop_requests_dropped_total{reason="stalled"}'] == 1


def test_requests_whose_clients_have_left_are_not_scored(gate):
    with gate.serving("max_requests=4") as url:
        leaving = [gate.hold(url), *(send(f"{url}/score", row("left")) for _ in range(8))]
        wait_for(url, at_work=4, waiting=5)
        staying = send(f"{url}/score", row("stayed"))
        for connection in leaving:
            connection.close()
        wait_for(url, at_work=1, waiting=0)
        gate.open.set()
        assert scores_on(staying) == [1]
        assert metrics(url)['prefloop_requests_dropped_total{reason="left"}'] == 9
    assert gate.prompts == ["hold", "stayed"]


def test_small_requests_are_answered_while_a_prompt_of_6_mb_is_scored(gate):
    with gate.serving("max_requests=1") as url:
        huge = gate.hold(url, "hold " * 1_200_000)
        assert call(f"{url}/score", row("Q", "7"))[1]["scores"] == [7]
        assert call(f"{url}/get_reward", {"query": ["Q8"], "prompts": ["Q"]})[1]["rewards"] == [8]
        wait_for(url, at_work=1)
        gate.open.set()
        assert scores_on(huge) == [1]


def test_without_long_row_characters_the_reward_has_one_thread(gate, monkeypatch):
    threads = set()
    monkeypatch.setitem(sys.modules, "the_gate", lambda *_: threads.add(threading.get_ident()) or [1])
    with gate.serving("long_row_characters=null") as url:
        assert call(f"{url}/score", [row("Q"), row("long " * 1_200_000)])[0] == 200
    assert len(threads) == 1


def test_a_request_of_many_rows_lets_others_go_between_its_pieces(gate):
    rows = [row("hold" if n == 0 else "many " * (300_000 if n == 150 else 1), str(n)) for n in range(200)]
    with gate.serving() as url:
        many = send(f"{url}/score", rows)
        gate.held.get(timeout=PATIENCE)
        small = send(f"{url}/score", row("small"))
        wait_for(url, at_work=2)
        gate.open.set()
        assert scores_on(small) == [1]
        assert [reply["scores"] for reply in reply_on(many)[1]] == [[n] for n in range(200)]
    assert gate.prompts.index("small") < 200


@pytest.mark.parametrize("kind", [model, implicit], ids=["model", "implicit"])
def test_the_two_threads_take_turns_with_a_model(kind, scorer, policy, monkeypatch):
    stock, inside, overlaps = kind.infer, threading.Barrier(2), []

    def infer(*arguments):
        try:
            overlaps.append(inside.wait(timeout=0.5))  # It passes only if both threads are here.
        except threading.BrokenBarrierError:
            return stock(*arguments)

    monkeypatch.setattr(kind, "infer", infer)
    keys = ["reward=model", f"reward.path={scorer}"]
    if kind is implicit:
        keys = ["reward=implicit", f"reward.path={policy}", f"reward.reference={policy}"]
    with served.in_thread(*keys, "long_row_characters=200") as url:
        connections = [send(f"{url}/score", row(prompt)) for prompt in ("long " * 50, "short")]
        assert [reply_on(connection)[0] for connection in connections] == [200, 200] and not overlaps


@pytest.mark.parametrize("timeout", ["600", "null"])
def test_a_reward_that_raises_or_exits_gives_500_and_spares_its_batch(gate, timeout):
    faults = {
        "1 / 0": "ZeroDivisionError",
        "sys.exit(3)": "SystemExit: 3",
        "raise KeyboardInterrupt": "KeyboardInterrupt",
        "raise StopIteration": "StopIteration",
        "import asyncio; raise asyncio.CancelledError": "CancelledError",
    }
    with gate.serving(f"reward.timeout={timeout}") as url:
        first = gate.hold(url)
        failing = [send(f"{url}/score", row("run this", code)) for code in faults]
        failing.append(send(f"{url}/get_reward", {"query": ["run this:sys.exit()"], "prompts": ["run this:"]}))
        sound = send(f"{url}/score", row("Q", "5"))
        wait_for(url, at_work=8)
        gate.open.set()
        for (status, reply), name in zip(map(reply_on, failing), [*faults.values(), "SystemExit"], strict=True):
            assert status == 500 and name in reply["error"]
        assert (scores_on(first), scores_on(sound)) == ([1], [5])
        assert call(f"{url}/score", row("Q", "6"))[1]["scores"] == [6]


def test_a_fault_in_a_part_of_a_mix_is_500_too(function_reward):
    target = function_reward("1 / 0")[1].removeprefix("reward.")
    with served.in_thread("reward=mix", "reward.parts.a=function", f"reward.parts.a.{target}") as url:
        status, reply = call(f"{url}/score", row("Q"))
    assert status == 500 and "reward.parts.a.target" in reply["error"]


@pytest.mark.parametrize("code", ["raise ValueError({})", "sys.exit({})"])
def test_a_fault_is_logged_without_the_key(gate, code, monkeypatch, caplog):
    monkeypatch.setenv("PREFLOOP_API_KEY", "sesame-4711")
    with gate.serving() as url:
        monkeypatch.setattr(logging.getLogger("prefloop.rewards.serving.app"), "handlers", [caplog.handler])
        body = row("run this", code.format("'refused: sesame-4711'"))
        status, reply = call(f"{url}/score", body, Authorization="Bearer sesame-4711")
        assert "sesame" not in str(metrics(url))  # It needs no key.
    for text in (reply["error"], caplog.text):
        assert status == 500 and "refused: [key]" in text and "sesame" not in text


def test_reward_http_tries_a_failing_row_again_then_counts_it_as_a_failure(gate, run):
    data = tiny.write_rows(Path("rows.jsonl"), [row("A", "3"), row("run this", "sys.exit(1)"), row("B", "4")])
    broken = tiny.write_rows(Path("broken.jsonl"), [row(f"run {number}", "1 / 0") for number in range(3)])
    with gate.serving() as url:
        keys = ["reward=http", f"reward.url={url}"]
        rows = tiny.read_rows(run("score", *keys, "reward.retries=1", data=data).folder / "scores.jsonl")
        assert metrics(url)['prefloop_requests_total{route="/score",status="500"}'] == 2
        with pytest.raises(RunError, match="ZeroDivisionError"):
            run("score", *keys, "reward.retries=0", "reward.patience=2", data=broken)
    assert [row["scores"] for row in rows] == [[3], [None], [4]] and "SystemExit" in rows[1]["errors"][0]


def test_metrics_count_what_happened(gate):
    with gate.serving() as url:
        call(f"{url}/score", {"prompt": "Q", "responses": ["1", "2", "none"]})
        call(f"{url}/score", row("run this", "1 / 0"))
        call(f"{url}/score", b"{")
        call(f"{url}/get_reward", {"query": ["Q3"], "prompts": ["Q"]})
        call(f"{url}/a/private/path")
        samples = metrics(url)
    expected = {
        'requests_total{route="/score",status="200"}': 1,
        'requests_total{route="/score",status="500"}': 1,
        'requests_total{route="/score",status="400"}': 1,
        'requests_total{route="/get_reward",status="200"}': 1,
        'requests_total{route="other",status="404"}': 1,
        "responses_scored_total": 3,
        "responses_failed_total": 1,
        "batches_total": 3,
        "requests_waiting": 0,
        "requests_at_work": 0,
        'requests_dropped_total{reason="left"}': 0,
        'request_duration_seconds_count{route="/score"}': 3,
        'request_duration_seconds_bucket{le="+Inf",route="/score"}': 3,
    }
    assert {name: samples[f"prefloop_{name}"] for name in expected} == expected
    assert samples['prefloop_request_duration_seconds_sum{route="/score"}'] > 0 and "private" not in str(samples)
