"""What a training job writes to summary.json."""

from typing import Any, TypedDict, cast

from ..core.files import read_jsonl
from ..core.run_folder import RunFolder
from ..stats.intervals import Estimate, mean


class Quarter(TypedDict, total=False):
    """Means over the rollouts of the first or the last quarter of the steps."""

    reward: Estimate
    parts: dict[str, Estimate]
    kl: Estimate
    tokens: Estimate
    format_reward: Estimate
    accuracy_reward: Estimate


class MonitorSummary(TypedDict):
    prompts: int
    trained_on: int
    too_few: bool
    step: int
    start: dict[str, Estimate]
    mean: dict[str, Estimate]
    change: dict[str, Estimate]
    length_growth: Estimate
    warnings: list[dict[str, str]]
    stopped: bool
    failures: int


class TrainingSummary(TypedDict, total=False):
    """Each job has the parts that apply to it, after the counts of its rows."""

    steps: int
    last_steps: dict[str, Estimate]
    first_quarter: Quarter
    last_quarter: Quarter
    rollouts: int
    failures: int
    cut_off: int
    scored_truncated: int
    validation: dict[str, Any]
    calibration: dict[str, Any]
    style_term: dict[str, Estimate]
    style_term_by_language: dict[str, dict[str, Estimate]]
    monitor: MonitorSummary
    benchmarks: dict[str, dict[str, Any]]
    best_checkpoint: str
    starts_at_chance: bool
    """Only there, as false, where the rewards do not start at 0: without a reference, or with another model as one."""
    warm_start: dict[str, Any]
    findings: list[str]
    note: str


def counted(counts: dict[str, int], steps: int) -> TrainingSummary:
    """The start of a summary: what became of the rows, and the steps that were taken."""
    return cast(TrainingSummary, counts | {"steps": steps})


def last_steps(run: RunFolder, *names: str) -> TrainingSummary:
    """The means of these metrics over the last quarter of the log's lines."""
    logged = [row for row in read_jsonl(run.path / "metrics.jsonl") if "loss" in row]
    if not logged:
        return {}
    last = logged[-max(2, len(logged) // 4) :]
    return {"last_steps": {name: mean([row[name] for row in last if name in row]) for name in names}}


def quarters(rollouts: list[dict[str, Any]], steps: int) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The rollouts of the first and of the last quarter of the steps."""
    quarter = max(1, steps // 4)
    first = [row for row in rollouts if row["step"] <= quarter]
    return first, [row for row in rollouts if steps - quarter < row["step"] <= steps]


def with_interval(name: str, estimate: Estimate) -> dict[str, float | None]:
    """An estimate as three metrics."""
    return {name: estimate["value"], f"{name}_low": estimate["low"], f"{name}_high": estimate["high"]}
