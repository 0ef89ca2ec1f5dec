"""A run's report.html: one page that needs no other file and no network."""

import base64
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from ...core.files import read_jsonl
from ...core.run_folder import RunFolder
from ...data.records import as_text
from ..findings import ALIGNING, caveats, findings, interval, is_estimate, number, sentences
from . import plots
from .pairs_view import EXAMPLES, PairsView, read_pairs
from .responses_view import sample_responses
from .tables import Grid, Table, counts, rounds_side_by_side, tables, take_grids

ON_POLICY = (
    "The quarters' figures are of the training rollouts, whose prompts differ from step to step. KL is in nats for a "
    "whole response, and entropy for a token."
)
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
    "ppo": f"PPO. {ON_POLICY}",
    "rloo": f"RLOO. {ON_POLICY}",
    "bench": (
        "How often the right response scores strictly higher. Colours and lines are centred on one half, which is "
        "chance for a pair. The variance across languages is in squared points of percent."
    ),
    "report": "The runs beside one another. Holm's correction is across languages, and again across categories.",
    "judge_check": (
        "Each fault is planted in a good answer. It is noticed when its dimension scores strictly lower than before, "
        "and reversed when it scores higher. A judge that only adds noise does the one as often as the other."
    ),
    "compare": (
        "Ratings, F1 and ROUGE-L against the reference answers, from 0 to 100. The average weighs groups alike, and "
        "the tasks of a group. Changes and win rates are against the baseline on the same prompts. A tie is half a "
        "win. A controlled win rate is the one to expect if both answers were alike in length, or in all their style."
    ),
    "style": (
        "For the data and the reward: log-odds of winning for each standard deviation of a feature, the other features "
        "held fixed. These are associations. A change of style to the same content shows a cause, and its effect is "
        "in the reward's typical margin on these pairs. Skew and the policies' figures are counts per response."
    ),
}


@dataclass(frozen=True)
class Section:
    """What the page shows of one run."""

    name: str
    job: str
    counts: dict[str, Any]
    grids: list[Grid]
    tables: list[Table]
    figures: dict[str, Figure]
    worst: list[dict[str, Any]]
    pairs: list[dict[str, Any]]
    questions: list[dict[str, Any]]
    responses: list[dict[str, Any]]
    config: str

    @classmethod
    def of(cls, name: str, job: str, folder: Path) -> "Section":
        summary = RunFolder(folder).summary()
        pairs = read_pairs(folder, summary["pairs"]) if job == "pairs" else PairsView()
        runs = {own: Path(run["folder"]) for own, run in summary.get("runs", {}).items()} or {name: folder}
        logs = {own: rows for own, path in runs.items() if (rows := read_jsonl(path / "metrics.jsonl"))}
        figures = {
            "training curves": plots.training_curves(logs),
            "held-out curves": plots.monitor_curves(logs),
            "scores by dimension": plots.distributions(pairs.dimensions),
            "style": plots.style_chain(summary) if job == "style" else None,
        }
        responses = sample_responses(folder, summary) if job in ALIGNING else []
        grids = take_grids(job, summary)
        return cls(
            name,
            job,
            dict(counts(summary)),
            grids,
            list(tables(job, summary)),
            {title: figure for title, figure in figures.items() if figure},
            read_jsonl(folder / "worst.jsonl"),
            pairs.examples,
            read_jsonl(folder / "prompts.jsonl", EXAMPLES),
            responses,
            (folder / "config.yaml").read_text(encoding="utf-8"),
        )


def page(run: RunFolder, job: str) -> str:
    summary = run.summary()
    stages = [(name, own, run.path / name) for name, own in summary.get("jobs", {}).items()] or [(job, job, run.path)]
    others = [(name, own["job"], Path(own["folder"])) for name, own in summary.get("runs", {}).items()]
    summaries = [(job, job, summary), *((name, own, RunFolder(folder).summary()) for name, own, folder in others)]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": number, "interval": interval, "as_text": as_text, "data_url": _data_url}
    environment.tests["estimate"] = is_estimate
    return environment.from_string(Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")).render(
        job=job,
        folder=run.path.resolve().name,
        sentences={name: lines for own in summaries for name, lines in sentences(*own).items()},
        findings=findings(job, job, summary),
        caveats=[line for own in summaries for line in caveats(*own)],
        introductions=INTRODUCTIONS,
        rounds=summary.get("rounds", []),
        rounds_grid=rounds_side_by_side(summary),
        sections=[Section.of(*stage) for stage in stages + others],
    )


def _data_url(figure: Figure) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(plots.as_image(figure, "svg")).decode()
