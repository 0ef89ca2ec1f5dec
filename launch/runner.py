"""Running one job in its folder: identity, resuming, processes, the summary and the report."""

import errno
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..core import bad_rows, ranks
from ..core.best_checkpoint import without_candidate_keys
from ..core.caching import disk_cache
from ..core.caching.held_inputs import recording_inputs
from ..core.config import JobConfig, PaidJobConfig, QuantizationConfig
from ..core.context import Activity, Engines, changed_context
from ..core.errors import BudgetError, RunError, UserError, first_line, under_key
from ..core.files import digest, write_json, write_text
from ..core.job import Job, Summary, job_of
from ..core.run_folder import BAD_ROWS_FILE, REPORT_FILE, VLLM_FOLDER, RunFolder
from ..eval.benchmarks.items import Benchmark
from ..eval.pages.page import write_page
from ..models.kernels.checks import sdpa_without_cudnn
from ..models.loading.hub import remote_code
from ..models.loading.placement import spread_over
from ..stats.wording import counted
from . import gpu_memory, live_report
from .cluster import membership, slurm
from .cluster.processes import needs_processes, run_in_processes
from .jobs import as_recipe, is_training, validate
from .recipes import to_yaml
from .tracking import tracked

log = logging.getLogger(__name__)

LESS_MEMORY = (
    "Memory has run out. The same run goes on with a lower micro_batch_tokens or sampling.cache_tokens, with more "
    "launch.devices, or in training with mlp_tile_tokens=4096 or deepspeed=zero3. A lower max_length or lora=default "
    "makes a new run. For training, dry_run=true shows what takes the room."
)


@dataclass(frozen=True)
class Result:
    job: str
    folder: Path
    summary: dict[str, Any]


def run_job(config: JobConfig, name: str | None = None) -> Result:
    """Run a job, resume it if it was interrupted, or return its result if it has finished.

    Without `config.out`, the folder is runs/NAME-HASH, and `name` is by default the job's. A dry run writes
    nothing, and its summary is a `forecast`, or for training a `plan`. That of a job handed to Slurm is `slurm`.
    Under torchrun or another launcher, every rank calls this.
    """
    job = job_of(config)
    gpu_memory.use_expandable_segments()
    if ranks.is_launched():
        config = _as_launched(config)
        membership.join(config)
    if not job.has_folder:
        with _applying(config):
            return Result(job.name, Path(), dict(job.function(config)))
    dry_run = (is_training(config) or isinstance(config, PaidJobConfig)) and config.dry_run
    with membership.together(), disk_cache.read_only(dry_run), recording_inputs() as held:
        identity = config.identity()
    run = RunFolder(Path(config.out)) if config.out else _default_folder(name or job.name, job, identity)
    if dry_run:
        with bad_rows.handled(config.on_bad_row), remote_code(config.trust_remote_code), disk_cache.read_only():
            return Result(job.name, run.path, _dry_run(job, config))
    if ranks.is_first():  # Not for a loop's stage, whose new results would set aside all that was trained on them.
        run.reopen_for_retries(job.name, identity)
        if config.trains and run.holds(job.name, identity, finished=True) and _can_write_model_again(run):
            log.info("%s has lost files, and is written again from the last checkpoint.", run.path / "model")
            run.reopen()
    with changed_context(held_inputs=held):
        return run_in(config, identity, run)


def _can_write_model_again(run: RunFolder) -> bool:
    """Whether the model is lost and the last step's checkpoint is whole. With less, resuming would train again."""
    from ..train.checkpointing.integrity import damaged_files  # Other jobs should not wait for torch.

    if not any(file.is_relative_to(run.path / "model") for file in run.lost_results(expected=["model"])):
        return False
    return not damaged_files(run.path / "checkpoints" / f"checkpoint-{run.summary().get('steps')}")


def _default_folder(name: str, job: Job, identity: dict[str, Any]) -> RunFolder:
    """runs/NAME-HASH. A run that the first release named by fewer keys stays in its folder."""
    folder, former = (
        RunFolder(Path(f"runs/{name}-{digest([job.name, keys])[:10]}"))
        for keys in (identity, without_candidate_keys(identity))
    )
    return former if former.path != folder.path and former.holds(job.name, identity) else folder


def _dry_run(job: Job, config: JobConfig) -> Summary:
    if job.plan:
        return {"plan": job.plan(config)}
    if job.forecast:
        return {"forecast": job.forecast(config)}
    raise UserError(f"`{job.name}` has no dry run", key="dry_run")


def _as_launched(config: JobConfig) -> JobConfig:
    """The config with the number of processes that a launcher has in fact started."""
    launch, started = config.launch, int(os.environ["WORLD_SIZE"])
    if job_of(config).stages:
        raise UserError("a loop starts each stage's processes itself. Run it once, without a launcher", key="launch")
    if launch.kind == "slurm":
        raise UserError("submits a new Slurm job. Inside one, under a launcher, use launch=local", key="launch")
    if launch.ranks not in (1, started):
        raise UserError(f"asks for {launch.ranks} processes, and the launcher has started {started}", key="launch")
    keys = as_recipe(config)
    return config if launch.ranks == started else validate(keys | {"launch": keys["launch"] | {"processes": started}})


def run_in(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> Result:
    """Run a job in this folder: in this process, in processes that it starts, or through Slurm."""
    job, slurm_job = job_of(config), None
    if ranks.connected() or job.stages or (config.launch.kind == "local" and not needs_processes(config)):
        _run_here(config, identity, run)
    elif run.holds(job.name, identity, finished=True):
        _say_finished(config, run)
    elif config.launch.kind == "local":
        if config.launch.nodes == 1:  # The first rank will refuse the same, but only when all have started.
            with run.locked():
                run.is_finished(job.name, identity)
        run_in_processes(config, identity, run)
    else:
        slurm_job = slurm.hand_over(config, identity, run)
    return Result(job.name, run.path, {"slurm": slurm_job} if slurm_job else run.summary())


def _run_here(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> None:
    """Run the job in this process, alone or as a rank. The first rank holds the folder and keeps its record."""
    job, started = job_of(config), time.monotonic()

    def end(error: BaseException | None = None) -> None:
        if not ranks.is_first():
            return
        seconds = time.monotonic() - started
        if error is None:
            run.end("finished", seconds)
            return
        with suppress(OSError):  # The disk may be full.
            run.end("interrupted" if isinstance(error, KeyboardInterrupt | BudgetError) else "failed", seconds)
            live_report.write_after_stop(run, job.name, error)

    with ExitStack() as held:
        with membership.together(), _out_of_room():
            if len(set(ranks.gather(digest([job.name, identity])))) > 1:
                raise UserError("the nodes were given different settings or files", key="launch")
            finished = ranks.is_first() and _claim(config, identity, run, held)
        if ranks.from_first(finished):
            return
        try:
            with membership.together(end), _applying(config), _keeping_bad_rows(config, run):
                _execute(config, identity, run)
        except BaseException as error:
            end(error)
            raise
        end()
        ranks.wait()


def _claim(config: JobConfig, identity: dict[str, Any], run: RunFolder, held: ExitStack) -> bool:
    """Lock the folder, and say whether this run has already finished there."""
    job = job_of(config)
    held.enter_context(run.locked())
    if run.is_finished(job.name, identity, may_change=job.stages is not None or job.only_shows_runs):
        _say_finished(config, run)
        return True
    log.info("Running %s in %s", job.name, run.path)
    run.start(job.name, identity)
    return False


def _say_finished(config: JobConfig, run: RunFolder) -> None:
    """Say that there is nothing to do, and name any result that the run or one of its stages has lost."""
    job = job_of(config)
    log.info("%s has already finished in %s.", job.name, run.path)
    lost = run.lost_results(expected=["model"] if config.trains else [])
    for stage in run.summary()["stages"] if job.stages else ():
        lost += RunFolder(run.path / stage).lost_results()
    if lost:
        others = f", with {counted(len(lost) - 1, 'other files')}" if len(lost) > 1 else ""
        log.warning("But %s is missing%s. A run with a new `out` computes it again.", lost[0], others)
    elif not (run.path / REPORT_FILE).is_file():
        live_report.try_to_write(run, job.name)


def _execute(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> None:
    """Call the job's function on every rank. The first rank keeps the report current, and writes the summary."""
    job, activity = job_of(config), Activity()
    watched = live_report.kept_current(run, job.name, activity) if ranks.is_first() else nullcontext()
    with changed_context(activity=activity), watched:
        _call(config, identity, run)
    if ranks.is_first():
        write_page(run, job.name, run.summary())


def _call(config: JobConfig, identity: dict[str, Any], run: RunFolder) -> None:
    job = job_of(config)
    # Listing the folder also makes a network file system look again.
    if run.path / "run.json" not in run.path.glob("*.json") or not run.holds(job.name, identity):
        raise UserError(f"{run.path} must be the same folder on every node", key="out")
    if ranks.is_first():
        write_text(run.path / "config.yaml", to_yaml(as_recipe(config)))
    for earlier in job.earlier_jobs(config, run):
        run_job(earlier)
        gpu_memory.release()
    function = _with_evaluations(job.function, config) if is_training(config) else job.function
    training = config.in_force(run) if is_training(config) else nullcontext()
    checks = None if config.trains else []
    with changed_context(started=run.started(), before_sampling=checks), training, _ending_engines(config, run):
        if not ranks.is_first():
            function(config, run)
            return
        with tracked(config, run):
            summary = dict(function(config, run))
            if skipped := bad_rows.so_far():
                summary["bad_rows"] = len(skipped)
            write_json(run.path / "summary.json", summary)


def _with_evaluations(
    function: Callable[..., Mapping[str, Any]], config: JobConfig
) -> Callable[..., Mapping[str, Any]]:
    """Hand a training job its `benchmarks`, ready to score, so that `train` need not import `eval`."""
    from ..train.callbacks.benchmarking import BenchmarkedConfig  # Other jobs should not wait for the trainers.

    if not isinstance(config, BenchmarkedConfig):
        return function
    evaluations = {}
    for name, benchmark in config.benchmarks.items():
        with under_key(f"benchmarks.{name}"):
            evaluations[name] = Benchmark(benchmark)
    return partial(function, evaluations=evaluations)


@contextmanager
def _ending_engines(config: JobConfig, run: RunFolder) -> Generator[None]:
    """End any vLLM that the job starts. If this process is killed, each has a guard that does."""
    engines = Engines(run.path / VLLM_FOLDER, training_gpus=ranks.place_on_node()[1] if config.trains else 0)
    for weights in engines.folder.glob("prefloop-*") if ranks.is_first() else ():  # A killed start has left them.
        shutil.rmtree(weights, ignore_errors=True)
    try:
        with changed_context(engines=engines):
            yield
    finally:
        engines.end()


@contextmanager
def _keeping_bad_rows(config: JobConfig, run: RunFolder) -> Generator[None]:
    """Apply `on_bad_row`, and write the skipped rows to the run's folder, also if the job fails."""
    with bad_rows.handled(config.on_bad_row):
        try:
            yield
        finally:
            if (skipped := bad_rows.so_far()) and ranks.is_first():
                bad_rows.write(skipped, run.path / BAD_ROWS_FILE)


@contextmanager
def _applying(config: JobConfig) -> Generator[None]:
    """Put in force the keys that hold wherever a job loads a model."""
    devices = 1 if job_of(config).stages else config.launch.devices  # A loop's stages may run elsewhere.
    # In training it is for the trained model alone, and a reward has its own key.
    quantization = config.quantization if isinstance(config, QuantizationConfig) and not config.trains else None
    with (
        _out_of_room(),
        spread_over(devices),
        remote_code(config.trust_remote_code),
        changed_context(quantization=quantization),
        sdpa_without_cudnn(),
    ):
        yield


@contextmanager
def _out_of_room() -> Generator[None]:
    """Turn a lack of memory or of disk space into a message that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        raise RunError(f"{first_line(error):.200}\n{LESS_MEMORY}") from error
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
        raise RunError(f"{cause}. Make room, and the same command goes on from what was saved.") from error
