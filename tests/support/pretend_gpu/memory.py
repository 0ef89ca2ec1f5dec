"""The devices' memory: how much is in use, the statistics of `torch.cuda`, and the error when it runs out.

Like CUDA's allocator, a device keeps what was freed reserved until `empty_cache`. It does not fragment.
"""

import os
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import torch

from . import MEMORY_VARIABLE
from .devices import index_of

GIB = 2**30


@dataclass
class Ledger:
    """One device's bytes."""

    size: int = field(default_factory=lambda: int(float(os.environ[MEMORY_VARIABLE]) * GIB))
    allocated: int = 0
    reserved: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    storages: dict = field(default_factory=dict)

    def hold(self, storage):
        """Count a storage, which may be new or have grown, until it is freed."""
        address, size = storage._cdata, storage.nbytes()
        more = size - self.storages.get(address, 0)
        if not more:
            return
        if self.allocated + more > self.size:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {more / 2**20:.2f} MiB. The GPU has a total capacity of "
                f"{self.size / GIB:.2f} GiB of which {(self.size - self.allocated) / 2**20:.2f} MiB is free."
            )
        if address not in self.storages:
            weakref.finalize(storage, self._release, address).atexit = False
        self.storages[address] = size
        self.allocated += more
        self.reserved = max(self.reserved, self.allocated)
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _release(self, address):
        self.allocated -= self.storages.pop(address)


ledgers = defaultdict(Ledger)


def ledger(device=None):
    return ledgers[index_of(device)]


def set_size(size, device=None):
    """Give a device this many bytes."""
    ledger(device).size = size


def empty_cache():
    for account in ledgers.values():
        account.reserved = account.allocated


def reset_peak_memory_stats(device=None):
    held = ledger(device)
    held.peak_allocated, held.peak_reserved = held.allocated, held.reserved


def mem_get_info(device=None):
    return max(0, ledger(device).size - ledger(device).reserved), ledger(device).size


def memory_stats(device=None):
    """`memory_allocated`, `max_memory_reserved` and their like read these."""
    held = ledger(device)
    return {
        "allocated_bytes.all.current": held.allocated,
        "allocated_bytes.all.peak": held.peak_allocated,
        "reserved_bytes.all.current": held.reserved,
        "reserved_bytes.all.peak": held.peak_reserved,
    }
