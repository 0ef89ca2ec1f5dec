import subprocess
from pathlib import Path

import cluster
import pytest
import tiny
import weights
import yaml
from cluster import ask, wait_until

from prefloop.core.errors import RunError, UserError
from prefloop.core.run_folder import RunFolder
from prefloop.launch.command import main

AWKWARD = """it's "50%" $(touch hacked) `touch hacked` 运行"""


@pytest.fixture
def keys(policy, preferences):
    return [f"model={policy}", f"data={preferences}", "batch_size=3", "trainer.adam_epsilon=1e-5"]


def test_the_printed_script_has_the_options_and_keeps_text_as_text(keys, capsys, monkeypatch):
    options = ["launch.sbatch.time=4:00:00", "launch.sbatch.exclusive=true", "launch.sbatch.cpus_per_task=null"]
    options += ["launch=slurm", "launch.submit=false", "launch.nodes=2", "launch.processes=8"]
    options += ['launch.setup=srun() { printf %s "$6" > recipe; }', "chat_template_kwargs.note='\\${HOME}'"]
    monkeypatch.setenv("PREFLOOP_API_KEY", "a-secret")
    assert main(["dpo", *keys, *options, f"out={AWKWARD}"]) == 0
    script = capsys.readouterr().out
    for line in ("nodes=2", "gpus-per-node=8", "time=4:00:00", "exclusive", "requeue", "signal=TERM@600"):
        assert f"\n#SBATCH --{line}\n" in script
    assert "cpus-per-task" not in script and "a-secret" not in script
    subprocess.run(["bash", "-c", script], check=True)
    recipe = yaml.safe_load(Path("recipe").read_text())
    assert (recipe["out"], recipe["chat_template_kwargs"]) == (str(Path(AWKWARD).resolve()), {"note": "${HOME}"})
    assert not Path("hacked").exists() and RunFolder(Path(AWKWARD)).record() is None


@pytest.mark.parametrize("option", ["gres=gpu:8", "gpus=8"])
def test_gpus_asked_for_in_another_way_still_get_their_cpus(keys, capsys, option):
    options = ["launch=slurm", "launch.submit=false", "launch.processes=8", f"launch.sbatch.{option}"]
    assert main(["dpo", *keys, *options]) == 0
    script = capsys.readouterr().out
    assert "#SBATCH --cpus-per-task=64\n" in script and "gpus-per-node" not in script


@pytest.mark.parametrize(
    ("task", "restarts", "state", "requeued"),
    [
        ("return 130", 2, "RUNNING", True),
        ("return 130", 3, "RUNNING", False),
        ("touch -d tomorrow run/complete; return 130", 3, "RUNNING", True),
        ("touch -d tomorrow run/complete; return 130", 100, "RUNNING", False),
        ("return 130", 0, "COMPLETING", False),
        ("return 1", 0, "RUNNING", False),
    ],
)
def test_the_script_requeues_only_a_running_job_that_gets_somewhere(run, keys, task, restarts, state, requeued):
    script = run("dpo", *keys, "launch=slurm", "launch.submit=false", out="run").summary["slurm"]["script"]
    stand_ins = f"srun() {{ {task}; }}; squeue() {{ echo {state}; }}; scontrol() {{ touch $1; }}"
    ended = subprocess.run(["bash", "-c", f"{stand_ins}; SLURM_RESTART_COUNT={restarts}\n{script}"], check=False)
    assert (ended.returncode, Path("requeue").exists()) == (int(task.split()[-1]), requeued)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("launch.sbatch.time=86400", "hours, minutes and seconds"),
        ("launch.sbatch.time=00:10:00", "as it starts"),
        ("launch.sbatch.time=0-0:9", "as it starts"),
        ("launch.sbatch.ntasks=8", "one task on each"),
        ("launch.sbatch.p=gpu", "not the long name"),
        ("launch.sbatch.comment='a\nb'", "one line"),
        ("launch.submit=true", "sbatch was not found"),
    ],
)
def test_mistakes_are_named(run, keys, key, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UserError, match=message):
        run("dpo", *keys, "launch=slurm", "launch.submit=false", key)


def test_a_queued_run_is_not_submitted_again_nor_changed_in_silence(run, keys, monkeypatch):
    for name, line in {"sbatch": "echo >> submissions; echo 42", "squeue": "echo 42"}.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    keys += ["launch=slurm", "launch.sbatch.time=0-1"]
    assert run("dpo", *keys).summary == run("dpo", *keys).summary == {"slurm": {"job": "42"}}
    with pytest.raises(UserError, match=r"other settings.*scancel 42"):
        run("dpo", *keys, "launch.nodes=2")
    assert Path("submissions").read_text() == "\n"


def state(job):
    return ask("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")


def saved_steps(folder):
    return sorted(int(file.parent.name.partition("-")[2]) for file in folder.glob("checkpoints/*/complete"))


def lines(file):
    return file.read_text().count("\n") if file.exists() else 0


@pytest.mark.slow
def test_a_job_is_requeued_and_resumed_after_pre_emption_and_near_its_time_limit(run, slurm, keys):
    keys += ["trainer.max_steps=120", "trainer.save_strategy=no", "trainer.learning_rate=1e-4"]
    there = [*keys, *slurm, "launch.nodes=2", f"launch.rendezvous=127.0.0.1:{cluster.free_port()}", "deepspeed=zero3"]
    there += ["launch.setup=echo started >> starts"]
    job = run("dpo", *there, out=AWKWARD).summary["slurm"]["job"]
    assert run("dpo", *there, out=AWKWARD).summary["slurm"]["job"] == job
    folder, saved = Path(AWKWARD), [0]
    for stop in (
        ("sbatch", "--partition=high", "--nodes=2", "--exclusive", "--wrap=true"),  # A job that matters more.
        ("scancel", "--signal=TERM", job),  # What Slurm does before the time limit.
    ):
        wait_until(lambda: lines(folder / "metrics.jsonl") > saved[-1] + 2)
        ask(*stop)
        wait_until(lambda: state(job) == "PENDING")
        saved.append(saved_steps(folder)[-1])
        assert saved[-1] == lines(folder / "metrics.jsonl") and RunFolder(folder).record()["status"] == "interrupted"
    result = run("dpo", *there, "launch.wait=true", out=AWKWARD)
    print(f"Job {job} saved steps {saved[1:]}.", (folder / f"slurm/{job}.log").read_text())
    assert (result.summary["steps"], state(job), lines(Path("starts"))) == (120, "COMPLETED", 3)
    assert [row["step"] for row in tiny.read_rows(folder / "metrics.jsonl")] == list(range(1, 121))
    weights.assert_same(folder, run("dpo", *keys, out="whole").folder)


@pytest.mark.slow
def test_a_cancelled_job_saves_and_stays_cancelled(run, slurm, keys):
    job = run("dpo", *keys, *slurm, "trainer.max_steps=9999", "trainer.save_strategy=no", out="run").summary["slurm"][
        "job"
    ]
    wait_until(Path("run/metrics.jsonl").exists)
    ask("scancel", job)
    wait_until(lambda: state(job) not in ("RUNNING", "COMPLETING"))
    assert (state(job), saved_steps(Path("run"))) == ("CANCELLED", [lines(Path("run/metrics.jsonl"))])


@pytest.mark.slow
def test_a_loops_stages_are_jobs_of_their_own_and_a_failed_one_is_named(run, slurm, policy, preferences):
    stages = {"dpo": {"job": "dpo", "data": preferences, "launch": {"processes": 2}}}
    stages["score"] = {"job": "score", "data": preferences, "reward": {"kind": "model", "path": "stage:dpo"}}
    Path("own.yaml").write_text(yaml.safe_dump({"job": "loop", "model": policy, "stages": stages}))
    with pytest.raises(RunError, match=r"its run is failed\. See (.*)") as error:
        run("own.yaml", *slurm, out="loop")
    assert "is not a trained reward model" in Path(str(error.value).rpartition("See ")[2]).read_text()
    assert RunFolder(Path("loop/dpo")).record()["status"] == "finished"
    assert [yaml.safe_load(Path(f"loop/{name}/config.yaml").read_text())["launch"]["processes"] for name in stages] == [
        2,
        1,
    ]
