"""The `report` job: several runs side by side, with the differences between their benchmarks and pairs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from ..core.config import Fingerprint, JobConfig
from ..core.errors import UserError
from ..core.files import digest, file_fingerprint, read_jsonl, write_jsonl
from ..core.job import MODULES, Findings, Job, Summary
from ..core.run_folder import RunFolder
from ..data.cases import CASES_FILE
from ..data.sources import Names
from ..stats.intervals import rate
from ..stats.significance import LEVEL
from ..stats.wording import counted, listed, points
from .benchmarks.accuracy import beyond_chance, by_columns, check_columns
from .benchmarks.differences import paired_differences
from .benchmarks.disagreements import DISAGREEMENTS_FILE, Scored, as_cases, disagreements
from .benchmarks.records import Item
from .benchmarks.results import Results
from .benchmarks.rules import load_rule
from .findings import findings as findings_of
from .findings import stages_of
from .pages.changed_pairs import CHANGED_PAIRS_FILE, WORDING, Match, PairAt, index_pairs, match_pairs
from .summaries import (
    BenchSummary,
    DifferencesFromRun,
    Estimates,
    PairDifferences,
    ReportSummary,
    SideBySide,
    is_bench,
    is_loop,
    is_pairs,
    is_report,
)
from .sweeps import named_by_values, runs_of_sweep
from .unfinished import summary_so_far


def _record(path: str) -> dict[str, Any]:
    """Read a run's record, and refuse a run that a report cannot show."""
    record = RunFolder(Path(path).expanduser()).record()
    if record is None:
        raise UserError(f"{path} is not a run's folder, nor a sweep's")
    if record["job"] not in MODULES:
        raise UserError(f"{path} is a run of `{record['job']}`, a job that this prefloop lacks. Upgrade to show it")
    if record["job"] == JOB.name:
        raise UserError(f"{path} is itself a report. Give the runs that it shows")
    return record


def _fingerprint(path: str) -> str:
    record, folder = _record(path), Path(path).expanduser()
    if record["status"] != "finished":
        return f"{record['started']} {digest(summary_so_far(folder))}"
    return f"{record['started']} {file_fingerprint(folder / 'summary.json')}"


def _with_sweeps(runs: dict[str, Any]) -> dict[str, Any]:
    """Put a sweep's runs in the place of its folder."""
    named = {}
    for name, path in runs.items():
        swept = named_by_values(runs_of_sweep(Path(str(path)).expanduser()))
        prefix = f"{name}: " if len(runs) > 1 else ""
        named |= {prefix + values: folder for values, folder in swept.items()} or {name: path}
    return named


class ReportConfig(JobConfig):
    runs: Annotated[dict[str, str], Fingerprint(_fingerprint)] = Field(min_length=1)
    """Runs, loops or a sweep's folder, as runs=[runs/a,runs/b] or runs.NAME=FOLDER. The first is the baseline."""
    group_by: Names = []
    """Columns of the benchmarks' data, for each value of which there is an accuracy."""

    @field_validator("runs", mode="before")
    @classmethod
    def _named(cls, runs: Any) -> Any:
        """Name each run of a list by its folder's name, or by its whole path where names repeat."""
        if not isinstance(runs := [runs] if isinstance(runs, str | Path) else runs, list):
            return _with_sweeps(runs) if isinstance(runs, dict) else runs
        paths = list(map(str, runs))
        if len(set(paths)) < len(paths):
            raise ValueError("names a run twice")
        names = [Path(path.removeprefix("stage:")).name for path in paths]
        return _with_sweeps(dict(zip(names if len(set(names) - {""}) == len(paths) else paths, paths, strict=True)))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"order": list(self.runs)}


class _Run(NamedTuple):
    """A run that the report shows, or a stage of a loop."""

    name: str
    stage: str | None
    job: str
    folder: Path
    summary: Summary


class _BenchRun(NamedTuple):
    name: str
    stage: str | None
    folder: Path
    summary: BenchSummary
    data: dict[str, Any]
    """The part of its identity that says which rows it read."""


def report(config: ReportConfig, run: RunFolder) -> ReportSummary:
    for name in (DISAGREEMENTS_FILE, CASES_FILE, CHANGED_PAIRS_FILE):  # Those of an earlier report in this folder.
        (run.path / name).unlink(missing_ok=True)
    runs = [shown for name, path in config.runs.items() for shown in _runs_in(name, Path(path).expanduser().resolve())]
    side_by_side = _side_by_side(runs)
    benches = [
        _BenchRun(name, stage, folder, summary, _data_identity(folder))
        for name, stage, _, folder, summary in runs
        if is_bench(summary)
    ]
    differences, sentences = {}, []
    if config.group_by:
        side_by_side["by"] = _by_columns(benches, config.group_by)
        ungrouped = [bench.name for bench in benches if bench.name not in side_by_side["by"]]
        sentences += [f"{name} has not recorded its columns, and is not grouped." for name in ungrouped]
    for place, bench in enumerate(benches):
        earlier = [other for other in benches[:place] if _graded_alike(bench.summary, other.summary)]
        if nearest := _against_nearest(bench, earlier):
            other, differences[bench.name] = nearest
            sentences += _sentences(bench, other, differences[bench.name])
            ours, theirs = (Scored(one.name, one.folder, _items(one.folder)) for one in (bench, other))
            lines = disagreements(ours, theirs, load_rule(bench.summary["benchmark"]))
            run.append(DISAGREEMENTS_FILE, lines)
            run.append(CASES_FILE, list(map(dict, as_cases(lines))))
            sentences += _on_disagreements(bench.name, other.name, lines)
        elif earlier:
            sentences.append(f"{bench.name} has no difference, since no earlier run has its rows or their `id`s.")
    summary: ReportSummary = {**side_by_side, "differences": differences, "findings": sentences}
    if len(paired := [shown for shown in runs if is_pairs(shown.summary)]) > 1:
        summary["pair_differences"] = _pair_differences(paired, run)
        sentences += [_on_pairs(shown.name, summary["pair_differences"].get(shown.name)) for shown in paired[1:]]
    return summary


def findings(summary: ReportSummary) -> Findings:
    for name, found in summary["differences"].items():
        yield f"accuracy, {name} less {found['against']}", found["overall"]["difference"]
    for name, pairs in summary.get("pair_differences", {}).items():
        yield f"pairs that differ, {name} from {pairs['against']}", pairs["differing"]


def _runs_in(name: str, folder: Path) -> Iterator[_Run]:
    """The run in a folder, or the stages of a loop without its reports."""
    job, summary = _record(str(folder))["job"], summary_so_far(folder)
    if not is_loop(summary):
        yield _Run(name, None, job, folder, summary)
        return
    for stage, stage_job, stage_summary in stages_of(summary):
        if not is_report(stage_summary):
            yield _Run(f"{name}/{stage}", stage, stage_job, folder / stage, stage_summary)


def _side_by_side(runs: list[_Run]) -> SideBySide:
    """Gather the runs' headline estimates by job, and their accuracies by language."""
    gathered: SideBySide = {"runs": {}, "measures": {}}
    for run in runs:
        gathered["runs"][run.name] = {"job": run.job, "folder": str(run.folder)}
        for _, measure, estimate in findings_of(run.name, run.job, run.summary):
            gathered["measures"].setdefault(run.job, {}).setdefault(measure, {})[run.name] = estimate
        accuracies = run.summary if is_bench(run.summary) else run.summary.get("validation", {})
        for code, accuracy in accuracies.get("languages", {}).items():
            gathered.setdefault("languages", {}).setdefault(code, {})[run.name] = accuracy
    return gathered


def _by_columns(benches: list[_BenchRun], columns: Sequence[str]) -> dict[str, dict[str, Estimates]]:
    """For each run that has recorded its rows' columns, the accuracy for each of their values."""
    recorded = [bench for bench in benches if "columns" in _items(bench.folder)[0]]
    if not recorded:
        raise UserError("none of the runs is a `bench` run that has recorded its rows' columns", key="group_by")
    one_for_each_data = {digest(bench.data): bench for bench in recorded}.values()
    check_columns([item for bench in one_for_each_data for item in _items(bench.folder)], columns)
    return {
        bench.name: by_columns(Results(_items(bench.folder), load_rule(bench.summary["benchmark"])), columns)
        for bench in recorded
    }


def _graded_alike(a: BenchSummary, b: BenchSummary) -> bool:
    return a["benchmark"] == b["benchmark"] and a.get("grader") == b.get("grader")


def _against_nearest(bench: _BenchRun, earlier: list[_BenchRun]) -> tuple[_BenchRun, DifferencesFromRun] | None:
    """Compare a run with an earlier one that shares items with it: if possible the same stage, then the same rows."""
    rule = load_rule(bench.summary["benchmark"])
    for other in sorted(earlier, key=lambda other: (other.stage != bench.stage, other.data != bench.data)):
        have_ids = bench.summary.get("has_ids", True) and other.summary.get(
            "has_ids", True
        )  # Some stored runs lack it.
        can_match = other.data == bench.data or have_ids
        if can_match and (found := paired_differences(_items(bench.folder), _items(other.folder), rule)):
            return other, {"against": other.name, **found}
    return None


def _data_identity(folder: Path) -> dict[str, Any]:
    return {key: value for key, value in _record(str(folder))["identity"].items() if key.startswith("data.")}


def _items(folder: Path) -> list[Item]:
    """Read a run's items. Where it has not recorded subsets and clusters, its categories and ids stand for them."""
    if not (folder / "items.jsonl").is_file():
        raise UserError(f"{folder} has lost its items.jsonl", key="runs")
    return [
        {"subset": item["category"], "cluster": str(item["id"])} | item for item in read_jsonl(folder / "items.jsonl")
    ]


def _sentences(bench: _BenchRun, other: _BenchRun, found: DifferencesFromRun) -> Iterator[str]:
    overall = found["overall"]
    verdict = "beyond chance" if overall["p"] < LEVEL else "which may be chance"
    yield (
        f"From {other.name} to {bench.name}, accuracy changes by {points(overall['difference'])} "
        f"on the {found['matched']:,} items that both scored, {verdict}."
    )
    for word, sign in {"better": 1, "worse": -1}.items():
        if len(found["languages"]) > 1 and (names := beyond_chance(found["languages"], sign)):
            yield f"{bench.name} is {word}, beyond chance, in {names} points."
    if not found["weighted"]:
        yield f"Neither {bench.name} nor {other.name} recorded its subsets, so these differences lack their weights."
    if bench.data != other.data:
        yield (
            f"{bench.name} and {other.name} read different rows, which were matched by language, category and id. "
            "That suits two translations or two parts of one benchmark, and nothing else."
        )


def _on_disagreements(name: str, other: str, lines: list[dict[str, Any]]) -> Iterator[str]:
    if lines:
        right = sum(line["right"] == name for line in lines)
        yield (
            f"They disagree on {counted(len(lines), 'items')}, of which {name} gets {right:,} right and {other} "
            f"{len(lines) - right:,}. All are in {DISAGREEMENTS_FILE}."
        )


def _pair_differences(runs: list[_Run], report_folder: RunFolder) -> dict[str, PairDifferences]:
    """Compare each run's pairs with those of an earlier one, and write changed_pairs.jsonl."""
    pairs = {run.name: index_pairs(run.folder) for run in runs}
    matched: dict[tuple[str, str], list[Match]] = {}
    for place, run in enumerate(runs):
        if other := _with_shared_prompts(run, runs[:place], pairs):
            matched[run.name, other.name] = match_pairs(pairs[other.name], pairs[run.name])

    def rows() -> Iterator[dict[str, Any]]:
        for (name, against), matches in matched.items():
            changed = (match for match in matches if match.change != "same")
            yield from ({"run": name, "against": against} | match.to_row() for match in changed)

    write_jsonl(report_folder.path / CHANGED_PAIRS_FILE, rows())
    differences: dict[str, PairDifferences] = {}
    for (name, against), matches in matched.items():
        counts = Counter(match.change for match in matches)
        prompts = [next(filter(None, match)).prompt for match in matches]
        differences[name] = {
            "against": against,
            "prompts": len(matches),
            "changes": {change: counts[change] for change in WORDING},
            "differing": rate([match.change != "same" for match in matches], prompts),
        }
    return differences


def _with_shared_prompts(run: _Run, earlier: list[_Run], pairs: dict[str, list[PairAt]]) -> _Run | None:
    """The first earlier run that has a pair for one of this run's prompts, if possible of the same stage."""
    prompts = {pair.prompt for pair in pairs[run.name]}
    nearest_first = sorted(earlier, key=lambda other: other.stage != run.stage)
    return next((other for other in nearest_first if any(pair.prompt in prompts for pair in pairs[other.name])), None)


def _on_pairs(name: str, found: PairDifferences | None) -> str:
    if not found:
        return f"The pairs of {name} are not compared, since no earlier run has a pair for any of their prompts."
    changes, against = found["changes"], found["against"]
    kinds = [f"{changes[kind]:,} with {words}" for kind, words in WORDING.items() if changes[kind] and kind != "same"]
    if not kinds:
        return f"{name} has the same {counted(found['prompts'], 'pairs')} as {against}."
    differing = f"{found['prompts'] - changes['same']:,} of {counted(found['prompts'], 'prompts')}"
    return f"From {against} to {name}, the pair differs for {differing}: {listed(kinds)}."


INTRODUCTION = "The runs beside one another. Holm's correction is across languages, and again across categories."
JOB = Job("report", ReportConfig, report, findings, only_shows_runs=True, introduction=INTRODUCTION)
