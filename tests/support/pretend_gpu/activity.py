"""Counts what a process asks of the device, and refuses a sync where CUDA would.

with activity.watched() as seen:
    ...
seen.launches["_flash_attention_forward"], seen.syncs.total()
"""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

from . import capture

SYNC_MODES = ("default", "warn", "error")


@dataclass(eq=False)
class Activity:
    launches: Counter = field(default_factory=Counter)
    """The launches of each operator, by its name. A replayed graph is one launch, named `graph`."""
    syncs: Counter = field(default_factory=Counter)
    """Waits for the device, blocking uploads included, by the line of prefloop that caused them."""


_watchers = []
_sync_mode = "default"


@contextmanager
def watched():
    _watchers.append(seen := Activity())
    try:
        yield seen
    finally:
        _watchers.remove(seen)


def launch(name):
    for seen in _watchers:
        seen.launches[name] += 1


def sync(seen_by_debug_mode=True):
    """Note a wait for the device. torch's debug mode overlooks a wait for an event."""
    if capture.active:
        capture.active.refuse("CUDA error: operation not permitted when stream is capturing")
    if seen_by_debug_mode and _sync_mode == "error":
        raise RuntimeError("called a synchronizing CUDA operation")
    if seen_by_debug_mode and _sync_mode == "warn":
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    for seen in _watchers:
        seen.syncs[_calling_line()] += 1


def set_sync_debug_mode(debug_mode):
    global _sync_mode
    _sync_mode = SYNC_MODES[debug_mode if isinstance(debug_mode, int) else SYNC_MODES.index(debug_mode)]


def get_sync_debug_mode():
    return SYNC_MODES.index(_sync_mode)


def _calling_line():
    frame = sys._getframe()
    while frame := frame.f_back:
        if (module := frame.f_globals.get("__name__", "")).startswith("prefloop."):
            return f"{module}:{frame.f_lineno}"
    return "elsewhere"
