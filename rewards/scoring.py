"""The `score` job: apply a reward to every row of a file."""

from typing import Any

from ..data.config import JobConfig
from ..data.errors import UserError
from ..data.files import write_jsonl
from ..data.records import clusters
from ..data.run_folder import RunFolder
from ..data.sources import DataConfig
from ..stats.intervals import mean
from .interface import Scorer
from .kinds import RewardConfig


class ScoreConfig(JobConfig):
    data: DataConfig
    """Prompts with one or more responses."""
    reward: RewardConfig


def score(config: ScoreConfig, run: RunFolder) -> dict[str, Any]:
    groups = config.data.read()
    if bare := next((group for group in groups if not group.responses), None):
        raise UserError(f"data: row {bare.id} has no response to score")
    config.reward.check(groups)
    results = Scorer(config.reward, run).score_all(groups)
    rows = [
        {
            "id": group.id,
            "scores": [score.value for score in scores],
            "errors": [score.error for score in scores],
            "truncated": any(score.truncated for score in scores),
            "details": [score.detail for score in scores],
        }
        for group, scores in zip(groups, results, strict=True)
    ]
    write_jsonl(run.path / "scores.jsonl", rows)
    values = [(value, cluster) for row, cluster in zip(rows, clusters(groups), strict=True) for value in row["scores"]]
    scored = [(value, cluster) for value, cluster in values if value is not None]
    return {
        "rows": len(rows),
        "responses": len(values),
        "failures": len(values) - len(scored),
        "truncated": sum(row["truncated"] for row in rows),
        "score": mean([value for value, _ in scored], [cluster for _, cluster in scored]),
    }
