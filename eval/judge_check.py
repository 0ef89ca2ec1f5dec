"""The `judge_check` job: how often a judge's dimensions notice faults that were planted in answers."""

from collections.abc import Sequence
from dataclasses import replace
from heapq import nsmallest
from random import Random
from typing import Any

from pydantic import Field

from ..core.config import PaidJobConfig
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..data.records import Group, as_text
from ..data.sources import DataConfig
from ..models.sampling.generation import derived_seed
from ..rewards.interface import Score, Scorer
from ..rewards.longreward.reward import DIMENSIONS, LongRewardConfig
from ..stats.intervals import mean, rate
from . import faults
from .faults import FAULTS
from .wording import listed


class JudgeCheckConfig(PaidJobConfig):
    data: DataConfig
    """Rows with `context`, `query` and a good `answer`, such as a `questions` run."""
    reward: LongRewardConfig
    """LongReward, set as it will be for `pairs`."""
    prompts: int = Field(default=50, ge=1)
    """How many of the rows are drawn."""


def judge_check(config: JudgeCheckConfig, run: RunFolder) -> dict[str, Any]:
    rows = config.data.read()
    groups, planted = _plant(rows, config)
    config.reward.check(groups)
    results = Scorer(config.reward, run).score_all(groups)
    items = [
        {"id": group.id, "language": group.language, "document": group.document_key(), "fault": fault}
        | {"answer": group.responses[0], "faulty_answer": text}
        | _outcome(FAULTS[fault], scores[0], score)
        for group, names, scores in zip(groups, planted, results, strict=True)
        for fault, text, score in zip(names, group.responses[1:], scores[1:], strict=True)
    ]
    write_jsonl(run.path / "items.jsonl", items)
    by_fault = {
        fault: _summarise([item for item in items if item["fault"] == fault], len(groups)) for fault in _judged(config)
    }
    return {
        "rows": len(rows),
        "prompts": len(groups),
        "failures": sum(item["error"] is not None for item in items),
        "scored_truncated": sum(score.truncated for scores in results for score in scores),
        "faults": by_fault,
        "findings": _verdicts(by_fault),
    }


def forecast(config: JudgeCheckConfig) -> dict[str, Any]:
    return config.reward.forecast(_plant(config.data.read(), config)[0])


def _verdicts(by_fault: dict[str, Any]) -> list[str]:
    tried = {fault: own for fault, own in by_fault.items() if own["noticed"]["n"]}
    seen = [fault for fault, own in tried.items() if own["noticed"]["low"] > own["reversed"]["high"]]
    unseen = [fault for fault in tried if fault not in seen]
    lines = [f"The judge's score clearly falls more often than it rises for {listed(seen)}."] if seen else []
    return lines + ([f"These answers do not show that the judge notices {listed(unseen)}."] if unseen else [])


def _judged(config: JudgeCheckConfig) -> list[str]:
    return [fault for fault, dimension in FAULTS.items() if getattr(config.reward.weights, dimension)]


def _plant(rows: Sequence[Group], config: JudgeCheckConfig) -> tuple[list[Group], list[list[str]]]:
    """The drawn rows, each with its answer and then the faulty ones, and the names of those faults."""
    for row in rows:
        if not (row.document_and_query() and row.responses):
            raise UserError(
                f"row {row.id} needs `context`, `query` and `answer`. `prefloop questions` writes them", key="data"
            )
    places = nsmallest(config.prompts, range(len(rows)), key=lambda place: derived_seed(config.seed, "draw", place))
    drawn = [rows[place] for place in sorted(places)]
    answers = [(*(row.document_and_query() or ()), as_text(row.responses[0])) for row in drawn]
    groups, planted = [], []
    for row, (document, query, answer) in zip(drawn, answers, strict=True):
        random = Random(derived_seed(config.seed, query, answer))
        others = [text for own, asked, text in answers if own != document and asked != query and text != answer]
        versions = {
            "changed_fact": faults.changed_fact(answer, document, random),
            "invented_source": faults.invented_source(answer, document, random),
            "half_removed": faults.half_removed(answer),
            "contradiction": faults.contradiction(answer, random),
            "off_topic": random.choice(others or [faults.OFF_TOPIC]),
        }
        versions = {fault: text for fault in _judged(config) if (text := versions[fault])}
        groups.append(replace(row, responses=[answer, *versions.values()], strength=None))
        planted.append(list(versions))
    return groups, planted


def _outcome(dimension: str, good: Score, faulty: Score) -> dict[str, Any]:
    before, after = (score.detail["dimensions"] | {"reward": score.value} for score in (good, faulty))
    drops: dict[str, Any] = {
        name: None if None in (before[name], after[name]) else before[name] - after[name] for name in before
    }
    return {
        "dimension": dimension,
        "noticed": None if drops[dimension] is None else drops[dimension] > 0,
        "drops": drops,
        "error": good.error or faulty.error,
        "judged": faulty.detail,
    }


def _summarise(items: list[dict[str, Any]], prompts: int) -> dict[str, Any]:
    def drops(name: str | None) -> tuple[list[float], list[str]]:
        known = [(item["drops"][name or item["dimension"]], item["document"]) for item in items]
        return [drop for drop, _ in known if drop is not None], [own for drop, own in known if drop is not None]

    (own, documents), (overall, their_documents) = drops(None), drops("reward")
    return {
        "no_place": prompts - len(items),
        "unjudged": len(items) - len(own),
        "noticed": rate([drop > 0 for drop in own], documents),
        "reversed": rate([drop < 0 for drop in own], documents),
        "reward_fell": rate([drop > 0 for drop in overall], their_documents),
        "drop": {name: mean(*drops(name)) for name in DIMENSIONS},
    }


JOB = Job("judge_check", JudgeCheckConfig, judge_check, forecast=forecast)
