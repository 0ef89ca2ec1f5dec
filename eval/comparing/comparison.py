"""From `compare`'s items to each policy's means, and its paired differences from the baseline."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from math import inf
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import AfterValidator

from ...data.text.style_features import FEATURES
from ...stats.intervals import Estimate, growth, mean, rate
from ...stats.regression import controlled_win_rate, normalised_difference
from ...stats.significance import holm, p_value
from ..findings import COMPARED
from ..wording import counted, figure
from .long_tasks import Task, row_weights

BASELINE = "baseline"
PERCENTAGES = ("rating", "f1", "rouge_l", "supported")
MEASURES = ("reward", *PERCENTAGES, "statements", "length")  # The first that there is decides who wins.
ByRow = dict[int, float]


def _none_is_the_baseline(policies: dict[str, Any]) -> dict[str, Any]:
    if BASELINE in policies:
        raise ValueError(f"none may be named {BASELINE}, which is given by `model`")
    return policies


BESIDE_BASELINE = AfterValidator(_none_is_the_baseline)


def summarise(items: list[dict], names: list[str], tasks: Sequence[Task], clusters: Sequence[int]) -> dict[str, Any]:
    measures = [measure for measure in MEASURES if any(measure in item for item in items)]
    if all(item["f1"] is None for item in items):
        measures = [measure for measure in measures if measure not in ("f1", "rouge_l")]
    by_policy = {name: [item for item in items if item["policy"] == name] for name in names}
    values = {name: {measure: _by_row(own, measure) for measure in measures} for name, own in by_policy.items()}

    def estimate(found: ByRow, kind: Any = mean) -> Estimate:
        weights = row_weights([tasks[row] for row in found])
        return kind(list(found.values()), [clusters[row] for row in found], weights)

    def level(measure: str, found: ByRow) -> Estimate:
        own = estimate(found)
        if measure != "reward" and own["low"] is not None and own["high"] is not None:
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

    def win_rates(name: str, margins: ByRow) -> dict[str, Estimate]:
        wins = {row: (1 + (margin > 0) - (margin < 0)) / 2 for row, margin in margins.items()}
        ours, theirs = (_styles(by_policy[side], list(wins)) for side in (name, BASELINE))
        s, own = normalised_difference(ours, theirs), [clusters[row] for row in wins]
        rest = list(wins.values()), own, row_weights([tasks[row] for row in wins])
        return {
            "win_rate": estimate(wins, rate),
            "win_rate_length_controlled": controlled_win_rate(s[:, :1], *rest),
            "win_rate_style_controlled": controlled_win_rate(s, *rest),
        }

    def by_language(margins: ByRow) -> dict[str, dict[str, Any]]:
        """Each language's mean margin, with Holm's correction across them."""
        found: dict[str, ByRow] = {code: {} for code in languages.values()}
        for row, margin in margins.items():
            found[languages[row]][row] = margin
        changes = {code: estimate(own) for code, own in found.items()}
        p = {code: p_value(changes[code], len({clusters[row] for row in own})) for code, own in found.items()}
        adjusted = holm({code: 1.0 if own is None else own for code, own in p.items()})
        return {code: {"change": changes[code], "p_holm": adjusted[code], "prompts": asked[code]} for code in found}

    def length_growth(name: str, rows: list[int]) -> Estimate:
        after, before = ([values[side]["length"][row] for row in rows] for side in (name, BASELINE))
        return growth(after, before, [clusters[row] for row in rows], row_weights([tasks[row] for row in rows]))

    languages = {item["row"]: item["language"] for item in items}
    asked = Counter(languages.values())
    policies = {}
    for name, own in by_policy.items():
        policy = policies[name] = {
            "responses": len(own),
            "unanswered": len(tasks) - len({item["row"] for item in own}),
            "failures": sum(any(map(item.get, ("error", "facts_error", "reward_error"))) for item in own),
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
            margins = _by_row(own, "reward_margin") if "reward" in measures else changes[measures[0]]
            policy |= win_rates(name, margins) | {"languages": by_language(margins)}
            policy["length_growth"] = length_growth(name, list(changes["length"]))
    totals = {key: sum(own[key] for own in policies.values()) for key in ("failures", "unanswered", "truncated")}
    if "reward" in measures:
        totals["scored_truncated"] = sum(item["reward_truncated"] for item in items)
    return totals | {"policies": policies}


def verdicts(policies: dict[str, Any], items: list[dict]) -> list[str]:
    """A sentence for each policy. It is ahead only if its mean and its wins both say so."""
    answers = {name: [(own["row"], own["response"]) for own in items if own["policy"] == name] for name in policies}
    lines = []
    for name, policy in policies.items():
        if name == BASELINE:
            continue
        measure, change = next(iter(policy["change"].items()))
        wins, said = policy["win_rate"], f"{COMPARED[measure]} changes by {figure(change)}"
        if answers[name] == answers[BASELINE]:
            lines.append(f"{name} gave the baseline's very answers.")
        elif change["low"] is not None and wins["low"] is not None and change["low"] > 0 and wins["low"] > 0.5:
            lines.append(f"{name} is ahead of the baseline: {said}.")
        elif change["high"] is not None and wins["high"] is not None and change["high"] < 0 and wins["high"] < 0.5:
            lines.append(f"{name} is behind the baseline: {said}.")
        else:
            lines.append(f"{name} cannot be told from the baseline on {counted(change['n'], 'prompts')}: {said}.")
    return lines


def _by_row(items: list[dict], measure: str) -> ByRow:
    """The mean over each row's samples. A row with no figure is left out."""
    found = defaultdict(list)
    for item in items:
        if item[measure] is not None:
            found[item["row"]].append(item[measure])
    return {row: fmean(own) for row, own in found.items()}


def _styles(items: list[dict], rows: list[int]) -> np.ndarray:
    """[rows, FEATURES]."""
    means = [_by_row(items, feature) for feature in FEATURES]
    return np.reshape([[own[row] for own in means] for row in rows], (-1, len(FEATURES)))


def _minus(ours: ByRow, theirs: ByRow) -> ByRow:
    return {row: value - theirs[row] for row, value in ours.items() if row in theirs}
