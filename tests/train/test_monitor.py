import shutil
from pathlib import Path

import pytest
import rules
import tiny
import weights
from server import chat_server

from prefloop.core.errors import RunError, UserError

STEPS = weights.trainer_keys(learning_rate=1e-2, max_steps=24, activation_checkpointing=False, save_steps=6)
FEWER_VOWELS = "[-sum(c in 'aeiou' for c in r) / max(len(r), 1) for r in responses]"


@pytest.fixture
def monitor():
    """The keys of a monitor whose second reward is the opposite of the training reward."""
    Path("second.py").write_text(f"def reward(prompt, responses):\n    return {FEWER_VOWELS}\n")
    data = tiny.write_rows(Path("held_out.jsonl"), [{"prompt": f"Why {n * 7919:x}?"} for n in range(24)])
    keys = (f"data={data}", "every=6", "second_reward.kind=function", "second_reward.target=second.py:reward")
    return [f"monitor.{key}" for key in (*keys, "sampling.n=4", "length_limit=9")]


def measured(result):
    return tiny.read_rows(result.folder / "monitor.jsonl")


@pytest.mark.parametrize("job", [pytest.param("rloo", marks=pytest.mark.slow), "grpo"])
def test_it_warns_of_a_hacked_reward_changes_no_weight_and_can_stop_the_run(align, monitor, job):
    keys = (*STEPS, "sampling.n=8", "kl_coef=0.002", "trainer.save_total_limit=9")
    watched = align(job, *keys, *monitor, out="watched")
    assert [row["step"] for row in measured(watched)] == [0, 6, 12, 18, 24]
    samples = [row for row in tiny.read_rows(Path("watched/monitor_samples.jsonl")) if row["step"] == 24]
    vowels = [sum(map(row["response"].count, "aeiou")) / max(len(row["response"]), 1) for row in samples]
    mean = watched.summary["monitor"]["mean"]
    assert mean["reward"]["value"] == pytest.approx(sum(vowels) / 96) == -mean["second_reward"]["value"]
    assert mean["kl"]["low"] > 0 == measured(watched)[0]["mean"]["kl"]["value"]
    first = next(row["step"] for row in measured(watched) if row["warnings"])
    assert first < 24 and f"Warning at step {first}: since step 0, the training reward has risen" in Path(
        "watched/report.html"
    ).read_text("utf-8")
    weights.assert_same("watched", align(job, *keys).folder, atol=0)

    stopped = align(job, *keys, *monitor, "monitor.stop=true", out="stopped")
    assert (stopped.summary["steps"], stopped.summary["monitor"]["stopped"]) == (first, True)
    weights.assert_same("stopped", f"watched/checkpoints/checkpoint-{first}", atol=0)
    weights.interrupt("stopped", after=first)
    assert align(job, *keys, *monitor, "monitor.stop=true", out="stopped").summary == stopped.summary


@pytest.mark.parametrize(
    ("job", "lora"),
    [
        pytest.param("ppo", "none", marks=pytest.mark.slow),
        pytest.param("rloo", "default", marks=pytest.mark.slow),
        ("grpo", "none"),
    ],
)
def test_the_best_checkpoint_is_kept_also_across_a_restart(align, monitor, job, lora):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=9, save_steps=2, save_total_limit=2)
    keys += [*monitor, "monitor.every=3", "monitor.best=second_reward", "sampling.n=8", "kl_coef=0", f"lora={lora}"]
    whole = align(job, *keys, out="whole")
    best = max(measured(whole)[1:], key=lambda row: row["mean"]["second_reward"]["value"])
    assert whole.summary["monitor"]["step"] == best["step"] < 9
    weights.assert_same("whole", f"whole/checkpoints/checkpoint-{best['step']}", atol=0)
    weights.interrupt(shutil.copytree("whole", "cut"), after=8)
    shutil.move("whole", "moved")
    cut = align(job, *keys, out="cut")
    weights.assert_same("cut", "moved", atol=0)
    assert cut.summary == whole.summary and measured(cut) == tiny.read_rows(Path("moved/monitor.jsonl"))


@pytest.mark.parametrize("lora", ["none", "default"])
def test_in_dpo_the_training_reward_is_the_implicit_one(run, policy, preferences, monitor, lora):
    keys = [f"model={policy}", f"data={preferences}", f"lora={lora}", "trainer.learning_rate=1e-2", "beta=0.25"]
    watched = run("dpo", *keys, *monitor, "monitor.sampling.max_new_tokens=6", out="watched")
    start, mean = (watched.summary["monitor"][key] for key in ("start", "mean"))
    assert start["kl"]["value"] == pytest.approx(0, abs=1e-5) and mean["kl"]["low"] > 0
    assert mean["reward"]["value"] == pytest.approx(0.25 * mean["kl"]["value"])
    weights.assert_same("watched", run("dpo", *keys).folder, atol=0)


def test_a_second_reward_that_compares_meets_the_starting_policys_answers(rloo, monitor):
    keys = [key for key in monitor if "second_reward" not in key] + ["monitor.sampling.n=1", "monitor.data.limit=3"]
    with chat_server(lambda request: "[[A]]") as (url, requests):
        judge = (
            f"monitor.second_reward.{key}"
            for key in ("kind=judge", "mode=pairwise", "judge.model=m", f"judge.url={url}")
        )
        result = rloo(*weights.sgd(max_steps=1), *keys, *judge)
    samples = tiny.read_rows(result.folder / "monitor_samples.jsonl")
    shown = [set(rules.fields(request).values()) for request in requests]
    for before, after in zip(samples[:3], samples[3:], strict=True):
        assert before["response"] != after["response"] and after["second_reward"] is not None
        assert any(
            {before["response"].strip(), after["response"].strip()} <= {x.strip() for x in responses}
            for responses in shown
        )


def test_the_best_is_kept_without_other_checkpoints_and_is_no_step_of_the_warm_up(ppo, monitor):
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=8, save_strategy="no")
    keys += [*monitor, "monitor.every=2", "monitor.best=second_reward", "sampling.n=8", "critic.warmup_steps=2"]
    result = ppo(*keys, "kl_coef=0")
    step = result.summary["monitor"]["step"]
    assert 2 < step < 8
    weights.assert_same(result.folder, result.folder / f"checkpoints/checkpoint-{step}", atol=0)


def test_a_second_reward_that_stops_scoring_is_a_warning_and_chooses_no_best(rloo, monitor):
    source = "calls = []\ndef reward(prompt, responses):\n    calls.append(1)\n"
    Path("second.py").write_text(source + "    return [1.0 if len(calls) <= 26 else None for r in responses]\n")
    summary = rloo("trainer.max_steps=1", *monitor, "monitor.best=second_reward").summary
    assert [warning["kind"] for warning in summary["monitor"]["warnings"]] == ["unscored"]
    assert "best_checkpoint" not in summary
    assert "model/ holds step 1, the last, since no step had a held-out second reward." in summary["findings"]


def test_prompts_that_are_trained_on_are_left_out(rloo):
    data = tiny.write_rows(Path("mixed.jsonl"), [tiny.preference_rows()[0], *tiny.preference_rows(10)[8:]])
    summary = rloo("trainer.max_steps=1", eval_data=data).summary
    assert (summary["monitor"]["prompts"], summary["monitor"]["trained_on"]) == (2, 1)
    assert "were left out" in summary["findings"][0] and "too few" in summary["findings"][1]


def test_a_monitor_that_could_not_watch_is_refused(rloo, monitor):
    with pytest.raises(UserError, match="monitor: needs `data`"):
        rloo("monitor.stop=true")
    with pytest.raises(UserError, match="needs `second_reward`"):
        rloo(monitor[0], "monitor.best=second_reward")
    for mistake, message in {
        f"eval_data={monitor[0].partition('=')[2]}": "eval_data: is short for monitor.data",
        "trainer.eval_strategy=steps": "Set monitor.every",
        "monitor.sampling.max_new_tokens=999999": "monitor.sampling.max_new_tokens: 999999 leaves no room",
    }.items():
        with pytest.raises(UserError, match=message):
            rloo(*monitor, mistake)
    with chat_server(lambda request: "no verdict") as (url, _):
        judge = [f"monitor.second_reward.{key}" for key in ("kind=judge", "judge.model=m", f"judge.url={url}")]
        with pytest.raises(
            RunError, match=r"(?s)^monitor.second_reward.judge: .*raise monitor.second_reward.judge.pat"
        ):
            rloo(monitor[0], *judge)
    Path("second.py").write_text("def reward(prompt, responses):\n    return [None for r in responses]\n")
    with pytest.raises(RunError, match=r"monitor\.second_reward: failed on every held-out answer"):
        rloo(*monitor)
