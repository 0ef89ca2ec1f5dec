"""A summary laid out as counts, tables and grids, for the page and for W&B."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from ...stats.intervals import Estimate
from ..benchmarks.languages import language_of
from ..benchmarks.rules import load_rule
from ..comparing.comparison import BASELINE
from ..findings import COMPARED, findings, is_estimate

Cells = dict[str, dict[str, Any]]  # By row and column: an estimate, a number or None.
NOT_SHARES = {"mean", "gain_over_longer", "log_loss", "gap", "variance_across_languages"}
EFFECTS = {"style", "style_term", "drop_from_english"}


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


@dataclass(frozen=True)
class Grid:
    """With a `mark`, it is a heat map: blue above that value, and orange below."""

    title: str
    rows: Cells
    mark: float | None = None

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @cached_property
    def _reach(self) -> float:
        values = [own["value"] or 0 for row in self.rows.values() for own in row.values() if is_estimate(own)]
        return self.mark or max(map(abs, values), default=0) or 1

    def colour(self, cell: Any) -> str:
        if self.mark is None or not is_estimate(cell) or cell["value"] is None:
            return "none"
        distance = (cell["value"] - self.mark) / self._reach
        return f"rgb({'66 140 214' if distance > 0 else '232 126 44'} / {0.75 * min(1, abs(distance)):.2f})"


def take_grids(job: str, summary: dict[str, Any]) -> list[Grid]:
    """The estimates that read best in rows and columns. They are taken out of the summary."""
    take = {"bench": _bench, "style": _style, "compare": _compare, "judge_check": _faults, "report": _side_by_side}
    return [grid for grid in take.get(job, _training)(summary) if grid.columns]


def rounds_side_by_side(summary: dict[str, Any]) -> Grid:
    """Of a loop. A stage that a round did not need to run again shows its earlier figures."""
    columns = {
        f"round {own['round']}, {'promoted' if own['promoted'] else 'not promoted'}": {
            f"{name}: {measure}": estimate
            for name, folder in own["stages"].items()
            for _, measure, estimate in findings(name, summary["jobs"][folder], summary["stages"][folder])
        }
        for own in summary.get("rounds", ())
    }
    return Grid("the rounds side by side", _transposed(columns))


def counts(node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, int | float) and not isinstance(value, bool):
            yield _title((*path, key)), value
        elif isinstance(value, dict) and not is_estimate(value):
            yield from counts(value, (*path, key))


def tables(job: str, node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Table]:
    if rows := {key: value for key, value in node.items() if is_estimate(value)}:
        yield Table(_title(path) or "result", rows, _mark(job, path, rows))
    for key, value in node.items():
        if isinstance(value, dict) and not is_estimate(value):
            yield from tables(job, value, (*path, key))


def _bench(summary: dict[str, Any]) -> Iterator[Grid]:
    published = list(_published(summary))
    yield _heat_map("accuracy by language and category", summary)
    drop, truncated = summary.get("drop_from_english", {}), summary.pop("truncated_share", {})
    columns = {
        "drop from English": {code: own["difference"] for code, own in drop.get("languages", {}).items()},
        "p, by Holm": {code: own["p_holm"] for code, own in drop.pop("languages", {}).items()},
        "κ with English": summary.pop("kappa_with_english", {}),
        "truncated share": truncated if summary["truncated"] else {},
    }
    yield Grid("by language", _transposed(columns))
    if drop:
        summary["drop_from_english"] = {"all": drop["overall"]} | drop["categories"]
    yield from published


def _heat_map(title: str, summary: dict[str, Any]) -> Grid:
    rows = {code: cells | {"all": summary["languages"][code]} for code, cells in summary.pop("cells").items()}
    rows |= {"overall": summary["categories"] | {"all": summary["overall"]}} if len(rows) > 1 else {}
    if len(summary["categories"]) == 1:
        rows = {code: {"all": row["all"]} for code, row in rows.items()}
    return Grid(title, rows, 0.5)


def _published(summary: dict[str, Any]) -> Iterator[Grid]:
    """Only for a run on at least a part of the benchmark's own rows."""
    known = yaml.safe_load(Path(__file__).parents[1].joinpath("benchmarks/published.yaml").read_bytes())
    rule, table = load_rule(summary["benchmark"]), known.get(summary["benchmark"])
    if not table or not summary["categories"].keys() & {category for category, _ in rule.subsets.values()}:
        return
    figures = {"overall": summary["overall"]}
    figures |= {own.short: x for code, x in reversed(summary["languages"].items()) if (own := language_of(code))}
    ours = {name: own["value"] and 100 * own["value"] for name in table["columns"] if (own := figures.get(name))}
    rows = {
        "this run" if summary.get("comparable") else "this run, not comparable": dict.fromkeys(table["columns"]) | ours
    }
    rows |= {model: dict(zip(table["columns"], own, strict=True)) for model, own in table["models"].items()}
    rows = {name: {key: x if x is None else f"{x:.1f}" for key, x in row.items()} for name, row in rows.items()}
    yield Grid(f"published accuracy in percent, from {table['source']}", rows)


def _style(summary: dict[str, Any]) -> Iterator[Grid]:
    languages = summary.pop("languages", {})
    titles = {"data": "the labels' log-odds", "reward": "the reward's log-odds", "changes": "the effect of a change"}
    for part, title in titles.items():
        rows = {code: _known(own[part]) for code, own in languages.items() if part in own}
        yield Grid(f"{title}, by language", rows, 0)
    policies = summary.get("policies", {})
    for key, title in {"mean": "counts per response", "change": "change from the baseline"}.items():
        yield Grid(title, _transposed({name: own.pop(key) for name, own in policies.items() if key in own}))
    excess = {name: own.pop("excess") for name, own in policies.items() if "excess" in own}
    yield Grid("change beyond the data's skew", _transposed(excess))
    for name in excess:
        rows = {code: own["policies"][name]["change"] for code, own in languages.items() if "policies" in own}
        yield Grid(f"{name}: change from the baseline, by language", rows)


def _compare(summary: dict[str, Any]) -> Iterator[Grid]:
    policies = summary["policies"]
    parts = {name: {"average": own.pop("mean")} | own.pop("groups") for name, own in policies.items()}
    tasks = {name: own.pop("tasks") for name, own in policies.items()}
    measures = [measure for measure in COMPARED if measure in parts[BASELINE]["average"]]

    def grid(by_policy: dict[str, Any], measure: str) -> Cells:
        return {row: {name: own[row][measure] for name, own in by_policy.items()} for row in by_policy[BASELINE]}

    yield from (Grid(COMPARED[measure], grid(parts, measure)) for measure in measures)
    changes = {name: own.pop("languages") for name, own in policies.items() if "languages" in own}
    if any(len(own) > 1 for own in changes.values()):
        rows = _transposed({name: {code: x["change"] for code, x in own.items()} for name, own in changes.items()})
        yield Grid(f"change in {COMPARED[measures[0]]}, by language", rows, 0)
    if tasks[BASELINE].keys() - parts[BASELINE].keys():
        yield Grid(f"{COMPARED[measures[0]]} by task", grid(tasks, measures[0]))


def _faults(summary: dict[str, Any]) -> Iterator[Grid]:
    yield Grid("by how much each dimension fell", {fault: own.pop("drop") for fault, own in summary["faults"].items()})


def _training(summary: dict[str, Any]) -> Iterator[Grid]:
    if longer := summary.get("validation", {}).pop("longer", None):
        own = summary["validation"]
        rows = {"all": {"model": own["accuracy"], "pick the longer": longer["accuracy"]}} | {
            f"{key.removesuffix('s')} {label}": {"model": estimate, "pick the longer": longer[key][label]}
            for key in ("languages", "domains", "strengths")
            for label, estimate in own[key].items()
        }
        yield Grid("validation accuracy, beside picking the longer response", rows)
    if monitor := summary.get("monitor"):
        titles = {"start": "at the start", "mean": f"at step {monitor['step']}", "change": "change"}
        rows = _transposed({title: monitor.pop(key) for key, title in titles.items()})
        yield Grid("held-out answers", {name.replace("_", " "): own for name, own in rows.items()})
    for name, own in summary.pop("benchmarks", {}).items():
        yield _heat_map(f"{name} at step {own['step']}", own)


def _side_by_side(summary: dict[str, Any]) -> Iterator[Grid]:
    yield from (Grid(job, rows) for job, rows in summary.pop("measures").items())
    yield Grid("accuracy by language", summary.pop("languages", {}), 0.5)
    by = summary.pop("by", {})
    for column in next(iter(by.values()), ()):
        yield Grid(f"accuracy by {column}", _transposed({name: own[column] for name, own in by.items()}), 0.5)
    for name, own in summary.pop("differences").items():
        tests = {"overall": own["overall"]} | own["languages"] | own["categories"]
        rows = {
            label: {"difference": x["difference"], "p": x["p"], "p, by Holm": x.get("p_holm")}
            for label, x in tests.items()
        }
        yield Grid(f"{name} less {own['against']}, on the same items", rows, 0)


def _known(estimates: dict[str, Estimate]) -> dict[str, Estimate]:
    return {name: own for name, own in estimates.items() if own["value"] is not None}


def _transposed(columns: Cells) -> Cells:
    rows: Cells = {}
    for column, cells in columns.items():
        for row, cell in cells.items():
            rows.setdefault(row, {})[column] = cell
    return rows


def _mark(job: str, path: tuple[str, ...], rows: dict[str, Estimate]) -> float | None:
    if EFFECTS & set(path[-1:]) or (job == "style" and path in [("data",), ("reward",), ("changes",)]):
        return 0
    sft = job == "sft" or "warm_start" in path
    shares = job in ("bench", "inspect") or ({"validation", "calibration", "changes_preferred"} & set(path) and not sft)
    return 0.5 if (shares or "win_rate" in rows) and not rows.keys() & NOT_SHARES else None


def _title(path: tuple[str, ...]) -> str:
    return " › ".join(path).replace("_", " ")
