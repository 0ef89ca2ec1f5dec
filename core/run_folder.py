"""A run's folder: who may write it, what it records, and work that survives an interruption."""

import logging
import re
import shutil
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from . import ranks
from .best_checkpoint import CHOOSES_BEST, candidate_keys
from .errors import DamagedFileError, UserError
from .files import json_line, read_json, read_jsonl, write_json, write_jsonl
from .saved_work import Chunks, SavedWork, forget_all_but_samples, has_results, has_retries, holds_only_samples

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PACKAGES = ("prefloop", "torch", "transformers", "peft", "accelerate", "datasets", "deepspeed")
LEFT_OUT_FILE = "left_out.jsonl"
WARM_START_FILE, WARM_START_FOLDER = "warm_start.jsonl", "warm_start"
FOLDS_FOLDER = "folds"
REPORT_FILE, ACTIVITY_FILE = "report.html", ".activity-v1.json"
BAD_ROWS_FILE = "bad_rows.jsonl"
SLURM_FOLDER, VLLM_FOLDER = "slurm", "vllm"
VALIDATIONS_FILE = "validations.jsonl"
BENCHMARKS_FILE = "benchmarks.jsonl"
MONITOR_FILE, MONITOR_SAMPLES_FILE = "monitor.jsonl", "monitor_samples.jsonl"
STEP_LOGS = ("metrics.jsonl", "rollouts.jsonl", VALIDATIONS_FILE, BENCHMARKS_FILE, MONITOR_FILE, MONITOR_SAMPLES_FILE)
# What a run leaves behind before it has any result worth protecting.
BOOKKEEPING = {"run.json", "config.yaml", "wandb", "reference.safetensors", "usage.jsonl", VLLM_FOLDER, *STEP_LOGS}
BOOKKEEPING |= {
    REPORT_FILE,
    BAD_ROWS_FILE,
    LEFT_OUT_FILE,
    WARM_START_FILE,
    WARM_START_FOLDER,
    FOLDS_FOLDER,
}  # Runs guard themselves.
# The keys of what scores a job's samples, on which the samples do not depend.
JUDGING_KEYS = ("reward", "second_reward", "judge", "retriever")
OTHER_ROWS = " (a hash of the rows, as `columns` and the filters take them)"

Item = TypeVar("Item")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.progress_folder = path, path / "progress"
        self.metric_listeners: list[Callable[[dict[str, Any]], None]] = []
        self._labels_so_far: set[str] = set()

    def record(self) -> dict[str, Any] | None:
        """The contents of run.json, or None for a folder that no run has used."""
        if not (self.path / "run.json").is_file():
            return None
        record = read_json(self.path / "run.json")
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise UserError(f"{self.path}: its run.json was not written by prefloop")
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{self.path}: was written by a newer prefloop. Upgrade to open it")
        return record

    def summary(self) -> dict[str, Any]:
        if not (file := self.path / "summary.json").is_file():
            raise DamagedFileError(file)
        return read_json(file)

    @contextmanager
    def locked(self) -> Generator[None]:
        """Keep other jobs out of the folder. The operating system frees the lock when its holder dies."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"another job is writing to {self.path}", key="out") from error
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror}", key="out") from error
        with lock:
            yield

    def holds(self, job: str, identity: dict[str, Any], finished: bool = False) -> bool:
        """Whether the folder is this very run's, and with `finished`, whether that has finished too."""
        record = self.record() or {}
        same = record.get("job") == job and self._identity(record) == identity
        return same and (not finished or record["status"] == "finished")

    def _identity(self, record: dict[str, Any]) -> dict[str, Any]:
        """A record's identity, with the keys that the first release left out of it. Its config.yaml has them."""
        identity, config = record["identity"], self.path / "config.yaml"
        if identity.get(CHOOSES_BEST) and config.is_file():
            with suppress(yaml.YAMLError, KeyError, TypeError, AttributeError):  # The next start writes it again.
                return candidate_keys(yaml.safe_load(config.read_bytes())["trainer"]) | identity
        return identity

    def is_finished(self, job: str, identity: dict[str, Any], may_change: bool = False) -> bool:
        """Whether this very run has finished here. Refuses a folder that holds anything else.

        `may_change` lets the job change its settings, as one may whose results are all in other runs' folders.
        A run that has sampled and scored nothing may change its judge.
        """
        record = self.record()
        contents = {
            entry.name
            for entry in self.path.iterdir()
            if not entry.name.startswith(".")
            and entry.name != SLURM_FOLDER
            and (entry.is_file() or any(entry.iterdir()))
        }
        if record is None:
            if contents:
                raise UserError(f"{self.path} is not empty, and is not a run folder: it has no run.json", key="out")
            return False
        if not has_results(self.progress_folder):
            contents.discard(self.progress_folder.name)
        finished = record["status"] == "finished"
        if self.holds(job, identity):
            return finished
        if (may_change and record["job"] == job) or (not finished and contents <= BOOKKEEPING):
            return False
        has_only_sampled = contents - BOOKKEEPING == {self.progress_folder.name} and holds_only_samples(
            self.progress_folder
        )
        if has_only_sampled and self._samples_alike(job, identity):
            return False
        before, now = self._identity(record) | {"job": record["job"]}, identity | {"job": job}
        differences = [
            f"  {key}: {before.get(key, 'the default')} there, {now.get(key, 'the default')} now"
            + (OTHER_ROWS if re.search(r"sources\.\d+\.path$", key) else "")
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key)
        ]
        raise UserError("\n".join([f"{self.path} holds another run. Choose a new folder.", *differences]), key="out")

    def _samples_alike(self, job: str, identity: dict[str, Any]) -> bool:
        """Whether the folder's run differs from this one in nothing but how its samples are scored."""
        record = self.record() or {}
        return record.get("job") == job and _without_judging(record["identity"]) == _without_judging(identity)

    def reopen_for_retries(self, job: str, identity: dict[str, Any]) -> None:
        """If this run has finished with failures that may have passed since, let it be resumed to try them again."""
        if has_retries(self.progress_folder) and self.holds(job, identity, finished=True):
            self.reopen()

    def reopen(self) -> None:
        """Let a finished run be resumed. However that ends, it keeps its results and stays finished."""
        self._update(status="interrupted", has_finished=True)

    def lost_results(self, expected: Sequence[str] = ()) -> list[Path]:
        """The files that a finished run wrote and no longer has. `expected` is for a record that does not list them."""
        names = (self.record() or {}).get("results", expected)
        return [self.path / name for name in names if not (self.path / name).exists()]

    def remove_weights(self) -> None:
        """Free the disk of a finished run whose scores are all that is needed."""
        for name in ("model", "checkpoints"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        self._update(results=self._results())

    def _results(self) -> list[str]:
        files = filter(Path.is_file, [*self.path.iterdir(), *self.path.glob("model/*")])
        names = (str(file.relative_to(self.path)) for file in files if not file.name.startswith("."))
        return sorted(name for name in names if name not in BOOKKEEPING)

    def served_weights(self, model: str, weights: str) -> str:
        """The weights with which this run first used a served model. If it has not yet, these become them."""
        record = self.record() or {}
        served = record.get("served", {})
        if record and model not in served and ranks.is_first():
            self._update(served=served | {model: weights})
        return served.get(model, weights)

    def note_stages(self, folders: Sequence[str]) -> None:
        """Record a loop's stages that have begun. Other folders beside them may be of earlier settings."""
        self._update(stages=list(folders))

    def begin_with(self, behaviour: str) -> None:
        """Record a default that earlier releases lacked, so that their runs can be resumed without it."""
        self._update(began_with=sorted({behaviour, *(self.record() or {}).get("began_with", ())}))

    def began_with(self, behaviour: str) -> bool:
        return behaviour in (self.record() or {}).get("began_with", ())

    def _update(self, **fields: Any) -> None:
        write_json(self.path / "run.json", read_json(self.path / "run.json") | fields)

    def start(self, job: str, identity: dict[str, Any]) -> None:
        """Record that the run is running. A resumed run keeps its first start and the seconds that it has used."""
        before = self.record() or {}
        record = {
            "format_version": FORMAT_VERSION,
            "job": job,
            "status": "running",
            "identity": identity,
            "versions": _installed_versions(),
            "started": before.get("started", datetime.now().astimezone().isoformat(timespec="seconds")),
            "seconds": before.get("seconds", 0),
        }
        if self.holds(job, identity) or has_results(self.progress_folder):
            record |= {name: before[name] for name in ("served", "has_finished", "began_with") if name in before}
        write_json(self.path / "run.json", record)

    def started(self) -> datetime:
        """When the run first started, however often it has been resumed."""
        return datetime.fromisoformat(read_json(self.path / "run.json")["started"])

    def end(self, status: str, seconds: float) -> None:
        """Record how the run has ended. One that had finished before still has its results, and stays finished."""
        record = read_json(self.path / "run.json")
        lasting = "finished" if record.get("has_finished") else status
        results = {"results": self._results()} if status == "finished" else {}
        self._update(status=lasting, seconds=round(record["seconds"] + seconds, 1), **results)
        if status == "finished":
            (self.path / ACTIVITY_FILE).unlink(missing_ok=True)
        if status == "finished" and not has_retries(self.progress_folder):
            shutil.rmtree(self.progress_folder, ignore_errors=True)

    def append(self, name: str, rows: Sequence[dict[str, Any]]) -> None:
        """Add rows to a log. In one of STEP_LOGS, each has its `step`."""
        with (self.path / name).open("a", encoding="utf-8") as stream:
            stream.writelines(map(json_line, rows))

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        self.append("metrics.jsonl", [metrics])
        for listener in self.metric_listeners:
            listener(metrics)

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint that training goes on from."""
        for path in (self.path / name for name in STEP_LOGS):
            if path.exists():
                write_jsonl(path, [row for row in read_jsonl(path) if step and row["step"] <= step])

    def resumable(
        self,
        label: str,
        items: Sequence[Item],
        work: Callable[[Sequence[Item]], Chunks[Any]],
        cost: Callable[[Item], int] = lambda _: 1,
        retry: Callable[[Any], bool] = lambda _: False,
    ) -> Sequence[Any]:
        """One JSON result for each item, on every rank, read from disk when it is asked for.

        `work` gets this rank's share, by `cost`, of the items that an earlier start did not finish, and yields their
        results in chunks. A result for which `retry` holds is computed again by the next start, even of a finished run.
        """
        saved = SavedWork(self.progress_folder, label, retry)
        self._labels_so_far.add(label)
        if ranks.is_first() and saved.has_lost_results(len(items)):
            # New samples may differ from the lost ones, and must not get their scores.
            log.warning(
                "%s: results are missing from %s. They and what follows are made again.", label, self.progress_folder
            )
            forget_all_but_samples(self.progress_folder, self._labels_so_far)
        return saved.results(items, work, cost)

    def keep_across_judges(self, label: str, from_other_runs: bool) -> None:
        """Declare that `resumable` saves samples under this label, which a change of judge or reward leaves valid.

        `from_other_runs` starts it with those of an unfinished run beside this one that differs in nothing else.
        """
        samples = SavedWork(self.progress_folder, label)
        samples.mark_as_samples()
        if not from_other_runs or not ranks.is_first() or samples.files():
            return
        for other in self._others_that_sample_alike():
            if (theirs := SavedWork(other.progress_folder, label)).files():
                with suppress(FileNotFoundError):  # It has finished meanwhile.
                    samples.copy_from(theirs)
                    log.info("%s: taking what %s has saved.", label, other.path)
                return

    def _others_that_sample_alike(self) -> Iterator["RunFolder"]:
        record = self.record()
        for folder in sorted(self.path.absolute().parent.glob("*")) if record else ():
            with suppress(UserError, OSError, ValueError, KeyError):  # Anything may lie beside a run.
                other = RunFolder(folder)
                if (
                    record
                    and has_results(other.progress_folder)
                    and other._samples_alike(record["job"], record["identity"])
                ):
                    yield other

    def has_saved(self, label: str) -> bool:
        """Whether `resumable` has saved any result under this label."""
        return bool(SavedWork(self.progress_folder, label).files())

    def forget(self, label: str) -> None:
        """Discard what `resumable` saved, so that a rerun tries it again. Every rank calls it."""
        SavedWork(self.progress_folder, label).forget()


def _without_judging(identity: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in identity.items() if key.partition(".")[0] not in JUDGING_KEYS}


@cache
def _installed_versions() -> dict[str, str]:
    return {dist.name: dist.version for name in PACKAGES for dist in metadata.distributions(name=name)}
