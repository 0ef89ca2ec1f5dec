"""Which devices a frozen model is put on."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from ...core.context import changed_context, current_context
from ...core.errors import UserError

WEIGHTS_SHARE = 0.8  # Of a device's free memory. The rest is for activations, and for keys and values.


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def free_bytes(gpu: torch.device) -> int:
    """The memory that this process can still take on a GPU, including what torch's allocator holds in reserve."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def spread_over(devices: int) -> AbstractContextManager[None]:
    """Spread the layers of frozen models that load in the block over this many GPUs, from the current one on."""
    if devices > 1 and (default_device().index or 0) + devices > (visible := torch.cuda.device_count()):
        raise UserError(
            f"{devices} for each process is more than the {visible} GPUs that are visible", key="launch.devices"
        )
    return changed_context(devices=devices)


def spreading() -> dict[str, Any]:
    """The arguments with which `from_pretrained` spreads a model over the job's GPUs. One device needs none."""
    devices = current_context().devices
    if devices == 1:
        return {}
    first = torch.cuda.current_device()
    room = {gpu: int(WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0]) for gpu in range(first, first + devices)}
    return {"device_map": "balanced", "max_memory": room}
