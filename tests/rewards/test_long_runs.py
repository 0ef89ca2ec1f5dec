"""`pairs` with LongReward where replies are bad, money runs out, or the process is killed."""

import json
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

import documents
import pytest
import rules
import tiny
from server import chat_server, completion

from prefloop.core.errors import RunError, UserError
from prefloop.launch.command import main


def outputs(folder):
    return [(Path(folder) / name).read_bytes() for name in ("scored.jsonl", "pairs.jsonl", "summary.json")]


def body(request):
    return json.dumps(request, sort_keys=True)


def faults(request):
    """Each would give another score than the right reply, if it were taken for one."""
    top = {"statements": "<statement>Moon.</statement>", "extract": "Moon.", "supports": "S1: [[Fully supported]]"}
    top = top.get(rules.kind(request), "[[Fully supported]]" if rules.kind(request) == "support" else "[[10]]")
    unreadable = [""] if rules.kind(request) == "extract" else ["Fine.", "[[15]]", "[[not fully supported]]"]
    return [429, 500, "time-out", (top, "length"), f"<think>{top}</think>", *unreadable]


@pytest.mark.parametrize("mode", ["paper", pytest.param("fast", marks=pytest.mark.slow)])
def test_with_a_fifth_of_the_calls_failing_every_score_is_right_or_absent(run, monkeypatch, mode):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    files, planted, seen = documents.write(16), Counter(), Counter()

    def flaky(request):
        seen[body(request)] += 1
        random = Random(f"{body(request)} {seen[body(request)]}")
        # One response never gets its verdict on logic.
        lost = rules.kind(request) == "logicality" and rules.fields(request)["response"] == documents.facts(0)[0]
        if random.random() >= 0.2 and not lost:
            return rules.judge(request)
        planted[str(fault := random.choice(faults(request)))] += 1
        return time.sleep(1.5) or "[[10]]" if fault == "time-out" else fault

    keys = (f"mode={mode}", "judge.cache=false", "judge.timeout=1", "judge.retries=0")
    with chat_server(rules.judge) as (url, _):
        clean = run("pairs", *documents.reward_keys(url, *keys), **files, out="clean")
    with chat_server(flaky) as (url, requests):
        result = run("pairs", *documents.reward_keys(url, *keys), **files, out="flaky")
    assert 0.16 < planted.total() / len(requests) < 0.26
    assert {"429", "500", "time-out", "[[15]]", "[[not fully supported]]", "Fine."} <= planted.keys()
    rows, expected = (tiny.read_rows(outcome.folder / "scored.jsonl") for outcome in (result, clean))
    failed = [row for row, right in zip(rows, expected, strict=True) if row != right]
    assert failed[0] is rows[0] and rows[0]["error"].startswith("logicality: ")
    assert [row["score"] for row in failed] == [None] * result.summary["failures"] and len(failed) < 4
    assert rows[0]["response"] not in {pair["rejected"] for pair in tiny.read_rows(result.folder / "pairs.jsonl")}
    lost = [r for r in requests if rules.kind(r) == "logicality" and rules.fields(r)["response"] == rows[0]["response"]]
    assert len(lost) == 5
    assert not any(b"sk-secret" in file.read_bytes() for file in Path().rglob("*") if file.is_file())


@pytest.mark.parametrize(("mode", "calls"), [pytest.param("paper", 170, marks=pytest.mark.slow), ("fast", 20)])
def test_after_sigkill_the_output_is_the_same_and_only_calls_in_flight_are_repeated(run, monkeypatch, mode, calls):
    """The first case is killed while it scores, and the second while it samples."""
    numbers, stalled, killed = count(), [], threading.Event()

    def script(request):
        if next(numbers) >= calls and not killed.is_set():
            stalled.append(body(request))
            killed.wait(60)
        if request["model"] == "judge":
            return rules.judge(request)
        n = int(request["messages"][0]["content"].rpartition("(")[2][:-2])
        return " ".join(Random(request["seed"]).sample(documents.facts(n), 1 + request["seed"] % 4))

    with chat_server(script) as (url, requests):
        keys = [*documents.reward_keys(url, f"mode={mode}", "judge.concurrency=4"), "sampling.concurrency=4"]
        keys += [f"data={documents.write(12)['data']}", f"sampling.url={url}", "sampling.model=policy", "sampling.n=4"]
        with subprocess.Popen([Path(sys.executable).with_name("prefloop"), "pairs", *keys, "out=out"]) as command:
            while len(stalled) < 4 and command.poll() is None:
                time.sleep(0.05)
            command.kill()
        killed.set()
        assert command.returncode == -signal.SIGKILL and not Path("out/pairs.jsonl").exists()
        run("pairs", *keys, out="out")
        sent = Counter(body({k: v for k, v in r.items() if k != "authorization"}) for r in requests)
        requests.clear()
        monkeypatch.setenv("PREFLOOP_CACHE", "another")
        run("pairs", *keys, out="whole")
    assert outputs("out") == outputs("whole")
    assert sorted((sent - Counter(set(sent))).elements()) == sorted(stalled)
    assert sent.total() == len(requests) + 4 > calls + 40


def metered(request):
    text = rules.judge(request)
    usage = {"prompt_tokens": sum(len(m["content"]) for m in request["messages"]) // 4, "completion_tokens": 30}
    return completion(text, usage=usage)


@pytest.mark.slow
def test_a_budget_pauses_the_run_within_its_limit_and_nothing_is_paid_for_twice(run, monkeypatch, capsys):
    files = [f"{key}={value}" for key, value in documents.write(6).items()]
    with chat_server(metered) as (url, requests):
        keys = documents.reward_keys(url, "judge.input_price=2", "judge.output_price=10")
        statuses = []
        while 0 not in statuses:
            statuses.append(main(["pairs", *keys, *files, "reward.judge.token_budget=25000", "out=out"]))
            assert json.loads(Path("out/run.json").read_text())["status"] in ("interrupted", "finished")
        paid = [metered(request)["usage"]["prompt_tokens"] for request in requests]
        requests.clear()
        monkeypatch.setenv("PREFLOOP_CACHE", "another")
        run("pairs", *keys, *files, out="whole")
    assert statuses == [3, 3, 0] and "token_budget: paused at" in capsys.readouterr().err
    assert outputs("out") == outputs("whole") and len(paid) == len(requests)
    usage = tiny.read_rows(Path("out/usage.jsonl"))
    assert all(21_000 < row["prompt_tokens"] + row["completion_tokens"] <= 25_000 for row in usage[:-1])
    assert sum(row["price"] for row in usage) == pytest.approx((2 * sum(paid) + 10 * 30 * len(paid)) / 1e6)


@pytest.mark.parametrize("mode", ["paper", pytest.param("fast", marks=pytest.mark.slow)])
def test_a_dry_run_sends_and_writes_nothing_and_foresees_the_calls(run, capsys, mode):
    files = [f"{key}={value}" for key, value in documents.write(5).items()]
    with chat_server(metered) as (url, requests):
        keys = [*documents.reward_keys(url, f"mode={mode}", "judge.input_price=3", "judge.output_price=15"), *files]
        forecast = run("pairs", *keys, dry_run=True).summary["forecast"]["reward.judge"]
        assert main(["pairs", *keys, "dry_run=true"]) == 0
        assert (requests, {file.suffix for file in Path().iterdir()}) == ([], {".jsonl"})
        (spent,) = tiny.read_rows(run("pairs", *keys).folder / "usage.jsonl")
    calls, prompt, written, price = (forecast[key]["value"] for key in list(forecast))
    assert calls == spent["calls"] == len(requests)
    assert prompt == pytest.approx(spent["prompt_tokens"], rel=0.2)
    assert price == pytest.approx((3 * prompt + 15 * written) / 1e6)
    assert f"{prompt:,.0f}" in capsys.readouterr().out


def test_a_dry_run_before_sampling_scales_a_sample_of_the_rows_up(run):
    keys = [*documents.reward_keys("http://127.0.0.1/v1", "weights.faithfulness=0"), "dry_run=true"]
    keys += ["sampling.url=http://127.0.0.1/v1", "sampling.model=policy", "sampling.n=3"]
    forecast = run("pairs", *keys, data=documents.write(300)["data"]).summary["forecast"]
    assert forecast["sampling"]["calls"] == {"value": 900, "low": 900, "high": 900, "n": 100}
    assert forecast["reward.judge"]["calls"]["value"] == 300 * (3 * 3 + 1)


@pytest.mark.slow
def test_a_failed_request_is_repeated_unchanged_and_an_unreadable_reply_is_asked_for_anew(run):
    replies = iter([503, "Hm", 503, "[[15]]", "[[4]]"])
    only = [f"weights.{name}=0" for name in ("logicality", "faithfulness", "completeness")]
    with chat_server(lambda _: next(replies)) as (url, requests):
        keys, data = documents.reward_keys(url, "judge.retries=0", *only), documents.write(1)["data"]
        assert [run("score", *keys, data=data, out=out).summary["score"]["value"] for out in "ab"] == [4, 4]
    assert [request["temperature"] for request in requests] == [0.01, 0.01, 0.95, 0.95, 0.95]
    assert requests[0] == requests[1] and requests[2] == requests[3] != requests[4]


def test_a_budget_that_could_never_be_enough_is_refused(run):
    with chat_server(rules.judge) as (url, _):
        for keys, message in {
            ("judge.token_budget=50",): "is less than",
            ("judge.token_budget=9999", "judge.cache=false"): "needs `cache`",
        }.items():
            with pytest.raises(UserError, match=message):
                run("pairs", *documents.reward_keys(url, *keys), **documents.write(1))


@pytest.mark.parametrize(("fault", "message"), [((400, "Too long", {}), "Too long"), ("", "no \\[\\[verdict")])
def test_a_judge_that_keeps_failing_stops_the_run_and_those_prompts_are_tried_again(run, fault, message):
    files, broken = documents.write(12, samples=2), threading.Event()

    def script(request):
        late = not rules.fields(request).get("query", "(0)?").endswith(("(0)?", "(1)?"))
        return fault if broken.is_set() and late else rules.judge(request)

    with chat_server(script) as (url, _):
        keys = documents.reward_keys(url, "judge.patience=3")
        broken.set()
        with pytest.raises(RunError, match=f"3 prompts in a row got no result.*{message}"):
            run("pairs", *keys, **files)
        broken.clear()
        assert run("pairs", *keys, **files).summary["failures"] == 0


def test_a_wrong_server_or_a_row_without_a_document_stops_before_sampling(run, policy, preferences):
    with chat_server(lambda _: 404, {"other": "vllm"}) as (url, _), tiny.embedded_tokens() as passes:
        cases = {documents.write(1)["data"]: "reward.judge.model: ", preferences: "needs rows with `context`"}
        for data, message in cases.items():
            with pytest.raises(UserError, match=message):
                run("pairs", *documents.reward_keys(url), model=policy, data=data)
    assert passes == []
