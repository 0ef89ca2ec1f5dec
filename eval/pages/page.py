"""A run's report.html: one page that needs no other file and no network."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template
from matplotlib.figure import Figure

from ...core.files import read_jsonl, replacing
from ...core.job import Summary, load_job
from ...core.run_folder import REPORT_FILE, RunFolder
from ...data.cases import CASES_FILE, Case
from ...data.text.language_names import in_words
from ...data.turns import as_text
from ...models.chat.display import visible
from ..benchmarks.records import Mistake
from ..comparing.records import EXAMPLES_FILE, Example
from ..findings import caveats, findings, interval, is_estimate, number, says_nothing, stages_of
from ..summaries import SHOWN_ROWS_FILE, ReportedRun, ShownRow, is_loop, is_report, is_unfinished
from ..unfinished import summary_so_far
from ..verdicts import faults
from . import plots
from .answer import answer
from .changed_pairs import ChangedPairs, sample_changes
from .grids import Grid, grids, rounds_side_by_side
from .pairs_view import EXAMPLES, read_pairs
from .responses_view import SampledResponses, sample_responses
from .tables import Table, counts, tables
from .wording import Wording

_DRAWING = Lock()  # A loop and its stage each keep a page current, and matplotlib's settings are global.


class _Shown(NamedTuple):
    name: str
    job: str
    folder: Path


@dataclass(frozen=True)
class Section:
    """What the page shows of one run."""

    name: str
    job: str
    introduction: str
    wording: Wording
    sentences: list[str]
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

    @property
    def nothing(self) -> list[str]:
        """The names of the counts and figures that the page folds away."""
        names = [name for name, count in self.counts.items() if not count]
        for table in self.tables:
            empty = [name for name, estimate in table.rows.items() if says_nothing(estimate)]
            names += [f"{table.title}: {self.wording.path((name,))}" for name in empty]
        return names + [f"{grid.title}: {self.wording.label(name)}" for grid in self.grids for name in grid.empty_rows]

    @classmethod
    def of(cls, name: str, job: str, folder: Path, summary: Summary) -> "Section":
        record, pairs, config = load_job(job), read_pairs(folder, summary), folder / "config.yaml"
        folders = {run: Path(shown["folder"]) for run, shown in _reported_runs(summary).items()} or {name: folder}
        logs = {run: rows for run, path in folders.items() if (rows := plots.thinned_log(path))}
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
            wording=Wording(summary),
            sentences=summary.get("findings", []),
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
            config=config.read_text(encoding="utf-8", errors="replace") if config.is_file() else "",
        )


def write_page(run: RunFolder, job: str, summary: Summary | None = None) -> None:
    """Write report.html. Without a `summary`, it shows the run as far as its folder says that it has come."""
    with _DRAWING, replacing(run.path / REPORT_FILE) as partial, partial.open("w", encoding="utf-8") as stream:
        stream.writelines(page_parts(run, job, summary_so_far(run.path) if summary is None else summary))


def page_parts(run: RunFolder, job: str, summary: Summary) -> Iterator[str]:
    """The page's text. It has a section for the run or for each stage of a loop, and for each run in a report.

    Each section is read and drawn when its turn comes, so that memory does not grow with their number.
    """
    runs = [_Shown(job, job, run.path)]
    if is_loop(summary):
        runs = [_Shown(name, stage_job, run.path / name) for name, stage_job, _ in stages_of(summary)]
    runs += [_Shown(name, shown["job"], Path(shown["folder"])) for name, shown in _reported_runs(summary).items()]
    summaries = summary.get("stages") or {job: summary}

    def section(shown: _Shown) -> Section:
        is_ours = shown.folder in (run.path, run.path / shown.name) and shown.name in summaries
        return Section.of(*shown, summaries[shown.name] if is_ours else summary_so_far(shown.folder))

    opening = answer(job, run.path, summary)
    for shown in runs[1:] if _reported_runs(summary) else ():
        opening.wrong.extend(_wrong_in(shown))
    concluding = list(summary.get("conclusions", ()))
    return _template().generate(
        job=job,
        folder=run.path.resolve().name,
        answer=opening,
        is_running=summary.get("unfinished", {}).get("status") == "running",
        is_loop=is_loop(summary),
        opening_examples=[read_jsonl(run.path / name / EXAMPLES_FILE) for name in concluding],
        concluding=concluding,
        findings=[] if _reported_runs(summary) else findings(job, job, summary),
        rounds=summary.get("rounds", []),
        rounds_grid=rounds_side_by_side(summary),
        sections=map(section, runs),
    )


def _wrong_in(shown: _Shown) -> list[str]:
    summary = summary_so_far(shown.folder)
    state = [f"has not finished ({summary['unfinished']['status']})"] if is_unfinished(summary) else []
    return [f"{shown.name}: {line}" for line in (*state, *faults(summary))] + caveats(shown.name, shown.job, summary)


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "interval": interval, "as_text": as_text, "data_url": _data_url}
    environment.filters |= {"visible": visible, "language": in_words}
    environment.tests |= {"estimate": is_estimate, "empty_figure": says_nothing}
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8"))


def _reported_runs(summary: Summary) -> dict[str, ReportedRun]:
    return summary["runs"] if is_report(summary) else {}


def _data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.as_image(figure, "svg")).decode()
