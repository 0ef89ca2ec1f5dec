"""The estimates of a summary that read best in rows and columns, for the page and for W&B."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml

from ...core.job import Summary
from ...data.text.language_names import in_words
from ...stats.intervals import Estimate
from ..benchmarks.languages import language_of
from ..benchmarks.rules import load_rule
from ..comparing.comparison import MEASURE_NAMES
from ..comparing.records import BASELINE
from ..findings import findings, is_estimate, says_nothing
from ..summaries import (
    BenchmarkAtStep,
    BenchSummary,
    CompareSummary,
    Estimates,
    InspectSummary,
    JudgeCheckSummary,
    ReportSummary,
    StyleSummary,
    is_bench,
    is_best_of,
    is_compare,
    is_inspect,
    is_judge_check,
    is_report,
    is_style,
)
from .changed_pairs import WORDING
from .wording import measure_in_words

PUBLISHED = Path(__file__).parents[1] / "benchmarks" / "published.yaml"
SHOWN_RATERS = 50
Cell = Estimate | float | str | None
Cells = Mapping[str, Mapping[str, Cell]]
"""By row, and then by column."""


@dataclass(frozen=True)
class Grid:
    """Cells in rows and columns. With a `mark`, it is a heat map: blue above that value, and orange below."""

    title: str
    rows: Cells
    mark: float | None = None
    leads: bool = False
    """Whether it comes before the plots, as heat maps do."""

    @cached_property
    def empty_rows(self) -> list[str]:
        def is_empty(cell: Cell) -> bool:
            return cell is None or (is_estimate(cell) and says_nothing(cell))

        return [name for name, row in self.rows.items() if all(map(is_empty, row.values()))]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows.values() for column in row))

    @cached_property
    def _reach(self) -> float:
        """The distance from the mark that gets the full colour."""
        values = [cell["value"] or 0 for row in self.rows.values() for cell in row.values() if is_estimate(cell)]
        return self.mark or max(map(abs, values), default=0) or 1

    def colour(self, cell: Cell) -> str:
        if self.mark is None or not is_estimate(cell) or cell["value"] is None:
            return "none"
        distance = (cell["value"] - self.mark) / self._reach
        return f"rgb({'66 140 214' if distance > 0 else '232 126 44'} / {0.75 * min(1, abs(distance)):.2f})"


class _Layout(NamedTuple):
    grids: Callable[[Any], Iterator[Grid]]
    shown: list[str]
    """The parts of the summary that these grids show, as dotted keys in which * is any key."""


def grids(summary: Summary) -> list[Grid]:
    return [grid for grid in _layout(summary).grids(summary) if grid.columns]


def without_grids(summary: Summary) -> Summary:
    """Copy a summary without what its grids show, which leaves what counts and tables must."""
    rest = summary
    for keys in _layout(summary).shown:
        rest = _without(rest, *keys.split("."))
    if drop := rest.get("drop_from_english"):  # One table holds the overall drop and those of the categories.
        rest["drop_from_english"] = {"all": drop["overall"]} | drop["categories"]
    return rest


def rounds_side_by_side(summary: Summary) -> Grid:
    """A loop's findings, with a column for each round. A stage that was not run again shows its earlier figures."""
    columns = {}
    for loop_round in summary.get("rounds", ()):
        outcome = "promoted" if loop_round["promoted"] else "not promoted"
        column = columns[f"round {loop_round['round']}, {outcome}"] = {}
        for name, folder in loop_round["stages"].items():
            for finding in findings(name, summary["jobs"][folder], summary["stages"][folder]):
                column[f"{name}: {finding.measure}"] = finding.estimate
    return Grid("the rounds side by side", _transposed(columns))


def _layout(summary: Summary) -> _Layout:
    if is_bench(summary):
        return _Layout(_bench, ["cells", "truncated_share", "kappa_with_english", "drop_from_english.languages"])
    if is_style(summary):
        return _Layout(_style, ["languages", "policies.*.mean", "policies.*.change", "policies.*.excess"])
    if is_compare(summary):
        return _Layout(_compare, ["policies.*.mean", "policies.*.groups", "policies.*.tasks", "policies.*.languages"])
    if is_judge_check(summary):
        return _Layout(_faults, ["faults.*.drop", "variants"])
    if is_report(summary):
        return _Layout(_side_by_side, ["measures", "languages", "by", "differences", "pair_differences"])
    if is_inspect(summary):
        return _Layout(_raters, ["raters"])
    if is_best_of(summary):
        return _Layout(_best_of, ["curve"])
    return _Layout(
        _training,
        [
            "validation.longer",
            "validation.ratings.longer",
            "monitor.start",
            "monitor.mean",
            "monitor.change",
            "benchmarks",
            "style_term_by_language",
        ],
    )


def _without(part: dict[str, Any], key: str, *inner_keys: str) -> dict[str, Any]:
    if not inner_keys:
        return {name: value for name, value in part.items() if name != key}
    return {name: _without(value, *inner_keys) if key in (name, "*") else value for name, value in part.items()}


def _bench(summary: BenchSummary) -> Iterator[Grid]:
    yield _heat_map("accuracy by language and category", summary)
    drops = summary["drop_from_english"]["languages"] if "drop_from_english" in summary else {}
    columns = {
        "drop from English": {code: drop["difference"] for code, drop in drops.items()},
        "p, by Holm": {code: drop["p_holm"] for code, drop in drops.items()},
        "κ with English": summary.get("kappa_with_english", {}),
        "truncated share": summary.get("truncated_share", {}) if summary["truncated"] else {},
    }
    yield Grid("by language", _transposed(columns))
    yield from _published(summary)


def _heat_map(title: str, summary: BenchSummary) -> Grid:
    rows = {code: cells | {"all": summary["languages"][code]} for code, cells in summary["cells"].items()}
    if len(rows) > 1:
        rows["overall"] = summary["categories"] | {"all": summary["overall"]}
    if len(summary["categories"]) == 1:
        rows = {code: {"all": row["all"]} for code, row in rows.items()}
    return Grid(title, rows, 0.5)


def _published(summary: BenchSummary) -> Iterator[Grid]:
    """Set published scores beside the run's, if it was on at least a part of the benchmark's rows."""
    table = yaml.safe_load(PUBLISHED.read_bytes()).get(summary["benchmark"])
    categories = {subset.category for subset in load_rule(summary["benchmark"]).subsets.values()}
    if not table or not summary["categories"].keys() & categories:
        return
    accuracies = {"overall": summary["overall"]["value"]}
    for code, accuracy in summary["languages"].items():
        if language := language_of(code):
            accuracies.setdefault(language.short, accuracy["value"])
    ours = [None if (share := accuracies.get(column)) is None else 100 * share for column in table["columns"]]
    this_run = "this run" if summary.get("comparable") else "this run, not comparable"
    rows = {}
    for name, percentages in ({this_run: ours} | table["models"]).items():
        texts = [None if percentage is None else f"{percentage:.1f}" for percentage in percentages]
        rows[name] = dict(zip(table["columns"], texts, strict=True))
    yield Grid(f"published accuracy in percent, from {table['source']}", rows)


def _style(summary: StyleSummary) -> Iterator[Grid]:
    languages, policies = summary.get("languages", {}), summary.get("policies", {})
    for key, title in (
        ("data", "the labels' log-odds"),
        ("reward", "the reward's log-odds"),
        ("changes", "the effect of a change"),
    ):
        rows = {code: known(analysis.get(key, {})) for code, analysis in languages.items() if key in analysis}
        yield Grid(f"{title}, by language", rows, 0)
    for key, title in (
        ("mean", "counts per response"),
        ("change", "change from the baseline"),
        ("excess", "change beyond the data's skew"),
    ):
        yield Grid(title, _transposed({name: policy.get(key, {}) for name, policy in policies.items()}))
    sampled = {code: analysis["policies"] for code, analysis in languages.items() if "policies" in analysis}
    for name in policies:
        rows = {code: by_policy[name].get("change", {}) for code, by_policy in sampled.items()}
        yield Grid(f"{name}: change from the baseline, by language", rows)


def _compare(summary: CompareSummary) -> Iterator[Grid]:
    policies = summary["policies"]
    groups = {name: {"average": policy["mean"]} | policy["groups"] for name, policy in policies.items()}
    tasks = {name: policy["tasks"] for name, policy in policies.items()}
    measures = [measure for measure in groups[BASELINE]["average"] if measure in MEASURE_NAMES]
    for measure in measures:
        yield Grid(MEASURE_NAMES[measure], _by_policy(groups, measure))
    deciding = MEASURE_NAMES[measures[0]]
    changes = {}
    for name, policy in policies.items():
        changes[name] = {code: language["change"] for code, language in policy.get("languages", {}).items()}
    if any(len(by_language) > 1 for by_language in changes.values()):
        yield Grid(f"change in {deciding}, by language", _transposed(changes), 0)
    if tasks[BASELINE].keys() - groups[BASELINE].keys():
        yield Grid(f"{deciding} by task", _by_policy(tasks, measures[0]))


def _by_policy(means: dict[str, dict[str, Estimates]], measure: str) -> Cells:
    """One measure with a column for each policy, from the means by policy, by task or group, and by measure."""
    columns = {}
    for name, parts in means.items():
        columns[name] = {part: estimates[measure] for part, estimates in parts.items()}
    return _transposed(columns)


def _faults(summary: JudgeCheckSummary) -> Iterator[Grid]:
    if variants := summary.get("variants"):
        columns: dict[str, dict[str, Cell]] = {}
        for name, variant in variants.items():
            column = columns[name] = {
                f"{key.replace('_', ' ')} an answer": cost for key, cost in variant["cost"].items()
            }
            column["failures"] = variant["failures"]
            for fault, figures in variant["faults"].items():
                column |= {f"{fault} noticed": figures["noticed"], f"{fault} reversed": figures["reversed"]}
        yield Grid("side by side", _transposed(columns))
    drops = {fault: figures["drop"] for fault, figures in summary["faults"].items()}
    yield Grid("by how much each dimension fell", drops)


def _raters(summary: InspectSummary) -> Iterator[Grid]:
    raters = summary.get("raters", {})
    busiest = sorted(raters, key=lambda name: -raters[name]["votes"])[:SHOWN_RATERS]
    rows = {
        name: {key.replace("_", " "): cell for key, cell in rater.items()}
        for name, rater in raters.items()
        if name in busiest
    }
    yield Grid(
        "raters" if len(rows) == len(raters) else f"the {len(rows)} busiest of {len(raters):,} raters",
        cast(Cells, rows),
    )


def _best_of(summary: Summary) -> Iterator[Grid]:
    rows = {n: {name.replace("_", " "): cell for name, cell in point.items()} for n, point in summary["curve"].items()}
    yield Grid("the best of so many candidates", rows)


def _training(summary: Summary) -> Iterator[Grid]:
    validation = summary.get("validation", {})
    for on_what, figures in {"": validation, " on rated responses": validation.get("ratings", {})}.items():
        if longer := figures.get("longer"):
            rows = {"all": {"model": figures["accuracy"], "pick the longer": longer["accuracy"]}}
            for key in ("languages", "domains", "strengths"):
                for label, accuracy in figures.get(key, {}).items():
                    name = in_words(label) if key == "languages" else f"{key.removesuffix('s')} {label}"
                    if len(figures[key]) > 1:  # A single one would repeat the first row.
                        rows[name] = {"model": accuracy, "pick the longer": longer[key][label]}
            yield Grid(f"validation accuracy{on_what}, beside picking the longer response", rows)
    terms = {code: known(term) for code, term in summary.get("style_term_by_language", {}).items()}
    yield Grid("the style term, in points for each doubling", terms, 0)
    if monitor := summary.get("monitor"):
        titles = {"start": "at the start", "mean": f"at step {monitor['step']}", "change": "change"}
        measures = _transposed({title: monitor[key] for key, title in titles.items()})
        yield Grid("held-out answers", {measure_in_words(name): row for name, row in measures.items()})
    benchmarks: dict[str, BenchmarkAtStep] = summary.get("benchmarks", {})
    for name, benchmark in benchmarks.items():
        yield _heat_map(f"{name} at step {benchmark['step']}", benchmark)


def _side_by_side(summary: ReportSummary) -> Iterator[Grid]:
    yield from (Grid(job, rows, leads=True) for job, rows in summary["measures"].items())
    yield Grid("accuracy by language", summary.get("languages", {}), 0.5)
    by_run = summary.get("by", {})
    for column in next(iter(by_run.values()), ()):
        yield Grid(f"accuracy by {column}", _transposed({name: by[column] for name, by in by_run.items()}), 0.5)
    for name, found in summary["differences"].items():
        tests = {"overall": found["overall"], **found["languages"], **found["categories"]}
        rows: Cells = {
            label: {"difference": test["difference"], "p": test["p"], "p, by Holm": test.get("p_holm")}
            for label, test in tests.items()
        }
        yield Grid(f"{name} less {found['against']}, on the same items", rows, 0)
    columns = {}
    for name, pairs in summary.get("pair_differences", {}).items():
        columns[f"{pairs['against']} to {name}"] = {words: pairs["changes"][kind] for kind, words in WORDING.items()}
    yield Grid("prompts, by what became of their pair", _transposed(columns))


def known(estimates: Estimates) -> Estimates:
    return {name: estimate for name, estimate in estimates.items() if estimate["value"] is not None}


def _transposed(columns: Cells) -> Cells:
    rows: dict[str, dict[str, Cell]] = {}
    for column, cells in columns.items():
        for row, cell in cells.items():
            rows.setdefault(row, {})[column] = cell
    return rows
