"""Which devices a frozen model is put on."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

import torch

from ...core.errors import UserError

WEIGHTS_SHARE = 0.8  # Of a device's free memory. The rest is for activations, and for keys and values.

_devices = 1


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def free_bytes(gpu: torch.device) -> int:
    """What this process can still take there, with what torch's allocator holds in reserve."""
    return torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


@contextmanager
def spread_over(devices: int) -> Generator[None]:
    """Frozen models that load in this block have their layers dealt to this many GPUs, from the process's own on."""
    global _devices
    if devices > 1 and (default_device().index or 0) + devices > (visible := torch.cuda.device_count()):
        raise UserError(
            f"{devices} for each process is more than the {visible} GPUs that are visible", key="launch.devices"
        )
    previous, _devices = _devices, devices
    try:
        yield
    finally:
        _devices = previous


def spreading() -> dict[str, Any]:
    """What `from_pretrained` needs for that, or nothing for one device."""
    if _devices == 1:
        return {}
    own = range(first := torch.cuda.current_device(), first + _devices)
    room = {device: int(WEIGHTS_SHARE * torch.cuda.mem_get_info(device)[0]) for device in own}
    return {"device_map": "balanced", "max_memory": room}
