"""A vLLM that the job starts, and that has to end with it."""

import os
import subprocess
from pathlib import Path

import cluster
import killing
import psutil
import pytest
import real_vllm
import tiny

pytestmark = pytest.mark.vllm


def metrics(name):
    file = Path("run/metrics.jsonl")
    return [row[name] for row in tiny.read_rows(file) if name in row] if file.exists() else []


def has_made(steps):
    file = Path("run/metrics.jsonl")
    return lambda: file.exists() and file.read_text().count("\n") >= steps


@pytest.fixture
def command(small):
    return ["grpo", *small, *real_vllm.started_by_the_job(), "trainer.max_steps=24", "trainer.save_steps=2", "out=run"]


def assert_finished():
    assert metrics("step") == list(range(1, 25)) and max(metrics("logprob_gap")) < 1e-3
    assert {file.suffix for file in Path("run/vllm").iterdir()} == {".log"}


def test_a_job_starts_it_trains_through_it_and_ends_it(run, command):
    run(*command, "lora=default", "trainer.lr_scheduler_type=constant")
    assert_finished()
    assert sum(metrics("reward")[-6:]) > 1.2 * sum(metrics("reward")[:6])
    assert not real_vllm.engines_of(os.getpid())


@pytest.mark.parametrize("keys", [["lora=default"], ["launch.processes=2", "deepspeed=zero3"]], ids=["lora", "zero3"])
def test_after_sigkill_of_the_trainer_no_engine_is_left_and_the_same_command_finishes(command, keys):
    with killing.started(*command, *keys) as job:
        killing.wait_until(has_made(3), job)
        engines = real_vllm.engines_of(job.pid)
        job.kill()
    assert len(engines) > 1
    killing.assert_gone(engines, 20)
    assert subprocess.run([killing.COMMAND, *command, *keys], check=False).returncode == 0
    assert_finished()


@pytest.mark.parametrize(
    ("victim", "keys"),
    [("server", ["lora=default"]), ("worker", ["launch.processes=2", "deepspeed=zero3", "sampling.overlap=true"])],
)
def test_after_sigkill_of_the_engine_it_is_started_again_and_the_job_finishes(command, victim, keys):
    with killing.started(*command, *keys) as job:
        killing.wait_until(has_made(3), job)
        server, *workers = first = real_vllm.engines_of(job.pid)
        (
            server if victim == "server" else next(w for w in workers if "EngineCore" in w.name() + str(w.cmdline()))
        ).kill()
        killing.assert_gone(first, 60)
        killing.wait_until(has_made(12), job)
        second = real_vllm.engines_of(job.pid)
        assert job.wait() == 0
    assert second and not set(first) & set(second)
    killing.assert_gone(second, 0)
    assert_finished()


def test_under_slurm_each_node_has_its_engine_and_a_longer_window_reaches_them(run, command, slurm):
    keys = [
        "launch.nodes=2",
        f"launch.rendezvous=127.0.0.1:{cluster.free_port()}",
        "deepspeed=zero2",
        "launch.wait=true",
    ]
    run(*command, *slurm, *keys, "rope_scaling={rope_type: yarn, factor: 4}")
    assert_finished()
    assert len(list(Path("run/vllm").iterdir())) == 2
    names = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    assert not [name for name in names if "--served-model-name policy-" in name and "yarn" in name]
