"""What a report opens with, and the reports of runs that have not finished and of sweeps."""

import json
import logging
import os
import re
import shutil
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import tiny
import turbohtml
from server import chat_server

from prefloop.core import progress
from prefloop.core.errors import RunError, UserCodeError, UserError
from prefloop.core.job import load_job
from prefloop.core.run_folder import RunFolder
from prefloop.eval.pages.answer import answer
from prefloop.eval.sweeps import named_by_values
from prefloop.eval.unfinished import summary_so_far
from prefloop.eval.verdicts import faults, main_measure, verdict
from prefloop.launch import live_report
from prefloop.launch.cluster.failure import Failure
from prefloop.launch.command import main
from prefloop.stats.diagnosis import Diagnosis


def text_of(file, selector="#answer"):
    return " ".join(turbohtml.parse(Path(file).read_bytes()).select_one(selector).text.split())


def estimate(value, half=0.05):
    return {"value": value, "low": value - half, "high": value + half, "n": 100}


def rewards(first, last, **more):
    return {"steps": 8, "first_quarter": {"reward": estimate(first)}, "last_quarter": {"reward": estimate(last)}} | more


def validated(accuracy, longer):
    figures = {"accuracy": estimate(accuracy), "longer": {"accuracy": estimate(longer)}}
    return {"steps": 8, "validation": figures | {"gain_over_longer": estimate(accuracy - longer)}}


def compared(change, win_rate):
    baseline = {"mean": {"reward": estimate(0)}, "cut_off": 0}
    policy = {"mean": {"reward": estimate(change)}, "change": {"reward": estimate(change)}, "cut_off": 0}
    policies = {"baseline": baseline, "dpo": policy | {"win_rate": estimate(win_rate)}}
    return {"prompts": 100, "policies": policies, "findings": []}


def monitored(*warnings):
    figures = {key: {"reward": estimate(value)} for key, value in {"start": 0, "mean": 1, "change": 1}.items()}
    return {"step": 8, "warnings": [{"kind": kind} for kind in warnings]} | figures


@pytest.mark.parametrize(
    ("job", "summary", "outcome", "advice"),
    [
        ("grpo", rewards(0.2, 0.6), "worked", "monitor.data"),
        ("grpo", rewards(0.2, 0.25), "unclear", "Train longer"),
        ("ppo", rewards(0.6, 0.2), "failed", "Lower"),
        ("ppo", rewards(0.2, 0.2, monitor=monitored()), "worked", ""),
        ("ppo", rewards(0.2, 0.6, monitor=monitored("rewards_diverge")), "failed", "kl_coef"),
        ("rm", validated(0.8, 0.6), "worked", ""),
        ("rm", validated(0.8, 0.79), "unclear", "larger model"),
        ("rm", validated(0.7, 0.9), "failed", "larger model"),
        ("dpo", validated(0.7, 0.9), "worked", ""),
        ("dpo", validated(0.7, 0.9) | {"monitor": monitored("rewards_diverge")}, "failed", "beta"),
        ("dpo", validated(0.7, 0.9) | {"starts_at_chance": False}, "done", ""),
        ("dpo", {"steps": 8}, "unmeasured", "validation_share"),
        ("compare", compared(1, 0.7), "worked", ""),
        ("compare", compared(1, 0.52), "unclear", "more prompts"),
    ],
)
def test_a_run_has_worked_only_beyond_chance(job, summary, outcome, advice):
    found = verdict(load_job(job), summary)
    assert found.outcome == outcome and advice in found.advice and bool(advice) == bool(found.advice)


@pytest.mark.parametrize(
    ("change", "promoted", "heading"),
    [(1, None, "It worked"), (-1, None, "It did not work"), (1, False, "It did not work")],
)
def test_a_loop_is_judged_by_what_was_measured_and_by_its_gates(change, promoted, heading):
    stages = {"dpo": {"steps": 8}, "compare": compared(change, 0.5 + change / 4)}
    summary = {"jobs": {name: name for name in stages}, "stages": stages}
    if promoted is not None:
        gates = [{"name": "length", "passed": False, "reason": "answers grew"}]
        summary |= {
            "policy": None,
            "rounds": [{"round": 1, "promoted": False, "gates": gates, "stages": summary["jobs"]}],
        }
    found = answer("loop", Path(), summary)
    assert found.heading == heading and "validation_share" not in str(found.advice)
    assert ("answers grew" in str(found.wrong)) == (promoted is not None)


def test_runs_are_never_ranked_by_their_implicit_reward():
    by_run = {"a": estimate(0), "b": estimate(1)}
    measures = {"held out: change in reward": by_run, "training margin, last steps": by_run}
    assert main_measure({"measures": {"dpo": measures}})[0] == "training margin, last steps"
    assert main_measure({"measures": {"ppo": {"reward, last quarter": by_run} | measures}})[0].startswith("held out")


def test_a_run_that_has_long_been_silent_is_no_longer_called_running():
    RunFolder(Path()).start("dpo", {})
    assert summary_so_far(Path())["unfinished"]["status"] == "running"
    os.utime("run.json", (0, 0))
    assert summary_so_far(Path())["unfinished"]["status"] == "interrupted"


def test_each_diagnosis_of_a_poor_reward_counts_as_a_fault():
    longer, said = np.arange(400) % 2 == 0, set()
    for wins in (longer, np.zeros(400), np.arange(400) % 4 < 2):
        diagnosis = Diagnosis(wins, ~longer, ["German", "Thai"] * 200, range(400))
        said |= {*diagnosis.on_learning(longer), *diagnosis.on_truncation()}
    assert len(said) == 5 and set(faults({"findings": list(said)})) == said


def test_a_page_names_languages_and_folds_what_says_nothing(run, function_reward):
    rows = [
        {"id": n, "prompt": f"{step} {n}", "chosen": "aa" if n % step else "a", "rejected": "b", "language": code}
        for code, step in {"eng_Latn": 20, "tha_Thai": 2}.items()
        for n in range(60)
    ]
    folder = run("bench", *function_reward("len(r)"), data=tiny.write_rows(Path("rows.jsonl"), rows)).folder
    page = folder / "report.html"
    said, _, wrong = text_of(page).partition("What is wrong")
    assert "right on 72.5%" in said and "in Thai by 45.0" in wrong
    assert "Thai" in text_of(page, ".heat") and "tha_Thai" not in text_of(page, "body")
    assert "failures" in text_of(page, ".nothing") and "failures" not in text_of(page, "dl")


@pytest.fixture
def grpo(policy, preferences):
    """Its reward is the number of the step. At step 7 it keeps the page as it is then, and stops the job."""
    Path("reward.py").write_text(
        "import pathlib, shutil, time\n"
        "def reward(prompt, responses):\n"
        "    (log,) = list(pathlib.Path('run').rglob('metrics.jsonl')) or [None]\n"
        "    step = 1 + (log.read_text().count('\\n') if log else 0)\n"
        "    if step == 7 and not pathlib.Path('seen.html').exists():\n"
        "        page = pathlib.Path('run/report.html')\n"
        "        while not page.exists() or 'training: 6/8' not in page.read_text(): time.sleep(0.05)\n"
        "        shutil.copy(page, 'seen.html')\n"
        "        raise KeyboardInterrupt\n"
        "    return [step + n / 100 for n in range(len(responses))]\n"
    )
    keys = {"job": "grpo", "model": str(policy), "data": str(preferences), "batch_size": 1}
    keys |= {"reward": {"kind": "function", "target": "reward.py:reward"}, "sampling": {"n": 2, "max_new_tokens": 2}}
    return keys | {"trainer": {"max_steps": 8, "logging_steps": 1, "save_steps": 2}}


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_running_and_an_interrupted_job_have_a_current_page(run, grpo, monkeypatch, in_a_loop):
    monkeypatch.setattr(live_report, "SECONDS_BETWEEN_PAGES", 0.1)
    monkeypatch.setattr(live_report, "LARGEST_SHARE_OF_TIME", 1)
    Path("job.yaml").write_text(json.dumps({"job": "loop", "stages": {"align": grpo}} if in_a_loop else grpo))
    with pytest.raises(KeyboardInterrupt):
        run("job.yaml", out="run")
    assert re.match(r"Still running.*training: 6/8, .* left, reward 6", text_of("seen.html"))
    assert 'http-equiv="refresh"' in Path("seen.html").read_text()
    assert text_of("run/report.html").startswith("Interrupted")
    assert in_a_loop or "the reward went from 1 to 6" in text_of("run/report.html")

    name = "run/align" if in_a_loop else "run"
    assert run("report", runs="run", out="page").summary["measures"]["grpo"]["reward, last quarter"][name]["value"] < 7
    assert f"{name}: has not finished (interrupted)" in text_of("page/report.html")
    run("job.yaml", out="run")
    assert "from 1.5 to 7.5" in text_of("run/report.html") and "refresh" not in Path("run/report.html").read_text()
    assert run("report", runs="run", out="page").summary["measures"]["grpo"]["reward, last quarter"][name]["value"] > 7


def test_a_failed_run_has_its_error_on_its_page_and_can_be_replaced(run, preferences, function_reward):
    with pytest.raises(UserError):
        run("score", *function_reward("float('key=sec' + 'ret')"), data=preferences, out="run")
    assert text_of("run/report.html").startswith("Stopped by an error reward.target: failed")
    assert not any(b"secret" in file.read_bytes() for file in Path("run").iterdir() if file.is_file())
    run("score", *function_reward("1"), data=preferences, out="run")
    assert text_of("run/report.html").startswith("The result")


def test_a_page_has_the_error_of_a_rank_but_not_that_of_a_users_code():
    try:
        raise RunError("The gradient is NaN.") from FloatingPointError("secret")
    except RunError as error:
        ours = error
    for error, shown in [(ours, "The gradient is NaN."), (UserCodeError("secret", "grader"), "grader: failed.")]:
        (folder := RunFolder(Path(type(error).__name__))).path.mkdir()
        folder.start("dpo", {})
        folder.end("failed", 1)
        live_report.write_after_stop(folder, "dpo", Failure.of(error, rank=1).as_error())
        assert shown in text_of(page := folder.path / "report.html") and "secret" not in page.read_text()


@pytest.mark.parametrize("job", ["dpo", "kto"])
def test_an_accuracy_that_the_policy_had_before_is_no_success(run, policy, preferences, job):
    trained = run("dpo", "trainer.learning_rate=0.02", "batch_size=2", model=policy, data=preferences).folder
    rows = tiny.preference_rows(40)[8:]
    keys = [f"reference={policy}", f"eval_data={tiny.write_rows(Path('held_out.jsonl'), rows)}", "batch_size=8"]
    summary = run(job, *keys, "trainer.learning_rate=1e-9", model=trained, data=preferences).summary
    accuracy = summary["validation"].get("ratings", summary["validation"])["accuracy"]
    assert accuracy["low"] > 0.5 and verdict(load_job(job), summary).outcome == "done"


@pytest.mark.parametrize("job", ["rm", "genrm"])
def test_a_reward_model_that_is_behind_length_is_told_so(job):
    assert "is behind it by 20.0" in verdict(load_job(job), validated(0.7, 0.9)).said[0]


def test_a_sweep_is_not_named_by_a_key_that_an_earlier_release_lacked():
    for name, keys in {"0": "newer: auto\nbeta: 0.05", "1": "beta: 0.1"}.items():
        Path(name).mkdir()
        Path(name, "config.yaml").write_text(keys)
    assert named_by_values([Path("0"), Path("1")]) == {"beta=0.05": "0", "beta=0.1": "1"}


def test_the_log_shows_judge_calls_before_the_first_prompt_is_done(run, monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)

    def script(request):
        deadline = time.monotonic() + 20
        while "slow" in json.dumps(request) and "judge 1 call" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        return "[[5]]"

    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "Why?", "chosen": "quick", "rejected": "slow"}])
    with chat_server(script) as (url, _), caplog.at_level(logging.INFO, "prefloop"):
        judge = [f"reward.judge.url={url}", "reward.judge.model=m"]
        run("score", "reward=judge", "reward.criteria=Is it right?", *judge, data=data)
    assert re.search(r"scoring: 0/1, reward.judge 1 call, .* of memory", caplog.text)


def test_the_log_has_the_monitors_measurements(run, policy, preferences, caplog):
    held_out = tiny.write_rows(Path("held_out.jsonl"), [{"prompt": f"Why {n}?"} for n in range(3)])
    keys = [f"monitor.data={held_out}", "monitor.sampling.max_new_tokens=3", "trainer.max_steps=1"]
    with caplog.at_level(logging.INFO, "prefloop"):
        length = run("dpo", *keys, model=policy, data=preferences).summary["monitor"]["mean"]["length"]
    assert re.search(rf"Monitor, step 1: reward .*, length {length['value']:.3g} \(", caplog.text)


def test_a_sweep_ends_with_one_table_and_one_page(run, policy, preferences, capsys):
    keys = ["dpo", f"model={policy}", f"data={preferences}", "trainer.max_steps=2", "batch_size=2", "out=sweep", "-m"]
    assert main([*keys, "loss=dpo,simpo", "trainer.learning_rate=0.01,0.1"]) == 0
    names = [f"trainer.learning_rate={rate} loss={loss}" for loss in ("dpo", "simpo") for rate in (0.01, 0.1)]
    table = capsys.readouterr().out.rpartition("sweep/3/report.html")[2]
    assert re.search(r"loss=dpo\s+loss=dpo\s+loss=simpo\s+loss=simpo", table) and "sweep/report/report.html" in table
    assert text_of("sweep/report/report.html", ".grid tr").replace(" ", "") == "".join(names).replace(" ", "")
    margins = run("report", runs="sweep").summary["measures"]["dpo"]["training margin, last steps"]
    for place, name in enumerate(names):
        assert margins[name] == json.loads(Path(f"sweep/{place}/summary.json").read_text())["last_steps"]["margin"]


def test_a_report_on_three_long_runs_takes_less_memory_than_the_log_of_one(run, grpo):
    Path("seen.html").touch()
    Path("job.yaml").write_text(json.dumps(grpo))
    first = run("job.yaml", out="sweep/0").folder
    metrics, rollout = (tiny.read_rows(first / name)[0] for name in ("metrics.jsonl", "rollouts.jsonl"))
    tiny.write_rows(first / "metrics.jsonl", [metrics | {"step": step} for step in range(3000)])
    rollouts = [rollout | {"step": n // 8, "response": "word " * 2000} for n in range(3000)]
    size = Path(tiny.write_rows(first / "rollouts.jsonl", rollouts)).stat().st_size
    for number in (1, 2):
        shutil.copytree(first, f"sweep/{number}", ignore=shutil.ignore_patterns("checkpoints", "model"))
    tracemalloc.start()
    try:
        run("report", runs="sweep")
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def test_inspect_opens_with_what_it_read(run, preferences):
    said = text_of(run("inspect", data=preferences).folder / "report.html")
    assert "It has read 8 rows. None is a duplicate" in said and "No row names a language" in said


def test_the_suspects_of_an_audit_that_learned_nothing_come_with_a_warning(run, scorer, preferences, caplog):
    audit = run("audit", "folds=2", "trainer.learning_rate=0", model=scorer, data=preferences).folder
    assert text_of(audit / "report.html").startswith("It is not clear")
    run("rm", "dry_run=true", suspects=audit, model=scorer, data=preferences)
    assert "its suspects may well be right" in caplog.text
