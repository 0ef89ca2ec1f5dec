"""How many devices there are, and which one a thread is using."""

import os

import torch

from . import GPUS_VARIABLE
from .shim import library


def device_count():
    return 0 if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else int(os.environ[GPUS_VARIABLE])


def current_device():
    return library().get_device()


def index_of(device):
    """The index of a device that is named in any of torch's ways. Without one, that of the current device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return current_device() if index is None else index


def set_device(device):
    exchange_device(index_of(device))


def exchange_device(index):
    """Switch to a device unless the index is negative, and return the one that was current."""
    previous = current_device()
    if index >= 0:
        library().set_device(index)
    return previous
