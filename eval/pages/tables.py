"""A summary laid out as counts and as tables of estimates, for the page and for W&B."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...core.job import Summary
from ..findings import is_estimate
from ..summaries import Estimates, is_bench, is_inspect, is_style
from .grids import without_grids
from .wording import Wording

Path = tuple[str, ...]
"""The keys that lead to a part of a summary."""

EFFECTS = {"style", "style_term", "drop_from_english"}
STYLE_EFFECTS = [("data",), ("reward",), ("changes",)]
SHARES = {"validation", "calibration", "changes_preferred"}
NOT_SHARES = {"mean", "gain_over_longer", "log_loss", "gap", "variance_across_languages"}


@dataclass(frozen=True)
class Table:
    """Estimates, each with a bar where they have one scale. `mark` is the value that means no effect."""

    title: str
    rows: Estimates
    mark: float | None = None

    def position(self, value: float) -> float:
        """Where a value stands, in percent of the bars' width."""
        reach = max([abs(row[end] or 0) for row in self.rows.values() for end in ("value", "low", "high")]) or 1
        return round(100 * value if self.mark else 50 + 50 * value / reach, 1)


def counts(summary: Summary) -> dict[str, float]:
    """The plain numbers that no grid shows, by their titles."""
    wording = Wording(summary)
    return {wording.path(path): value for path, value in _numbers(without_grids(summary))}


def tables(summary: Summary, validates_by_loss: bool) -> list[Table]:
    """A table for each part of the summary that holds estimates which no grid shows."""
    wording = Wording(summary)
    return [
        Table(wording.path(path) or "result", rows, _mark(summary, path, rows, validates_by_loss))
        for path, rows in _estimates(without_grids(summary))
    ]


def _numbers(part: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, float]]:
    for key, value in part.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield (*path, key), value
        elif isinstance(value, dict) and not is_estimate(value):
            yield from _numbers(value, (*path, key))


def _estimates(part: dict[str, Any], path: Path = ()) -> Iterator[tuple[Path, Estimates]]:
    if rows := {key: value for key, value in part.items() if is_estimate(value)}:
        yield path, rows
    for key, value in part.items():
        if isinstance(value, dict) and not is_estimate(value):
            yield from _estimates(value, (*path, key))


def _mark(summary: Summary, path: Path, rows: Estimates, validates_by_loss: bool) -> float | None:
    """The value that means no effect: 0 for effects, one half for shares, and None for any other figures."""
    if EFFECTS & set(path[-1:]) or (is_style(summary) and path in STYLE_EFFECTS):
        return 0
    are_losses = validates_by_loss or "warm_start" in path
    are_shares = is_bench(summary) or is_inspect(summary) or (SHARES & set(path) and not are_losses)
    return 0.5 if (are_shares or "win_rate" in rows) and not rows.keys() & NOT_SHARES else None
