"""Running jobs on the pretend GPU, and what they logged and asked of it."""

import logging
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job


@dataclass(frozen=True)
class GpuResult:
    folder: Path
    summary: dict
    log: str
    launches: dict


@contextmanager
def logged():
    """Yields a function that gives prefloop's log so far."""
    logger, handler = logging.getLogger("prefloop"), BufferingHandler(10**6)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield lambda: "\n".join(record.getMessage() for record in handler.buffer)
    finally:
        logger.removeHandler(handler)


def run_there(*arguments, fault=None):
    """Run a recipe with its keys, inside `gpu.call`. `fault` is a kernel's name and how it is broken."""
    from pretend_gpu import activity, faults

    with logged() as log, activity.watched() as seen, faults.broken(*fault) if fault else nullcontext():
        result = run_job(load_recipe(*arguments))
    return GpuResult(result.folder, result.summary, log(), seen.launches)
