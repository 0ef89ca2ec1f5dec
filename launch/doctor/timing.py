"""Timing a fast path beside the plain computation."""

import time
from collections.abc import Callable

import torch

ROUNDS = 3


def times_as_fast(fast: Callable[[], object], plain: Callable[[], object], rounds: int = ROUNDS) -> float:
    """The ratio of the best times. The two take turns, and their first runs, which load kernels, do not count."""
    times = [(_seconds(fast), _seconds(plain)) for _ in range(1 + rounds)][1:]
    return min(of_plain for _, of_plain in times) / min(of_fast for of_fast, _ in times)


def _seconds(work: Callable[[], object]) -> float:
    _wait_for_gpu()
    started = time.perf_counter()
    work()
    _wait_for_gpu()
    return time.perf_counter() - started


def _wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
