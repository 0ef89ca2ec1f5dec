"""The few calls of NCCL that make a group with processes outside torch.distributed.

`torch.cuda.nccl` has the same, but its `init_rank` cannot read its arguments before Python 3.13.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import psutil
import torch
from torch import Tensor

TYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


def loaded_library() -> str | None:
    """The file of the NCCL that torch has loaded. Both sides of a group must have the same version."""
    return next((region.path for region in psutil.Process().memory_maps() if "libnccl.so" in region.path), None)


class Nccl:
    """This process as rank 0 of one group. The calls use the thread's current device and stream."""

    def __init__(self, library: str | None) -> None:
        if not library:
            raise RuntimeError("torch has not loaded libnccl")
        self._library, self._group = ctypes.CDLL(library), c_void_p()
        self._library.ncclGetErrorString.restype = c_char_p

    def unique_id(self) -> bytes:
        self._call("ncclGetUniqueId", ctypes.byref(made := _UniqueId()))
        return bytes(made)

    def join(self, size: int, unique_id: bytes) -> None:
        """Returns when all ranks have joined."""
        identity = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", ctypes.byref(self._group), c_int(size), identity, c_int(0))

    def sum(self, tensor: Tensor) -> None:
        self._in_place("ncclAllReduce", tensor, SUM)

    def broadcast(self, tensor: Tensor) -> None:
        self._in_place("ncclBroadcast", tensor, 0)

    def leave(self) -> None:
        """Free the group's buffers, without waiting for the others."""
        group, self._group = self._group, c_void_p()
        if group:
            self._call("ncclCommAbort", group)

    def _in_place(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        data, stream = c_void_p(tensor.data_ptr()), c_void_p(torch.cuda.current_stream().cuda_stream)
        described = c_size_t(tensor.numel()), c_int(TYPES[tensor.dtype])
        self._call(name, data, data, *described, c_int(operation_or_root), self._group, stream)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")
