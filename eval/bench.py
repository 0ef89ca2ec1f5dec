"""The `bench` job: how often a reward prefers the chosen response, by language and category."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from pydantic import model_validator

from ..data.config import PaidJobConfig
from ..data.files import write_jsonl
from ..data.records import Group, clusters, without_ties
from ..data.run_folder import RunFolder
from ..data.sources import DataConfig
from ..rewards.interface import Score, Scorer, order_disagreement
from ..rewards.kinds import RewardConfig
from ..stats.intervals import Estimate, rate
from .benchmarks import BENCHMARKS, M_REWARDBENCH_ID, M_REWARDBENCH_LANGUAGES, Weighting


class BenchConfig(PaidJobConfig):
    reward: RewardConfig
    benchmark: Literal["preferences", "m_rewardbench"] = "preferences"
    """The scoring rule: `preferences` weighs every pair alike, and `m_rewardbench` as that paper does."""
    data: DataConfig
    """The pairs. For `m_rewardbench`, by default its 23 languages from the hub."""

    @model_validator(mode="before")
    @classmethod
    def _hub_data(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or keys.get("benchmark") != "m_rewardbench":
            return keys
        data = keys.get("data") or {}
        if not isinstance(data, dict) or "path" in data or "sources" in data:
            return keys
        languages = [data["config"]] if "config" in data else M_REWARDBENCH_LANGUAGES
        return keys | {
            "data": [{"path": M_REWARDBENCH_ID, "config": code, "split": "test"} | data for code in languages]
        }


def bench(config: BenchConfig, run: RunFolder) -> dict[str, Any]:
    rows = config.data.read_preferences()
    groups = without_ties(rows)
    weighting = BENCHMARKS[config.benchmark](groups)
    config.reward.check(groups)
    scores = Scorer(config.reward, run).score_all(groups)
    items = [_item(*parts) for parts in zip(groups, weighting.categories, scores, strict=True)]
    write_jsonl(run.path / "items.jsonl", items)
    counts = {"rows": len(rows), "pairs": len(groups), "ties": len(rows) - len(groups)}
    cluster = clusters(groups)
    figures = _summarise(items, weighting, cluster) | order_disagreement(scores, cluster)
    return {"benchmark": config.benchmark} | counts | figures


def forecast(config: BenchConfig) -> dict[str, Any]:
    return config.reward.forecast(without_ties(config.data.read_preferences()))


def _item(group: Group, category: str, scores: Sequence[Score]) -> dict[str, Any]:
    chosen, rejected = (score.value for score in scores)
    return {
        "id": group.id,
        "language": group.language,
        "category": category,
        "scores": [chosen, rejected],
        "correct": None if chosen is None or rejected is None else chosen > rejected,  # A tie is no win.
        "error": next((score.error for score in scores if score.error), None),
        "truncated": any(score.truncated for score in scores),
    }


def _summarise(items: list[dict[str, Any]], weighting: Weighting, cluster_list: list[int]) -> dict[str, Any]:
    language, category = np.array([item["language"] for item in items]), np.array(weighting.categories)
    correct = np.array([item["correct"] for item in items], dtype=float)
    truncated = np.array([item["truncated"] for item in items])
    cluster, weights, counted = np.array(cluster_list), np.array(weighting.weights), np.array(weighting.counted)
    failed = np.isnan(correct)

    def accuracy(chosen: np.ndarray) -> Estimate:
        chosen = chosen & ~failed
        return rate(correct[chosen], cluster[chosen].tolist(), weights[chosen])

    languages, categories = sorted(set(language.tolist())), list(dict.fromkeys(weighting.categories))
    summary = {
        "failures": int(failed.sum()),
        "equal_scores": sum(item["correct"] is False and len(set(item["scores"])) == 1 for item in items),
        "truncated": int(truncated.sum()),
        "overall": accuracy(counted),
        "categories": {name: accuracy(counted & (category == name)) for name in categories},
        "languages": {code: accuracy(language == code) for code in languages},
        "cells": {
            code: {name: accuracy((language == code) & (category == name)) for name in categories} for code in languages
        },
    }
    if truncated.any():
        summary["truncated_share"] = {
            code: rate(truncated[language == code], cluster[language == code].tolist()) for code in languages
        }
    if failed.any():  # RewardBench's rule.
        halves = np.nan_to_num(correct[counted], nan=0.5)
        summary["overall_with_failures_as_half"] = rate(halves, cluster[counted].tolist(), weights[counted])
    return summary | ({"note": weighting.note} if weighting.note else {})
