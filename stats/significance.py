"""Which of many figures differ from zero by more than chance."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

from scipy import stats

from .intervals import Estimate, Z

LEVEL = 0.05

Key = TypeVar("Key", bound=Hashable)


def holm(p_values: Mapping[Key, float]) -> dict[Key, float]:
    """Adjusted so that those under a level hold any false finding with at most that probability."""
    adjusted, largest = {}, 0.0
    for rank, key in enumerate(sorted(p_values, key=p_values.__getitem__)):
        adjusted[key] = largest = max(largest, min(1.0, (len(p_values) - rank) * p_values[key]))
    return {key: adjusted[key] for key in p_values}


def p_value(estimate: Estimate) -> float | None:
    """Two-sided, from an interval that is about normal."""
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None or high is None:
        return None
    return float(2 * stats.norm.sf(2 * Z * abs(value) / (high - low))) if high > low else float(value == 0)
