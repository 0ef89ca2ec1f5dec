import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import served
import tiny

from prefloop.core.errors import UserError
from prefloop.launch.recipes import load_recipe
from prefloop.rewards.for_trl import reward_function

SOURCE = """
import re, signal, threading, time

calls = []

def loop():
    while True:
        try:
            sum(range(100))
        except Exception:
            pass

def sleep():
    time.sleep(3600)

def match():
    re.fullmatch("(a+)+", "a" * 80 + "b")

def alarm_then_loop():
    previous = signal.signal(signal.SIGALRM, print)
    signal.alarm(5)
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)
    loop()

def catch_once():
    try:
        loop()
    except:
        loop()

def raise_another_error():
    try:
        loop()
    except BaseException as error:
        raise RuntimeError from error

def quick():
    pass

def reward(prompt, responses):
    threading.current_thread().name += " was used"
    calls.append(responses)
    globals()[prompt[0]["content"]]()
    return [len(calls)] * len(responses)
"""
KEYS = ("reward=function", "reward.target=slow.py:reward", "reward.timeout=0.2")
ERROR = "the function did not return within its `timeout` of 0.2 s"


@pytest.fixture(autouse=True)
def _function(monkeypatch):
    Path("slow.py").write_text(SOURCE)
    monkeypatch.setattr("prefloop.rewards.time_limit.SECONDS_TO_CLEAN_UP", 0.1)
    monkeypatch.setattr(threading.current_thread(), "name", "MainThread")


def rows(*prompts):
    return [{"prompt": prompt, "responses": ["a", "b"]} for prompt in prompts]


def test_a_late_call_is_a_failure_and_the_run_goes_on_with_the_functions_state(run):
    hangs = ["loop", "sleep", "match", "alarm_then_loop", "catch_once", "raise_another_error"]
    result = run("score", *KEYS, data=tiny.write_rows(Path("rows.jsonl"), rows("quick", *hangs, "quick")))
    first, *late, last = tiny.read_rows(result.folder / "scores.jsonl")
    assert (first["scores"], last["scores"], result.summary["failures"]) == ([1, 1], [8, 8], 12)
    assert [row["errors"] for row in late] == [[ERROR, ERROR]] * 6
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL and signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


def test_serve_answers_after_a_late_call_and_no_loop_goes_on():
    with served.in_thread(*KEYS) as url:
        replies = served.call(f"{url}/score", rows("quick", "loop", "catch_once", "sleep", "quick"))[1]
        # Left are the thread that sleeps, and the one that took over.
        assert sum("was used" in thread.name for thread in threading.enumerate()) == 2
    assert [reply["scores"][0] for reply in replies] == [1, None, None, None, 5]
    assert [reply["errors"][0] for reply in replies[1:4]] == [ERROR] * 3


def test_outside_the_main_thread_calls_share_one_thread_and_errors_come_through():
    Path("state.py").write_text(
        "import threading\nstate = threading.local()\n"
        "def reward(prompt, responses):\n"
        "    state.calls = getattr(state, 'calls', 0) + 1\n"
        "    return [state.calls / len(responses[0])]\n"
    )
    function = reward_function("function", target="state.py:reward")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(function, ["Q", "R"], ["a", "a"]).result() == [1, 2]
        with pytest.raises(UserError, match="ZeroDivisionError"):
            pool.submit(function, ["Q"], [""]).result()


def test_the_limit_can_be_lifted_and_is_no_part_of_a_runs_identity():
    Path("slow.py").write_text("import time\ndef reward(prompt, responses): return [time.sleep(0.05) or 1]")
    kinds = [load_recipe("serve", *KEYS[:2], f"reward.timeout={seconds}").reward for seconds in (0.01, "null")]
    assert kinds[0].identity() == kinds[1].identity()
    functions = [reward_function(**kind.model_dump()) for kind in kinds]
    assert [function(["Q"], ["a"]) for function in functions] == [[None], [1]]
