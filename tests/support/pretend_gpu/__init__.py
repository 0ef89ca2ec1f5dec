"""A pretend CUDA device for a torch that was built for the CPU alone.

Its tensors really have the device `cuda:N`, so CUDA's autocast and every `is_cuda` branch of every library run, and
mixing devices raises. The arithmetic is the CPU's. It shows no real kernel's rounding, no race between streams, no
hang of NCCL and no time.

    python tests/support/pretend_gpu [--gpus 2] [--memory GIB] COMMAND ...

| File | Job |
| --- | --- |
| `shim.cpp`, `shim.py`, `host.py` | make torch accept the device, and move a tensor to it without a copy |
| `startup/`, `install.py` | switch the device on in each process that imports torch |
| `dispatch.py` | run a kernel: check its devices, count it, and compute it on the CPU |
| `attention.py`, `flash.py`, `sdpa.py`, `operators.py` | the kernels that only CUDA has |
| `devices.py`, `memory.py`, `streams.py`, `graphs.py`, `capture.py` | what `torch.cuda` offers |
| `nccl.py` | collectives between ranks |
| `activity.py`, `faults.py` | for tests: what was asked of the device, and kernels that fail on purpose |
| `server.py` | for tests: processes on the device that start at once |

This module does not import torch.
"""

import importlib.util
import os
import shutil
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
GPUS_VARIABLE, MEMORY_VARIABLE = "PRETEND_GPUS", "PRETEND_GPU_GIB"


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def why_unavailable():
    """The reason why this machine cannot have the device, or None."""
    if not shutil.which("g++"):
        return "The pretend GPU needs g++."
    if any((torch_folder() / "lib").glob("libtorch_cuda.*")):
        return "The pretend GPU needs a torch that was built without CUDA."
    return None


def environment(gpus=1, memory=80):
    """The variables under which a process and its children have `gpus` devices of `memory` GiB, and no network."""
    path = [str(FOLDER / "startup"), str(FOLDER.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return dict(os.environ) | {
        "PYTHONPATH": os.pathsep.join(path),
        GPUS_VARIABLE: str(gpus),
        MEMORY_VARIABLE: str(memory),
        "HF_HUB_OFFLINE": "1",
    }
