"""The `score` job: apply a reward to every row of a file."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ..core import ranks
from ..core.config import PaidJobConfig
from ..core.errors import UserError
from ..core.files import write_jsonl
from ..core.job import Findings, Job, Summary
from ..core.run_folder import RunFolder
from ..data.records import clusters
from ..data.sources import DataConfig
from ..stats.intervals import mean
from .interface import Scorer, order_disagreement, scores_row
from .registry import RewardConfig


class ScoreConfig(PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    data: DataConfig
    """Prompts with one or more responses."""
    reward: RewardConfig


def score(config: ScoreConfig, run: RunFolder) -> dict[str, Any]:
    groups = config.data.read()
    if bare := next((group for group in groups if not group.responses), None):
        raise UserError(f"row {bare.id} has no response to score", key="data")
    config.reward.check(groups)
    results = Scorer(config.reward, run).score_all(groups)
    if not ranks.is_first():
        return {}
    cluster_of = clusters(groups)
    values: list[tuple[float | None, int]] = []  # Each with its row's cluster.
    truncated: list[bool] = []

    def rows() -> Iterator[dict[str, Any]]:
        for group, cluster, scores in zip(groups, cluster_of, results, strict=True):
            values.extend((score.value, cluster) for score in scores)
            truncated.append(any(score.truncated for score in scores))
            yield scores_row(group, scores)

    write_jsonl(run.path / "scores.jsonl", rows())
    scored = [(value, cluster) for value, cluster in values if value is not None]
    return {
        "rows": len(groups),
        "responses": len(values),
        "failures": len(values) - len(scored),
        "truncated": sum(truncated),
        "score": mean([value for value, _ in scored], [cluster for _, cluster in scored]),
    } | order_disagreement(results, cluster_of)


def forecast(config: ScoreConfig) -> dict[str, Any]:
    return config.reward.forecast(config.data.read())


def findings(summary: Summary) -> Findings:
    yield "mean score", summary["score"]


JOB = Job("score", ScoreConfig, score, findings, forecast=forecast, introduction="A reward applied to each response.")
