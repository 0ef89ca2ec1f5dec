"""A summary of a run that has not finished, made from its logs. Its parts have the shape of a finished run's."""

import time
from collections import deque
from pathlib import Path
from typing import Any

from ..core.files import jsonl_rows, read_json
from ..core.job import Summary
from ..core.run_folder import ACTIVITY_FILE, BENCHMARKS_FILE, MONITOR_FILE, VALIDATIONS_FILE, RunFolder
from ..stats.intervals import mean
from .summaries import Unfinished

SECONDS_OF_SILENCE = 900  # After which a run counts as killed. One that lives writes its activity far more often.


def summary_so_far(folder: Path) -> Summary:
    """A run's summary, whether or not it has finished. That of an unfinished loop has the stages that have begun."""
    run = RunFolder(folder)
    record = run.record() or {}
    if record["status"] == "finished":
        return run.summary()
    activity = read_json(folder / ACTIVITY_FILE) if (folder / ACTIVITY_FILE).is_file() else {}
    state: Unfinished = {"status": record["status"], "doing": activity.get("doing", []), "at": activity.get("at")}
    last_sign = max(file.stat().st_mtime for file in (folder / "run.json", folder / ACTIVITY_FILE) if file.is_file())
    if state["status"] == "running" and time.time() - last_sign > SECONDS_OF_SILENCE:
        state["status"] = "interrupted"
    if "error" in activity:
        state["error"] = activity["error"]
    summary: Summary = {"unfinished": state}
    if "stages" not in record:
        return summary | _from_logs(folder)
    records = {name: found for name in record["stages"] if (found := RunFolder(folder / name).record())}
    summary["jobs"] = {name: found["job"] for name, found in records.items()}
    return summary | {"stages": {name: summary_so_far(folder / name) for name in records}}


def _from_logs(folder: Path) -> Summary:
    summary: Summary = {}
    rewards = []
    for row in jsonl_rows(folder / "metrics.jsonl"):
        summary["steps"] = row["step"]
        rewards += [row["reward"]] if "reward" in row else []
    if quarter := len(rewards) // 4:  # The steps' means stand in for the rollouts, of which there may be gigabytes.
        summary["first_quarter"] = {"reward": mean(rewards[:quarter])}
        summary["last_quarter"] = {"reward": mean(rewards[-quarter:])}
    if validation := _last_row(folder / VALIDATIONS_FILE):
        summary["validation"] = validation
    if (latest := _last_row(folder / MONITOR_FILE)) and latest["step"]:
        summary["monitor"] = latest | {"start": next(jsonl_rows(folder / MONITOR_FILE))["mean"]}
        summary["findings"] = [f"Warning at step {latest['step']}: {one['message']}." for one in latest["warnings"]]
    if benchmarks := {row["name"]: row for row in jsonl_rows(folder / BENCHMARKS_FILE)}:
        summary["benchmarks"] = benchmarks
    return summary


def _last_row(file: Path) -> dict[str, Any] | None:
    return next(iter(deque(jsonl_rows(file), maxlen=1)), None)
