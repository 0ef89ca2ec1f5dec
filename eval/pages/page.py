"""A run's report.html: one page that needs no other file and no network."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from ...core.files import read_jsonl
from ...core.job import Summary, load_job
from ...core.run_folder import RunFolder
from ...data.cases import CASES_FILE, Case
from ...data.turns import as_text
from ...models.chat.display import visible
from ..benchmarks.records import Mistake
from ..comparing.records import EXAMPLES_FILE, Example
from ..findings import caveats, conclusions, findings, interval, is_estimate, number, sentences, stages_of
from ..summaries import SHOWN_ROWS_FILE, ReportedRun, ShownRow, is_loop, is_report
from . import plots
from .changed_pairs import ChangedPairs, sample_changes
from .grids import Grid, grids, rounds_side_by_side
from .pairs_view import EXAMPLES, read_pairs
from .responses_view import SampledResponses, sample_responses
from .tables import Table, counts, tables


@dataclass(frozen=True)
class Section:
    """What the page shows of one run."""

    name: str
    job: str
    introduction: str
    counts: dict[str, float]
    grids: list[Grid]
    tables: list[Table]
    figures: dict[str, Figure]
    worst: list[Mistake]
    cases: list[Case]
    pairs: list[dict[str, Any]]
    changed_pairs: list[ChangedPairs]
    questions: list[dict[str, Any]]
    responses: list[SampledResponses]
    examples: list[Example]
    shown_rows: list[ShownRow]
    config: str

    @classmethod
    def of(cls, name: str, job: str, folder: Path) -> "Section":
        summary, record = RunFolder(folder).summary(), load_job(job)
        pairs = read_pairs(folder, summary)
        folders = {run: Path(shown["folder"]) for run, shown in _reported_runs(summary).items()} or {name: folder}
        logs = {run: rows for run, path in folders.items() if (rows := read_jsonl(path / "metrics.jsonl"))}
        figures = {
            "training curves": plots.training_curves(logs),
            "held-out curves": plots.monitor_curves(logs),
            "scores by dimension": plots.distributions(pairs.dimensions),
            "style": plots.style_chain(summary),
            "best of n": plots.best_of_curves(summary),
        }
        return cls(
            name=name,
            job=job,
            introduction=record.introduction,
            counts=counts(summary),
            grids=grids(summary),
            tables=tables(summary, record.validates_by_loss),
            figures={title: figure for title, figure in figures.items() if figure},
            worst=read_jsonl(folder / "worst.jsonl"),
            pairs=pairs.examples,
            changed_pairs=sample_changes(folder, summary),
            questions=read_jsonl(folder / "prompts.jsonl", EXAMPLES),
            responses=sample_responses(folder, summary) if record.aligns_policy else [],
            cases=read_jsonl(folder / CASES_FILE),
            examples=read_jsonl(folder / EXAMPLES_FILE),
            shown_rows=read_jsonl(folder / SHOWN_ROWS_FILE),
            config=(folder / "config.yaml").read_text(encoding="utf-8"),
        )


def page(run: RunFolder, job: str) -> str:
    """Render a run's page. It has a section for the run or for each stage of a loop, and for each run in a report."""
    summary = run.summary()
    if is_loop(summary):
        sections = [Section.of(name, stage_job, run.path / name) for name, stage_job, _ in stages_of(summary)]
    else:
        sections = [Section.of(job, job, run.path)]
    said, warned = sentences(job, job, summary), caveats(job, job, summary)
    for name, shown in _reported_runs(summary).items():
        folder = Path(shown["folder"])
        sections.append(Section.of(name, shown["job"], folder))
        shown_summary = RunFolder(folder).summary()
        said |= sentences(name, shown["job"], shown_summary)
        warned += caveats(name, shown["job"], shown_summary)
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "interval": interval, "as_text": as_text, "data_url": _data_url}
    environment.filters["visible"] = visible
    environment.tests["estimate"] = is_estimate
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        job=job,
        folder=run.path.resolve().name,
        conclusions=conclusions(summary),
        concluding=summary.get("conclusions", {}),
        sentences=said,
        findings=findings(job, job, summary),
        caveats=warned,
        rounds=summary.get("rounds", []),
        rounds_grid=rounds_side_by_side(summary),
        sections=sections,
    )


def _reported_runs(summary: Summary) -> dict[str, ReportedRun]:
    return summary["runs"] if is_report(summary) else {}


def _data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.as_image(figure, "svg")).decode()
