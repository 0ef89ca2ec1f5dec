"""Which of many figures differ from zero by more than chance."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from scipy import stats

from .intervals import Estimate, Z

LEVEL = 0.05

Key = TypeVar("Key", bound=Hashable)


def holm(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Holm's adjusted p-values. Those under a level include a false finding with at most that probability."""
    adjusted, largest = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[key] = largest = max(largest, min(1.0, (len(p_values) - rank) * p_values[key]))
    return {key: adjusted[key] for key in p_values}


def p_value(estimate: Estimate, clusters: int | None = None) -> float | None:
    """The two-sided p-value, from a normal interval, or from Student's interval for a mean over this many clusters.

    Student's test overrates a few small counts that happen to agree. So a mean is tested by Σx / √Σx² over its
    clusters, which follows from t and is at most √clusters.
    """
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None or high is None or low == high == 0:
        return None
    if clusters is None:
        return float(2 * stats.norm.sf(2 * Z * abs(value) / (high - low)))
    error = (high - low) / 2 / stats.t.ppf(0.975, max(1, clusters - 1))
    return float(2 * stats.norm.sf(abs(value) * (clusters / (value**2 + (clusters - 1) * error**2)) ** 0.5))


def sign_beyond_chance(estimate: Estimate, no_effect: float = 0) -> int:
    """1 if the whole interval is above `no_effect`, -1 if it is below, and else 0."""
    if estimate["low"] is None or estimate["high"] is None:
        return 0
    return (estimate["low"] > no_effect) - (estimate["high"] < no_effect)
