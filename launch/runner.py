"""Running one job in its folder: identity, resuming, processes, the summary and the report."""

import gc
import logging
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..data.benchmarks import BenchmarkConfig
from ..data.config import JobConfig
from ..data.errors import BudgetError, UserError
from ..data.files import write_json, write_text
from ..data.records import digest
from ..data.run_folder import RunFolder
from ..eval.benchmarks.items import Benchmark
from ..eval.page import page
from .jobs import as_recipe, job_of
from .processes import needs_processes, run_in_processes
from .recipes import to_yaml
from .tracking import tracked

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    job: str
    folder: Path
    summary: dict[str, Any]


def run_job(config: JobConfig, name: str | None = None) -> Result:
    """Run a job, resume it if it was interrupted, or return its result if it has finished.

    Without `config.out`, the folder is runs/NAME-HASH, and `name` is by default the job's. A dry run writes
    nothing, and its summary is a `forecast`.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise UserError("launch.processes: prefloop starts its own processes. Run it once, without torchrun")
    if (job := job_of(config).name) == "serve":
        return Result(job, Path(), job_of(config).function()(config))
    identity = config.identity()
    run = RunFolder(Path(config.out or f"runs/{name or job}-{digest([job, identity])[:10]}"))
    if getattr(config, "dry_run", False):
        return Result(job, run.path, {"forecast": job_of(config).forecast(config)})
    return run_in(config, identity, run)


def run_in(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> Result:
    job = job_of(config).name
    with run.locked():
        if run.is_finished(job, identity):
            log.info("%s has already finished in %s.", job, run.path)
            return Result(job, run.path, run.summary())
        log.info("Running %s in %s", job, run.path)
        run.start(job, identity)
        started, status = time.monotonic(), "failed"
        try:
            write_text(run.path / "config.yaml", to_yaml(as_recipe(config)))
            for earlier in job_of(config).earlier_jobs(config, run):
                run_job(earlier)
                gc.collect()  # A trainer and its model refer to each other.
            if needs_processes(config):
                run_in_processes(config, run)
            else:
                execute(config, run)
            write_text(run.path / "report.html", page(run, job))
            status = "finished"
        except (KeyboardInterrupt, BudgetError):
            status = "interrupted"
            raise
        finally:
            run.end(status, time.monotonic() - started)
    return Result(job, run.path, run.summary())


def execute(config: JobConfig, run: RunFolder, first_rank: bool = True) -> None:
    """The job itself, in this process."""
    function = job_of(config).function()
    if (benchmarks := getattr(config, "benchmarks", None)) is not None:
        function = partial(function, evaluations={name: _benchmark(name, own) for name, own in benchmarks.items()})
    if not first_rank:
        function(config, run)
        return
    with tracked(config, run):
        write_json(run.path / "summary.json", function(config, run))


def _benchmark(name: str, config: BenchmarkConfig) -> Benchmark:
    try:
        return Benchmark(config)
    except UserError as error:
        raise UserError(f"benchmarks.{name}: {error}") from error
