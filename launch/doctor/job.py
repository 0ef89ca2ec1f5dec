"""The `doctor` job. It writes no run folder, and downloads nothing but a `model` that is not here yet."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from ...core.config import JobConfig
from ...core.errors import RunError, UserError
from ...core.job import Job
from ...models.kernels.chosen import failure
from ..cli.terminal import print_checks
from . import machine
from .check import Check
from .kernel_speed import check_kernels
from .model import check_model
from .ranks import RankCheck

log = logging.getLogger(__name__)


class DoctorConfig(JobConfig):
    model: str | None = None
    """A policy or reward model to check; by default two random layers of Llama's shape."""


def doctor(config: DoctorConfig) -> dict[str, Any]:
    checks = _guarded("versions", machine.check_versions)
    checks += _guarded("devices", machine.check_devices)
    checks += _guarded("cache", machine.check_cache)
    log.info("Starting a process for each device.")
    checks += _guarded("ranks", RankCheck().run)
    log.info("Checking and timing the fast paths.")
    checks += _guarded("kernels", lambda: check_kernels(config.model))
    checks += _guarded("model", lambda: check_model(config.model))
    return {"checks": list(map(asdict, checks)), "failed": sum(check.status == "failed" for check in checks)}


def _guarded(name: str, run: Callable[[], Iterable[Check]]) -> list[Check]:
    """Run checks, and count an exception as a failed one. On a broken machine the later ones still have a use."""
    checks: list[Check] = []
    try:
        checks.extend(run())
    except UserError:
        raise
    except Exception as error:
        advice = "Mend any failure above first, since this may follow from it."
        if "out of memory" in str(error):
            advice = "Free the GPU, or spread the model over several with launch.devices."
        checks.append(Check(name, "failed", failure(error), advice))
    return checks


def show(summary: dict[str, Any]) -> None:
    """Print the checks, and fail the command if any of them has failed."""
    print_checks(summary["checks"])
    if summary["failed"]:
        raise RunError(f"{summary['failed']} of the checks failed.")


JOB = Job("doctor", DoctorConfig, doctor, has_folder=False, show=show)
