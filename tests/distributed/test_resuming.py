"""Pre-emption, kills and a full disk, and going on with other processes."""

import random
import shutil
import signal
import subprocess
import time
from itertools import permutations
from pathlib import Path

import killing
import pytest
import tiny
import weights
from rank_pool import matrix

from prefloop.core.errors import RunError, UserError
from prefloop.core.run_folder import RunFolder

LAYOUTS = ("one", "none", "zero2", "zero3", "zero3_offload")


@pytest.fixture
def keys(policy, preferences):
    """AdamW, with a warm-up, a decay and several epochs."""
    fields = weights.trainer_keys(learning_rate=1e-3, warmup_steps=2, weight_decay=0.1, max_steps=8, save_steps=4)
    return [*fields, f"model={policy}", f"data={preferences}", "batch_size=3"]


@pytest.fixture
def on(run, on_two_ranks):
    """Runs in one process without DeepSpeed, or on two ranks."""

    def on(layout, *arguments, **keys):
        return run(*arguments, **keys) if layout == "one" else on_two_ranks(*arguments, deepspeed=layout, **keys)

    return on


def assert_same_run(actual, expected, atol=1e-5):
    weights.assert_same(actual, expected, atol)
    logs = [tiny.read_rows(Path(folder, "metrics.jsonl")) for folder in (actual, expected)]
    for ours, theirs in zip(*logs, strict=True):
        for name in theirs:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-3)
        assert ours.get("learning_rate") == pytest.approx(theirs.get("learning_rate"))


def status(folder):
    return RunFolder(Path(folder)).record()["status"]


@pytest.mark.parametrize(
    ("first", "then"),
    matrix(
        [*permutations(LAYOUTS, 2), *zip(LAYOUTS, LAYOUTS, strict=True)],
        [("zero2", "one"), ("one", "zero3"), ("zero3", "zero2")],
    ),
)
def test_a_run_goes_on_in_another_layout(run, on, keys, first, then):
    weights.interrupt(on(first, "dpo", *keys, out="moved").folder, after=4)
    assert_same_run(on(then, "dpo", *keys, out="moved").folder, run("dpo", *keys, out="whole").folder)


@pytest.mark.slow
@pytest.mark.parametrize("deepspeed", ["zero2", "zero3"])
@pytest.mark.parametrize(("first", "then"), [(2, 1), (1, 2), (2, 3)])
def test_deepspeed_goes_on_with_another_number_of_ranks(run, keys, deepspeed, first, then):
    weights.interrupt(run("dpo", *keys, f"launch.processes={first}", deepspeed=deepspeed, out="moved").folder, after=4)
    run("dpo", *keys, f"launch.processes={then}", deepspeed=deepspeed, out="moved")
    assert_same_run("moved", run("dpo", *keys, out="whole").folder)


@pytest.mark.parametrize(
    ("job", "first", "then"),
    matrix(
        [
            (job, *layouts)
            for job in ("rm", "sft", "ppo", "rloo", "grpo")
            for layouts in [("zero3", "one"), ("one", "zero2"), ("zero3", "zero3")]
        ],
        quick=[("sft", "one", "zero2")],
    ),
)
def test_every_job_goes_on_in_another_layout(run, on, keys, scorer, function_reward, job, first, then):
    if job == "rm":
        keys += [f"model={scorer}", "lora=default"]
    elif job != "sft":
        keys += [*function_reward("len(r)"), "sampling.max_new_tokens=4", "reward_scaling=running"]
        keys += ["critic.learning_rate=0.01", "lora=default"] if job == "ppo" else []
    keys += ["trainer.adam_epsilon=1e-5"]  # Or it makes whole steps of the rounding in gradients that should be 0.
    weights.interrupt(on(first, job, *keys, out="moved").folder, after=4)
    assert_same_run(on(then, job, *keys, out="moved").folder, run(job, *keys, out="whole").folder)


@pytest.mark.parametrize("layout", ["one", pytest.param("zero3", marks=pytest.mark.slow)])
def test_a_model_whose_files_have_other_names_than_its_weights_resumes(run, on, keys, layout):
    keys += [f"model={tiny.save('experts', 'mixtral')}", "trainer.adam_epsilon=1e-5"]
    weights.interrupt(run("dpo", *keys, out="moved").folder, after=4)
    assert_same_run(on(layout, "dpo", *keys, out="moved").folder, run("dpo", *keys, out="whole").folder)


@pytest.mark.slow
def test_the_best_checkpoint_may_be_of_an_earlier_layout(run, on, keys, function_reward):
    held_out = tiny.write_rows(Path("held_out.jsonl"), [{"prompt": "Why?"}])
    keys += [
        f"monitor.data={held_out}",
        "monitor.every=2",
        "monitor.sampling.max_new_tokens=2",
        "monitor.best=second_reward",
    ]
    Path("falling.py").write_text(
        "import glob\ndef reward(prompt, responses):\n    return [-len(glob.glob('moved/checkpoints/*'))]\n"
    )
    keys += [
        "monitor.second_reward=function",
        "monitor.second_reward.target=falling.py:reward",
        "trainer.save_total_limit=9",
    ]
    weights.interrupt(on("zero2", "dpo", *keys, out="moved").folder, after=4)
    assert on("zero3", "dpo", *keys, out="moved").summary["best_checkpoint"] == "checkpoints/checkpoint-2"
    weights.assert_same("moved", "moved/checkpoints/checkpoint-2", atol=0)


def test_a_half_written_checkpoint_is_passed_over(run, keys):
    whole = run("dpo", *keys, out="whole").folder
    folder = run("dpo", *keys, out="killed").folder
    weights.interrupt(folder, after=8)
    (folder / "checkpoints/checkpoint-8/complete").unlink()
    (folder / "checkpoints/checkpoint-8/model.safetensors").write_bytes(b"half")
    (folder / "checkpoints/checkpoint-8/global_step8").mkdir()
    assert_same_run(run("dpo", *keys, out="killed").folder, whole, atol=0)
    assert not (folder / "checkpoints/checkpoint-8/global_step8").exists()


@pytest.mark.parametrize("layout", ["one", pytest.param("zero3", marks=pytest.mark.slow)])
def test_resume_from_takes_new_settings_and_keeps_the_reference(run, on, keys, layout):
    origin = run("dpo", *keys, out="origin").folder / "checkpoints/checkpoint-4"
    assert_same_run(on(layout, "dpo", *keys, resume_from=origin, out="same").folder, "origin")
    halved = on(layout, "dpo", *keys, "trainer.learning_rate=5e-4", resume_from=origin, out="halved").folder
    ours, theirs = (tiny.read_rows(folder / "metrics.jsonl") for folder in (halved, Path("origin")))
    assert ours[:4] == theirs[:4]
    assert ours[4]["loss"] == pytest.approx(theirs[4]["loss"], abs=1e-5)
    assert [row["learning_rate"] for row in ours[4:]] == pytest.approx([row["learning_rate"] / 2 for row in theirs[4:]])
    with pytest.raises(UserError, match="resume_from: lora must stay as in"):
        run("dpo", *keys, lora="default", resume_from=origin)
    with pytest.raises(UserError, match="is not a complete checkpoint"):
        run("dpo", *keys, resume_from="origin")
    weights.interrupt("same", after=4)
    shutil.rmtree(origin)
    assert_same_run(run("dpo", *keys, resume_from=origin, out="same").folder, "origin")


@pytest.mark.parametrize("more", [(), pytest.param(("deepspeed=zero3", "launch.processes=2"), marks=pytest.mark.slow)])
def test_sigterm_saves_the_step_and_exits(run, keys, more):
    keys += ["trainer.max_steps=60", "trainer.save_strategy=no", "trainer.adam_epsilon=1e-5", "wandb=offline"]
    with killing.started("dpo", *keys, *more, "out=stopped") as command:
        killing.wait_for("stopped/metrics.jsonl", command)
        with pytest.raises(UserError, match="another job is writing"):
            run("dpo", *keys, out="stopped")
        command.terminate()
        assert command.wait() == 130
    (checkpoint,) = Path("stopped/checkpoints").glob("*/complete")
    steps = len(tiny.read_rows(Path("stopped/metrics.jsonl")))
    assert (checkpoint.parent.name, status("stopped")) == (f"checkpoint-{steps}", "interrupted")
    assert steps < 60
    assert_same_run(run("dpo", *keys, out="stopped").folder, run("dpo", *keys[:-1], out="whole").folder, atol=1e-4)
    starts = list(Path("stopped/wandb").glob("offline-run-*"))
    assert (len(starts), len({start.name.rpartition("-")[2] for start in starts})) == (2, 1)  # One W&B run.


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [(), killing.torchrun(2)], ids=["own", "torchrun"])
def test_saving_may_outlast_torchruns_grace(keys, function_reward, launcher):
    """Every process gets the signal, as under Slurm, while a reward holds the step up for 40 seconds."""
    slow = "(os.path.exists('stopped/metrics.jsonl') and (open('slow', 'w'), time.sleep(40)) and 1) or 0"
    Path("slow.py").write_text(
        f"import os, time\ndef reward(prompt, responses):\n    return [{slow}] * len(responses)\n"
    )
    keys += ["reward=function", "reward.target=slow.py:reward", "sampling.max_new_tokens=2", "batch_size=2"]
    with killing.started(
        "ppo", *keys, "deepspeed=zero3", "launch.processes=2", "out=stopped", launcher=launcher
    ) as command:
        killing.wait_for("slow", command)
        everyone, asked = killing.family(command), time.monotonic()
        for process in everyone:
            process.terminate()
        killing.assert_gone(everyone, seconds=90)
    assert time.monotonic() - asked > 35
    assert [file.parent.name for file in Path("stopped/checkpoints").glob("*/complete")] == ["checkpoint-2"]
    assert status("stopped") == "interrupted"


@pytest.mark.slow
def test_ten_sigkills_end_in_the_weights_of_an_uninterrupted_run(on_two_ranks, keys):
    keys += ["trainer.max_steps=60", "trainer.save_steps=2", "deepspeed=zero3", "launch.processes=2"]
    chance, during_a_save, steps = random.Random(0), 0, []
    for kill in range(10):
        before = set(Path().glob("killed/checkpoints/*/complete"))
        with killing.started("dpo", *keys, "out=killed") as command:
            killing.wait_until(lambda: set(Path().glob("killed/checkpoints/*/complete")) - before, command)  # noqa: B023
            time.sleep(chance.uniform(0, 0.6))
            if kill % 2:
                killing.wait_until(_being_saved, command, pause=0)
                time.sleep(chance.uniform(0, 0.01))
            everyone = killing.family(command)
            # All at once, as when a node fails; or one rank, as when memory runs out; or the command alone.
            for process in [everyone, everyone, everyone[-1:], everyone, everyone[:1]][kill % 5]:
                process.send_signal(signal.SIGKILL)
            killing.assert_gone(everyone, seconds=60)
        during_a_save += bool(_being_saved())
        steps.append(len(tiny.read_rows(Path("killed/metrics.jsonl"))))
        assert not Path("killed/model").exists()
    print(f"Killed after steps {steps}, {during_a_save} times during a save.")
    assert during_a_save >= 3
    assert_same_run(on_two_ranks("dpo", *keys, out="killed").folder, on_two_ranks("dpo", *keys, out="whole").folder, 0)


def _being_saved():
    folders = list(Path().glob("killed/checkpoints/checkpoint-*"))
    folders.sort(key=lambda folder: int(folder.name.partition("-")[2]))
    return folders and not (folders[-1] / "complete").exists()


@pytest.mark.parametrize("more", [(), pytest.param(("deepspeed=zero2", "launch.processes=2"), marks=pytest.mark.slow)])
def test_a_full_disk_leaves_the_last_checkpoint_whole(run, keys, more):
    keys += ["trainer.save_total_limit=1", *more]
    whole = run("dpo", *keys, out="whole").folder
    size = sum(file.stat().st_size for file in whole.glob("checkpoints/**/*") if file.is_file())
    (disk := Path("disk")).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size * 7 // 4}", "tmpfs", disk], check=False).returncode:
        pytest.skip("Making a small disk needs root.")
    try:
        with pytest.raises(RunError, match=r"checkpoint-8 could not be written, with 0\.0 GiB free"):
            run("dpo", *keys, out=disk / "run")
        assert [marker.parent.name for marker in disk.glob("run/checkpoints/*/complete")] == ["checkpoint-4"]
        assert more or not (disk / "run/checkpoints/checkpoint-8").exists()  # Another rank may have written on.
        assert status(disk / "run") == "failed"
        subprocess.run(["mount", "-o", f"remount,size={size * 9}", disk], check=True)
        assert_same_run(run("dpo", *keys, out=disk / "run").folder, whole, atol=0)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
