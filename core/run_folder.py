"""A run's folder: who may write it, what it records, and work that survives an interruption."""

import shutil
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock, Timeout

from .best_checkpoint import CHOOSES_BEST, candidate_keys
from .errors import UserError
from .files import json_line, read_json, read_jsonl, write_json, write_jsonl
from .saved_work import SavedWork

FORMAT_VERSION = 1
PACKAGES = ("prefloop", "torch", "transformers", "peft", "accelerate", "datasets", "deepspeed")
LEFT_OUT_FILE = "left_out.jsonl"
WARM_START_FILE, WARM_START_FOLDER = "warm_start.jsonl", "warm_start"
BAD_ROWS_FILE = "bad_rows.jsonl"
SLURM_FOLDER, VLLM_FOLDER = "slurm", "vllm"
VALIDATIONS_FILE = "validations.jsonl"
BENCHMARKS_FILE = "benchmarks.jsonl"
MONITOR_FILE, MONITOR_SAMPLES_FILE = "monitor.jsonl", "monitor_samples.jsonl"
STEP_LOGS = ("metrics.jsonl", "rollouts.jsonl", VALIDATIONS_FILE, BENCHMARKS_FILE, MONITOR_FILE, MONITOR_SAMPLES_FILE)
# What a run leaves behind before it has any result worth protecting.
BOOKKEEPING = {"run.json", "config.yaml", "wandb", "reference.safetensors", "usage.jsonl", VLLM_FOLDER, *STEP_LOGS}
BOOKKEEPING |= {BAD_ROWS_FILE, LEFT_OUT_FILE, WARM_START_FILE, WARM_START_FOLDER}  # The last guards itself.

Item = TypeVar("Item")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metric_listeners: list[Callable[[dict[str, Any]], None]] = []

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
        return read_json(self.path / "summary.json")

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
            return candidate_keys(yaml.safe_load(config.read_bytes())["trainer"]) | identity
        return identity

    def is_finished(self, job: str, identity: dict[str, Any], has_stages: bool = False) -> bool:
        """Whether this very run has finished here. Refuses a folder that holds anything else.

        A job that `has_stages` may change its settings: its results are in its stages, and it keeps the earlier ones.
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
                raise UserError(f"{self.path} is not empty, and is not a run folder", key="out")
            return False
        finished = record["status"] == "finished"
        if self.holds(job, identity):
            return finished
        if (has_stages and record["job"] == job) or (not finished and contents <= BOOKKEEPING):
            return False
        before, now = self._identity(record) | {"job": record["job"]}, identity | {"job": job}
        differences = [
            f"  {key}: {before.get(key, 'the default')} there, {now.get(key, 'the default')} now"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key)
        ]
        raise UserError("\n".join([f"{self.path} holds another run. Choose a new folder.", *differences]), key="out")

    def start(self, job: str, identity: dict[str, Any]) -> None:
        """Record that the run is running. A resumed run keeps its first start and the seconds that it has used."""
        versions = {dist.name: dist.version for name in PACKAGES for dist in metadata.distributions(name=name)}
        before = self.record() or {}
        record = {
            "format_version": FORMAT_VERSION,
            "job": job,
            "status": "running",
            "identity": identity,
            "versions": versions,
            "started": before.get("started", datetime.now().astimezone().isoformat(timespec="seconds")),
            "seconds": before.get("seconds", 0),
        }
        write_json(self.path / "run.json", record)

    def started(self) -> datetime:
        """When the run first started, however often it has been resumed."""
        return datetime.fromisoformat(read_json(self.path / "run.json")["started"])

    def end(self, status: str, seconds: float) -> None:
        record = read_json(self.path / "run.json")
        write_json(
            self.path / "run.json", record | {"status": status, "seconds": round(record["seconds"] + seconds, 1)}
        )
        if status == "finished":
            shutil.rmtree(self.path / "progress", ignore_errors=True)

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
        work: Callable[[Sequence[Item]], Iterable[list[Any]]],
        cost: Callable[[Item], int] = lambda _: 1,
    ) -> Sequence[Any]:
        """One JSON result for each item, on every rank, read from disk when it is asked for.

        `work` gets this rank's share, by `cost`, of the items that an earlier start did not finish. It yields their
        results in chunks, in order.
        """
        return SavedWork(self.path / "progress", label).results(items, work, cost)

    def has_saved(self, label: str) -> bool:
        """Whether `resumable` has saved any result under this label."""
        return SavedWork(self.path / "progress", label).has_any()

    def forget(self, label: str) -> None:
        """Discard what `resumable` saved, so that a rerun tries it again. Every rank calls it."""
        SavedWork(self.path / "progress", label).forget()
