"""Starting a training job's ranks on this machine."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

from ..data import errors
from ..data.config import JobConfig
from ..data.errors import RunError, UserError
from ..data.files import read_json, write_json
from ..data.run_folder import RunFolder
from .jobs import as_recipe, job_of


def needs_processes(config: Any) -> bool:
    trains = hasattr(config, "trainer")
    return trains and (config.launch.processes > 1 or config.deepspeed.settings() is not None)


def run_in_processes(config: JobConfig, run: RunFolder) -> None:
    """Run the job under torchrun. When a rank fails, all stop, and its error is raised here."""
    keys = as_recipe(config)
    processes = keys["launch"]["processes"]
    environment = _environment(processes, keys["trainer"].get("use_cpu", False))
    with tempfile.TemporaryDirectory() as name:
        mailbox = Path(name)
        write_json(mailbox / "job.json", {"keys": keys, "folder": str(run.path), "owner": os.getpid()})
        # -P keeps the working folder, with whatever `data` or `train` it holds, off the import path.
        command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["-m", f"{__package__}.worker", name]
        with subprocess.Popen(command, env=environment, stdout=2) as launcher:
            try:
                while launcher.poll() is None and not any(mailbox.glob("error-*.json")):
                    time.sleep(0.2)
            finally:
                (mailbox / "stop").touch()
        for report in map(read_json, sorted(mailbox.glob("error-*.json"))):
            raise getattr(errors, report["kind"])(report["message"])
    if launcher.returncode:
        raise RunError(f"A process of `{job_of(config).name}` failed. Its error is above.")


def _environment(processes: int, use_cpu: bool) -> dict[str, str]:
    import torch

    gpus = 0 if use_cpu else torch.cuda.device_count()
    if 0 < gpus < processes:
        raise UserError(f"launch.processes: {processes} is more than the {gpus} GPUs that are visible")
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes))}
    # DeepSpeed builds its operators with ninja, which is beside this Python even where that is not on PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    on_cpu = {} if gpus else {"DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    return defaults | dict(os.environ) | on_cpu | {"PATH": path, "PYTHONSAFEPATH": "1"}
