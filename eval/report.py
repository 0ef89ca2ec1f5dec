"""A run's report.html: one page that needs no other file and no network."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from ..data.files import read_jsonl, write_text
from ..data.records import as_text
from ..data.run_folder import RunFolder
from ..stats.intervals import Estimate
from .findings import caveats, findings, interval, is_estimate, number
from .plots import training_curves

EXAMPLES = 3
INTRODUCTIONS = {
    "inspect": "What the data set holds.",
    "rm": "A scalar reward model. Accuracy is the share of pairs whose chosen response scores strictly higher.",
    "score": "A reward applied to each response.",
    "pairs": "Candidates for each prompt are scored, and the best is paired with the worst.",
    "dpo": "DPO. A margin is β times the difference of the chosen and the rejected response's log π/π_ref.",
    "ppo": "PPO. The reward is that of the training rollouts, whose prompts differ from step to step.",
    "bench": "The share of pairs whose chosen response scores strictly higher. The line marks chance.",
    "style": (
        "For the data and the reward: log-odds of winning for each standard deviation of a feature, the other features "
        "held fixed. These are associations, not causes. For policies: counts per response, and their change from the "
        "baseline on the same prompts."
    ),
}


@dataclass(frozen=True)
class Table:
    """Estimates, each with a bar where they have one scale. `mark` is the value that means no effect."""

    title: str
    rows: dict[str, Estimate]
    mark: float | None = None

    def position(self, value: float) -> float:
        """Percent of the bars' width."""
        reach = max([abs(row[end] or 0) for row in self.rows.values() for end in ("value", "low", "high")]) or 1
        return round(100 * value if self.mark else 50 + 50 * value / reach, 1)


def write_report(run: RunFolder, job: str) -> Path:
    summary = run.summary()
    stages = [(name, own, run.path / name) for name, own in summary.get("jobs", {}).items()] or [(job, job, run.path)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "interval": interval, "as_text": as_text}
    page = environment.from_string(Path(__file__).with_name("report.html.jinja").read_text(encoding="utf-8")).render(
        job=job,
        folder=run.path.resolve().name,
        findings=findings(job, job, summary),
        caveats=caveats(job, job, summary),
        sections=[_section(*stage) for stage in stages],
    )
    write_text(run.path / "report.html", page)
    return run.path / "report.html"


def _section(name: str, job: str, folder: Path) -> dict[str, Any]:
    summary = RunFolder(folder).summary()
    cells = summary.pop("cells", {})
    return {
        "name": name,
        "job": job,
        "introduction": INTRODUCTIONS[job],
        "counts": dict(_counts(summary)),
        "tables": list(_tables(job, summary)),
        "cells": cells if any(len(row) > 1 for row in cells.values()) else {},
        "curves": training_curves(read_jsonl(folder / "metrics.jsonl")),
        "examples": read_jsonl(folder / "pairs.jsonl", EXAMPLES),
        "config": (folder / "config.yaml").read_text(encoding="utf-8"),
    }


def _counts(node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, int | float):
            yield _title((*path, key)), value
        elif isinstance(value, dict) and not is_estimate(value):
            yield from _counts(value, (*path, key))


def _tables(job: str, node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Table]:
    if rows := {key: value for key, value in node.items() if is_estimate(value)}:
        is_share = job in ("bench", "inspect") or "validation" in path
        yield Table(
            _title(path) or "result", rows, 0.5 if is_share else 0 if job == "style" and len(path) == 1 else None
        )
    for key, value in node.items():
        if isinstance(value, dict) and not is_estimate(value):
            yield from _tables(job, value, (*path, key))


def _title(path: tuple[str, ...]) -> str:
    return " › ".join(path).replace("_", " ")
