"""The `report` job: several finished runs side by side, with paired differences between their benchmarks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator

from ..core.config import Fingerprint, JobConfig
from ..core.errors import UserError
from ..core.files import file_fingerprint, read_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..data.sources import Names
from ..stats.significance import LEVEL
from .benchmarks.accuracy import beyond_chance, by_columns, check_columns
from .benchmarks.differences import paired_differences
from .benchmarks.records import Item
from .benchmarks.results import Results
from .benchmarks.rules import load_rule
from .findings import findings
from .wording import points


def _finished(path: str) -> dict[str, Any]:
    record = RunFolder(Path(path).expanduser()).record()
    if record is None or record["status"] != "finished":
        raise UserError(f"{path} is " + (f"a run that is {record['status']}" if record else "not a run's folder"))
    if record["job"] == "report":
        raise UserError(f"{path} is itself a report. Give the runs that it shows")
    return record


def _fingerprint(path: str) -> str:
    return f"{_finished(path)['started']} {file_fingerprint(Path(path) / 'summary.json')}"


class ReportConfig(JobConfig):
    runs: Annotated[dict[str, str], Fingerprint(_fingerprint)] = Field(min_length=1)
    """Finished runs or loops, as runs=[runs/a,runs/b] or runs.NAME=FOLDER. The first is the baseline."""
    group_by: Names = []
    """Columns of the benchmarks' data, for each value of which there is an accuracy."""

    @field_validator("runs", mode="before")
    @classmethod
    def _named(cls, runs: Any) -> Any:
        """Each by its folder's name, or by its whole path where names repeat."""
        if not isinstance(runs := [runs] if isinstance(runs, str | Path) else runs, list):
            return runs
        paths = list(map(str, runs))
        if len(set(paths)) < len(paths):
            raise ValueError("names a run twice")
        names = [Path(path.removeprefix("stage:")).name for path in paths]
        return dict(zip(names if len(set(names) - {""}) == len(paths) else paths, paths, strict=True))

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"order": list(self.runs)}


class Shown(NamedTuple):
    name: str
    stage: str | None
    job: str
    folder: Path
    summary: dict[str, Any]


def report(config: ReportConfig, run: RunFolder) -> dict[str, Any]:
    shown = [own for name, path in config.runs.items() for own in _stages(name, Path(path).expanduser().resolve())]
    summary: dict[str, Any] = {"runs": {own.name: {"job": own.job, "folder": str(own.folder)} for own in shown}}
    measures = summary["measures"] = {}
    for own in shown:
        for _, measure, estimate in findings(own.name, own.job, own.summary):
            measures.setdefault(own.job, {}).setdefault(measure, {})[own.name] = estimate
        accuracy = own.summary if own.job == "bench" else own.summary.get("validation", {})
        for code, estimate in accuracy.get("languages", {}).items():
            summary.setdefault("languages", {}).setdefault(code, {})[own.name] = estimate

    benches = [own for own in shown if own.job == "bench"]
    items = {own.name: _items(own.folder) for own in benches}
    differences, sentences = {}, []
    if config.group_by:
        recorded = [own for own in benches if "columns" in items[own.name][0]]
        if not recorded:
            raise UserError("none of the runs is a `bench` run that has recorded its rows' columns", key="group_by")
        check_columns([item for own in recorded for item in items[own.name]], config.group_by)
        results = {own.name: Results(items[own.name], load_rule(own.summary["benchmark"])) for own in recorded}
        summary["by"] = {name: by_columns(own, config.group_by) for name, own in results.items()}
        sentences += [
            f"{name} has not recorded its columns, and is not grouped." for name in items if name not in results
        ]
    for place, own in enumerate(benches):
        earlier = [
            other
            for other in benches[:place]
            if all(other.summary.get(key) == own.summary.get(key) for key in ("benchmark", "grader"))
        ]
        for other in sorted(earlier, key=lambda other: (other.stage != own.stage, _rows(other) != _rows(own))):
            can_match = _rows(other) == _rows(own) or all(run.summary.get("has_ids", True) for run in (own, other))
            rule = load_rule(own.summary["benchmark"])
            if can_match and (found := paired_differences(items[own.name], items[other.name], rule)):
                differences[own.name] = {"against": other.name} | found
                sentences += _sentences(own, other, found)
                break
        if earlier and own.name not in differences:
            sentences.append(f"{own.name} has no difference, since no earlier run has its rows or their `id`s.")
    return summary | {"differences": differences, "findings": sentences}


def _rows(run: Shown) -> dict[str, Any]:
    return {key: value for key, value in _finished(str(run.folder))["identity"].items() if key.startswith("data.")}


def _stages(name: str, folder: Path) -> Iterator[Shown]:
    job, summary = _finished(str(folder))["job"], RunFolder(folder).summary()
    if job != "loop":
        yield Shown(name, None, job, folder, summary)
    for stage, own in summary.get("jobs", {}).items():
        if own != "report":
            yield Shown(f"{name}/{stage}", stage, own, folder / stage, summary["stages"][stage])


def _items(folder: Path) -> list[Item]:
    """Where a run has not recorded subsets and clusters, its categories and ids stand for them."""
    if not (folder / "items.jsonl").is_file():
        raise UserError(f"{folder} has lost its items.jsonl", key="runs")
    return [
        {"subset": item["category"], "cluster": str(item["id"])} | item for item in read_jsonl(folder / "items.jsonl")
    ]


def _sentences(own: Shown, other: Shown, found: dict[str, Any]) -> Iterator[str]:
    overall = found["overall"]
    verdict = "beyond chance" if overall["p"] < LEVEL else "which may be chance"
    yield (
        f"From {other.name} to {own.name}, accuracy changes by {points(overall['difference'])} "
        f"on the {found['matched']:,} items that both scored, {verdict}."
    )
    for word, sign in {"better": 1, "worse": -1}.items():
        if len(found["languages"]) > 1 and (names := beyond_chance(found["languages"], sign)):
            yield f"{own.name} is {word}, beyond chance, in {names} points."
    if not found["weighted"]:
        yield f"Neither {own.name} nor {other.name} recorded its subsets, so these differences lack their weights."
    if _rows(own) != _rows(other):
        yield (
            f"{own.name} and {other.name} read different rows, which were matched by language, category and id. "
            "That suits two translations or two parts of one benchmark, and nothing else."
        )


JOB = Job("report", ReportConfig, report)
