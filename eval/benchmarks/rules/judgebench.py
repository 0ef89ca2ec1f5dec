"""JudgeBench (arXiv 2410.12784): a pair must be judged right in more orders than it is judged wrong."""

import numpy as np

from ....data.records import Group
from ....rewards.interface import RewardKind
from ..records import Grade
from .base import Order, RowScores, Rule, Subset, margins

SUBSET_BY_PREFIX = {
    "mmlu-pro": "knowledge",
    "livebench-reasoning": "reasoning",
    "livebench-math": "math",
    "livecodebench": "coding",
}


class JudgeBench(Rule):
    title = "JudgeBench"
    subset_columns = ("source", "category", "subset")
    subsets = {name: Subset(name) for name in SUBSET_BY_PREFIX.values()}
    failure_credit = None
    rows_per_language = 350

    def subset_name(self, row: Group) -> str:
        source = super().subset_name(row)
        return next((name for prefix, name in SUBSET_BY_PREFIX.items() if source.lower().startswith(prefix)), source)

    def orders(self, row: Group, reward: RewardKind) -> list[Order]:
        return [(0, 1), (1, 0)] if reward.sees_order else [(0, 1)]

    def grade(self, row: Group, scores: RowScores) -> Grade:
        """Count each order +1 if right and −1 if wrong, however firm its verdict is."""
        if matches := scores[0, 1][0].detail.get("matches"):  # A judge asks in both orders by itself.
            verdicts = [round(share - 0.5, 12) for share in matches[0]["shares"]]
        else:
            verdicts = [margins(row, {order: scores[order]})[0, 1] for order in scores]
        return {"correct": bool(np.sign(verdicts).sum() > 0)}


RULE = JudgeBench()
