"""Other launchers, several nodes, and ranks that fail."""

import subprocess
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

import killing
import pytest
import weights
from cluster import free_port

from prefloop.core.errors import RunError, UserError
from prefloop.core.run_folder import RunFolder
from prefloop.launch.recipes import load_recipe

BIN = killing.COMMAND.parent


@pytest.fixture
def keys(policy, preferences):
    return [*weights.sgd(learning_rate=0.1, max_steps=3), f"model={policy}", f"data={preferences}", "batch_size=7"]


def launcher_named(name):
    port = free_port()
    return {
        "torchrun": killing.torchrun(2),
        "deepspeed": [BIN / "deepspeed", "--num_accelerators=2", "--master_addr=127.0.0.1", f"--master_port={port}"],
        "accelerate": [BIN / "accelerate", "launch", "--multi_gpu", "--num_processes=2", f"--main_process_port={port}"],
    }[name]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepspeed", "torchrun", "accelerate"])
def test_a_launchers_ranks_share_one_folder(run, keys, name):
    launcher = launcher_named(name)
    with killing.started("dpo", *keys, "deepspeed=zero2", launcher=launcher, stdout=subprocess.PIPE) as command:
        printed = command.communicate()[0]
    assert (command.returncode, printed.count(b"Report: ")) == (0, 1)
    (folder,) = Path("runs").iterdir()
    assert len(list(folder.glob("checkpoints/checkpoint-3/global_step3/*_optim_states.pt"))) == 2
    weights.assert_same(folder, run("dpo", *keys, out="one").folder)


@pytest.mark.slow
@pytest.mark.parametrize("by", ["torchrun", "launch.nodes"])
def test_two_torchrun_agents_train_as_two_nodes(run, keys, by):
    meeting, more = f"127.0.0.1:{free_port()}", ["deepspeed=zero3", "out=two"]
    agent = [
        BIN / "torchrun",
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={meeting}",
        "--local-addr=127.0.0.1",
    ]
    more += [] if by == "torchrun" else ["launch.nodes=2", f"launch.rendezvous={meeting}"]
    with ExitStack() as stack:
        nodes = [killing.started("dpo", *keys, *more, launcher=agent if by == "torchrun" else ()) for _ in range(2)]
        assert [node.wait() for node in list(map(stack.enter_context, nodes))] == [0, 0]
    assert len(list(Path("two").glob("checkpoints/checkpoint-3/global_step3/*_optim_states.pt"))) == 2
    weights.assert_same("two", run("dpo", *keys, out="one").folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "message"), [("beta=0.5", b"different settings"), ("out=elsewhere", b"same folder on every node")]
)
def test_nodes_that_disagree_both_say_so(keys, other, message):
    keys += ["launch.nodes=2", f"launch.rendezvous=127.0.0.1:{free_port()}", "out=run"]
    with (
        killing.started("dpo", *keys, stderr=subprocess.PIPE) as first,
        killing.started("dpo", *keys, other, stderr=subprocess.PIPE) as second,
    ):
        for node in (first, second):
            assert message in node.communicate()[1] and node.returncode == 2


@pytest.mark.slow
def test_a_node_waits_more_than_a_minute_for_the_first(keys):
    """torchrun's `is_host` keeps the early node from opening the meeting itself, as it could on one machine."""
    keys += ["launch.nodes=2", f"launch.rendezvous=127.0.0.1:{free_port()}", "out=run"]
    guest = (
        "import sys; from prefloop.launch.cluster import processes; from prefloop.launch.command import main\n"
        "torchrun = processes._torchrun\n"
        "processes._torchrun = lambda c: [a + ',is_host=0' * a.startswith('--rdzv-conf') for a in torchrun(c)]\n"
        "sys.exit(main(sys.argv[2:]))"
    )
    with killing.started("dpo", *keys, launcher=[BIN / "python", "-c", guest]) as early:
        killing.wait_until(lambda: len(killing.family(early)) > 1, early, pause=0.5)
        time.sleep(140)  # By default it tries twice, for 60 seconds each.
        with killing.started("dpo", *keys) as first:
            assert (first.wait(), early.wait()) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [("terminate", 130), ("kill", -9)])
def test_a_node_that_waits_for_the_others_can_be_stopped(keys, how, status):
    with killing.started("dpo", *keys, "launch.nodes=2", f"launch.rendezvous=127.0.0.1:{free_port()}") as node:
        killing.wait_until(lambda: any(child.net_connections() for child in killing.family(node)[1:]), node, pause=0.5)
        everyone = killing.family(node)
        getattr(node, how)()
        killing.assert_gone(everyone, seconds=30)
    assert node.returncode == status


def failing(second_rank):
    """A reward with which the first rank is busy for good, while the second does this."""
    body = f"    time.sleep(1e4 * (os.environ['RANK'] == '0'))\n    {second_rank}\n"
    Path("failing.py").write_text(f"import os, time\ndef reward(prompt, responses):\n{body}")
    return ["reward=function", "reward.target=failing.py:reward", "launch.processes=2", "out=run"]


@pytest.mark.parametrize(
    ("second_rank", "kind", "message"),
    [
        ("1 / 0", UserError, r"ZeroDivisionError.*\(on rank 1\)"),
        ("raise SystemExit('no way')", RunError, r"(?s)Rank 1 failed.*no way"),
        ("os.kill(os.getpid(), 9)", RunError, "was killed|error is above"),
    ],
)
@pytest.mark.slow
def test_one_ranks_error_stops_all_and_is_shown(run, preferences, second_rank, kind, message):
    started = time.monotonic()
    with pytest.raises(kind, match=message) as caught:
        run("score", *failing(second_rank), data=preferences)
    if kind is UserError:
        assert caught.value.key == "reward.target"
        assert 'failing.py", line 4, in reward' in "".join(traceback.format_exception(caught.value))
    assert time.monotonic() - started < 200
    with (folder := RunFolder(Path("run"))).locked():
        assert folder.record()["status"] in ("failed", "interrupted")


@pytest.mark.slow
def test_under_torchrun_too(preferences):
    keys = ["score", *failing("1 / 0"), f"data={preferences}"]
    with killing.started(*keys, launcher=killing.torchrun(2), stderr=subprocess.PIPE, text=True) as launcher:
        (line,) = [line for line in launcher.communicate()[1].splitlines() if line.startswith("prefloop: ")]
    assert "ZeroDivisionError" in line and launcher.returncode


def test_what_a_launcher_cannot_run_is_refused(run, keys, monkeypatch):
    with pytest.raises(UserError, match=r"launch\.rendezvous: is required"):
        run("dpo", *keys, "launch.nodes=2")
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2", "ACCELERATE_USE_FSDP": "true"}.items():
        monkeypatch.setenv(name, value)
    for arguments, message in {
        ("dpo", *keys, "launch.processes=8"): "asks for 8 processes, and the launcher has started 2",
        ("demo",): "a loop starts each stage's processes itself",
        ("dpo", *keys): "not in accelerate's config",
    }.items():
        with pytest.raises(UserError, match=message):
            run(*arguments)


def test_each_stage_has_its_own_resources():
    keys = ["launch=slurm", "launch.processes=8", "launch.devices=2", "launch.sbatch.account=lab", "deepspeed=zero3"]
    keys += ["stages.dpo.launch.nodes=4", "stages.dpo.launch.sbatch.time=4:00:00", "stages.bench.launch=local"]
    stages = load_recipe("demo", *keys, "deepspeed.sequence_parallel=2").stage_configs()
    resources = {name: (stage.launch.kind, stage.launch.ranks, stage.launch.devices) for name, stage in stages.items()}
    assert [resources[name] for name in ("dpo", "pairs", "bench", "style")] == [
        ("slurm", 32, 1), ("slurm", 8, 2), ("local", 8, 2), ("slurm", 1, 2)
    ]  # fmt: skip
    assert stages["dpo"].launch.sbatch == {"account": "lab", "time": "4:00:00"}
    assert [stages[name].deepspeed.sequence_parallel for name in ("dpo", "ppo")] == [2, 1]
