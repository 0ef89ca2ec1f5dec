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
from .comparison import BASELINE
from .findings import COMPARED, caveats, findings, interval, is_estimate, number
from .pairs_view import EXAMPLES, PairsView, read_pairs
from .plots import distributions, training_curves

INTRODUCTIONS = {
    "inspect": "What the data set holds. Each duplicate, contradiction and leak is a line of problems.jsonl.",
    "questions": "Questions and answers that an LLM wrote on each document.",
    "sft": "Supervised fine-tuning. The loss is the cross-entropy of a response token.",
    "rm": "A scalar reward model. Accuracy is the share of pairs whose chosen response scores strictly higher.",
    "genrm": (
        "A generative reward model. Its format reward is 1 for a finished reply with a verdict, and its accuracy "
        "reward is half for the right side and half for nearness to the label. Validation asks in both orders."
    ),
    "export": "The model is in the folder model/, whole.",
    "score": "A reward applied to each response.",
    "pairs": "Candidates for each prompt are scored, and the best is paired with the worst.",
    "dpo": "DPO. A margin is β times the difference of the chosen and the rejected response's log π/π_ref.",
    "ppo": "PPO. The reward is that of the training rollouts, whose prompts differ from step to step.",
    "bench": "The share of pairs whose chosen response scores strictly higher. The line marks chance.",
    "judge_check": (
        "Each fault is planted in a good answer. It is noticed when its dimension scores strictly lower than before, "
        "and reversed when it scores higher. A judge that only adds noise does the one as often as the other."
    ),
    "compare": (
        "Ratings, F1 and ROUGE-L against the reference answers, from 0 to 100. The average weighs groups alike, and "
        "the tasks of a group. Changes and win rates are against the baseline on the same prompts. A tie is half a win."
    ),
    "style": (
        "For the data and the reward: log-odds of winning for each standard deviation of a feature, the other features "
        "held fixed. These are associations, not causes. For policies: counts per response, and their change from the "
        "baseline on the same prompts."
    ),
}
NOT_SHARES = {"mean", "gain_over_longer", "log_loss"}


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
    grids = dict(_take_grids(job, summary))
    pairs = read_pairs(folder, summary["pairs"]) if job == "pairs" else PairsView()
    return {
        "name": name,
        "job": job,
        "introduction": INTRODUCTIONS[job],
        "counts": dict(_counts(summary)),
        "tables": list(_tables(job, summary)),
        "grids": grids,
        "curves": training_curves(read_jsonl(folder / "metrics.jsonl")),
        "distributions": distributions(pairs.dimensions),
        "pairs": pairs.examples,
        "questions": read_jsonl(folder / "prompts.jsonl", EXAMPLES),
        "config": (folder / "config.yaml").read_text(encoding="utf-8"),
    }


def _take_grids(job: str, summary: dict[str, Any]) -> Iterator[tuple[str, dict[str, dict[str, Estimate]]]]:
    """The estimates that read best in rows and columns, by title. They are taken out of the summary."""
    cells = summary.pop("cells", {})
    if any(len(row) > 1 for row in cells.values()):
        yield "by language and category", cells
    if longer := summary.get("validation", {}).pop("longer", None):
        own = summary["validation"]
        rows = {"all": {"model": own["accuracy"], "pick the longer": longer["accuracy"]}} | {
            f"{key.removesuffix('s')} {label}": {"model": estimate, "pick the longer": longer[key][label]}
            for key in ("languages", "domains", "strengths")
            for label, estimate in own[key].items()
        }
        yield "validation accuracy, beside picking the longer response", rows
    if job == "judge_check":
        yield "by how much each dimension fell", {fault: own.pop("drop") for fault, own in summary["faults"].items()}
    if job != "compare":
        return
    policies = summary["policies"]
    parts = {name: {"average": own.pop("mean")} | own.pop("groups") for name, own in policies.items()}
    tasks = {name: own.pop("tasks") for name, own in policies.items()}
    measures = [measure for measure in COMPARED if measure in parts[BASELINE]["average"]]

    def grid(by_policy: dict[str, Any], measure: str) -> dict[str, dict[str, Estimate]]:
        return {row: {name: own[row][measure] for name, own in by_policy.items()} for row in by_policy[BASELINE]}

    yield from ((COMPARED[measure], grid(parts, measure)) for measure in measures)
    if tasks[BASELINE].keys() - parts[BASELINE].keys():
        yield f"{COMPARED[measures[0]]} by task", grid(tasks, measures[0])


def _counts(node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, int | float):
            yield _title((*path, key)), value
        elif isinstance(value, dict) and not is_estimate(value):
            yield from _counts(value, (*path, key))


def _tables(job: str, node: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[Table]:
    if rows := {key: value for key, value in node.items() if is_estimate(value)}:
        yield Table(_title(path) or "result", rows, _mark(job, path, rows))
    for key, value in node.items():
        if isinstance(value, dict) and not is_estimate(value):
            yield from _tables(job, value, (*path, key))


def _mark(job: str, path: tuple[str, ...], rows: dict[str, Estimate]) -> float | None:
    if path[-1:] == ("style",) or (job == "style" and len(path) == 1):
        return 0
    sft = job == "sft" or "warm_start" in path
    shares = job in ("bench", "inspect") or ({"validation", "calibration"} & set(path) and not sft)
    return 0.5 if shares and not rows.keys() & NOT_SHARES else None


def _title(path: tuple[str, ...]) -> str:
    return " › ".join(path).replace("_", " ")
