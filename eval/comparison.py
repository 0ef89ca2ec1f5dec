"""From `compare`'s items to each policy's means, and its paired differences from the baseline."""

from collections import defaultdict
from collections.abc import Sequence
from math import inf
from statistics import fmean
from typing import Any

from pydantic import AfterValidator

from ..stats.intervals import Estimate, mean, rate
from .long_tasks import Task, row_weights

BASELINE = "baseline"
PERCENTAGES = ("rating", "f1", "rouge_l", "supported")
MEASURES = (*PERCENTAGES, "statements", "length")
ByRow = dict[int, float]


def _none_is_the_baseline(policies: dict[str, Any]) -> dict[str, Any]:
    if BASELINE in policies:
        raise ValueError(f"none may be named {BASELINE}, which is given by `model`")
    return policies


BESIDE_BASELINE = AfterValidator(_none_is_the_baseline)


def summarise(items: list[dict], names: list[str], tasks: Sequence[Task], clusters: Sequence[int]) -> dict[str, Any]:
    measures = [measure for measure in MEASURES if any(measure in item for item in items)]
    by_policy = {name: [item for item in items if item["policy"] == name] for name in names}
    values = {name: {measure: _by_row(own, measure) for measure in measures} for name, own in by_policy.items()}

    def estimate(found: ByRow, kind: Any = mean) -> Estimate:
        weights = row_weights([tasks[row] for row in found])
        return kind(list(found.values()), [clusters[row] for row in found], weights)

    def level(measure: str, found: ByRow) -> Estimate:
        own = estimate(found)
        if own["low"] is not None and own["high"] is not None:
            own["low"], own["high"] = max(own["low"], 0), min(own["high"], 100 if measure in PERCENTAGES else inf)
        return own

    def parts(own: dict[str, ByRow], attribute: str) -> dict[str, dict[str, Estimate]]:
        return {
            label: {
                measure: level(measure, {row: x for row, x in found.items() if getattr(tasks[row], attribute) == label})
                for measure, found in own.items()
            }
            for label in dict.fromkeys(getattr(task, attribute) for task in tasks)
        }

    policies = {}
    for name, own in by_policy.items():
        policy = policies[name] = {
            "responses": len(own),
            "unanswered": len(tasks) - len({item["row"] for item in own}),
            "failures": sum(bool(item.get("error") or item.get("facts_error")) for item in own),
            "cut_off": sum(item["finished"] is False for item in own),
            "truncated": sum(item["prompt_truncated"] for item in own),
            "mean": {measure: level(measure, found) for measure, found in values[name].items()},
            "groups": parts(values[name], "group"),
            "tasks": parts(values[name], "name"),
        }
        if any(item.get("error") for item in own):  # The rule of LongReward's authors.
            halves = [item | {"rating": 50.0} if item["error"] else item for item in own]
            policy["mean"]["rating_with_failures_as_half"] = level("rating", _by_row(halves, "rating"))
        if name != BASELINE:
            changes = {measure: _minus(values[name][measure], values[BASELINE][measure]) for measure in measures}
            policy["change"] = {measure: estimate(found) for measure, found in changes.items()}
            wins = {row: (1 + (change > 0) - (change < 0)) / 2 for row, change in changes[measures[0]].items()}
            policy["win_rate"] = estimate(wins, rate)
    totals = {key: sum(own[key] for own in policies.values()) for key in ("failures", "unanswered", "truncated")}
    return totals | {"policies": policies}


def _by_row(items: list[dict], measure: str) -> ByRow:
    """The mean over each row's samples. A row with no figure is left out."""
    found = defaultdict(list)
    for item in items:
        if item[measure] is not None:
            found[item["row"]].append(item[measure])
    return {row: fmean(own) for row, own in found.items()}


def _minus(ours: ByRow, theirs: ByRow) -> ByRow:
    return {row: value - theirs[row] for row, value in ours.items() if row in theirs}
