"""Starting a job's ranks on this machine, as one node of the job, through torchrun."""

import logging
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...core.config import JobConfig
from ...core.context import current_context
from ...core.errors import RunError, UserError
from ...core.files import read_json, write_json
from ...core.job import job_of
from ...core.run_folder import RunFolder
from ...core.signals import on_sigterm
from ..jobs import as_recipe, is_training, trainer_options
from .failure import Failure
from .membership import SECONDS_TO_STOP

log = logging.getLogger(__name__)

SECONDS_TO_MEET = 3600
LOOPBACK = ("127.0.0.1", "localhost")


def needs_processes(config: JobConfig) -> bool:
    """Whether the job cannot run in the command's process. DeepSpeed needs a launcher even for one rank."""
    return config.launch.ranks > 1 or (is_training(config) and config.deepspeed.settings() is not None)


def run_in_processes(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> None:
    """Start this node's ranks and wait for them.

    When a rank fails, all stop, and its error is raised here. SIGTERM is passed on, and they may take their time.
    """
    keys = as_recipe(config)
    environment = _environment(config)
    with tempfile.TemporaryDirectory() as name:
        mailbox, job = Path(name), {"keys": keys, "identity": identity, "folder": str(run.path), "owner": os.getpid()}
        write_json(mailbox / "job.json", job | {"held_inputs": current_context().held_inputs})
        command = [*_torchrun(config), "-m", f"{__package__}.worker", name]
        launcher = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
        try:
            with on_sigterm(partial(_pass_on, mailbox)):
                while launcher.poll() is None and not any(mailbox.glob("error-*.json")):
                    time.sleep(0.1)
                with suppress(subprocess.TimeoutExpired):  # The first rank records how the run has ended.
                    launcher.wait(2 * SECONDS_TO_STOP)
        except KeyboardInterrupt:
            (mailbox / "interrupt").touch()
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(2 * SECONDS_TO_STOP * (mailbox / "started").exists())
            raise
        finally:
            (mailbox / "stop").touch()
            launcher.kill()
            launcher.wait()
        if reports := sorted(mailbox.glob("error-*.json")):
            raise Failure(**read_json(reports[0])).as_error()
    if launcher.returncode:
        raise RunError(f"A process of `{job_of(config).name}` failed. Its error is above.")


def _pass_on(mailbox: Path) -> None:
    """Hand SIGTERM to the ranks."""
    if not (mailbox / "started").exists():  # The node is still starting, or waits for the others.
        raise KeyboardInterrupt
    (mailbox / "terminate").touch()


def _torchrun(config: JobConfig) -> list[str]:
    launch = config.launch
    if launch.nodes > 1 and not launch.rendezvous:
        raise UserError("is required for several nodes, as the first one's HOST:PORT", key="launch.rendezvous")
    endpoint = launch.rendezvous if launch.nodes > 1 else "127.0.0.1:0"
    # -P keeps the working folder, with whatever `data` or `train` it holds, off the import path.
    command = [sys.executable, "-P", "-m", f"{__package__}.agent"]
    command += [f"--nnodes={launch.nodes}", f"--nproc-per-node={launch.processes}"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}"]
    if launch.nodes > 1:  # By default a node waits 60 seconds for the first one, and all wait 10 minutes for the last.
        command.append(f"--rdzv-conf=read_timeout={SECONDS_TO_MEET},join_timeout={SECONDS_TO_MEET}")
        log.info("Waiting for all %d nodes at %s, for up to an hour.", launch.nodes, endpoint)
    return command + (["--local-addr=127.0.0.1"] if str(endpoint).partition(":")[0] in LOOPBACK else [])


def _environment(config: JobConfig) -> dict[str, str]:
    import torch

    launch = config.launch
    gpus = 0 if trainer_options(config).get("use_cpu") else torch.cuda.device_count()
    if 0 < gpus < (needed := launch.processes * launch.devices):
        raise UserError(f"needs {needed} GPUs, and {gpus} are visible", key="launch.processes")
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // launch.processes))}
    # DeepSpeed builds its operators with ninja, which is beside this Python even where that is not on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    on_cpu = {} if gpus else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return defaults | dict(os.environ) | on_cpu | {"PATH": path, "PYTHONSAFEPATH": "1"}
