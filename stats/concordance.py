"""How often, of two differently rated responses, the better one has the higher score. For thumbs, this is the AUC."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from .intervals import Estimate, mean, unknown

BLOCK = 512  # Responses that are compared with all the others at once.


def concordance(scores: NDArray, targets: NDArray, clusters: Sequence[Hashable]) -> Estimate:
    """The share of such pairs that the scores order rightly, where equal scores count half. All are [responses]."""
    if len(set(targets.tolist())) < 2:
        return unknown(len(targets))
    estimate = mean(_contributions(scores, targets), clusters)
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    if value is None or low is None or high is None:
        return estimate
    # Where no pair is wrong nothing varies. The rule of three then stands in, on the responses of the rarer ratings.
    reach = 3 / float(len(targets) - np.unique(targets, return_counts=True)[1].max())
    value, low, high = np.clip([value, min(low, 1 - reach), max(high, reach)], 0, 1).tolist()
    return Estimate(value=value, low=low, high=high, n=len(targets))


def concordance_gain(scores: NDArray, other: NDArray, targets: NDArray, clusters: Sequence[Hashable]) -> Estimate:
    """The concordance of `scores` less that of the `other` scores of the same responses."""
    if len(set(targets.tolist())) < 2:
        return unknown(len(targets))
    return mean(_contributions(scores, targets) - _contributions(other, targets), clusters)


def _contributions(scores: NDArray, targets: NDArray) -> NDArray:
    """[responses]: values whose mean is the concordance, and whose spread is its variance's, as in DeLong's test."""
    right, compared = np.zeros((2, len(scores)))
    for start in range(0, len(scores), BLOCK):
        block = slice(start, start + BLOCK)
        order = np.sign(targets[block, None] - targets)
        compared[block] = np.abs(order).sum(1)
        right[block] = (compared[block] + (order * np.sign(scores[block, None] - scores)).sum(1)) / 2
    share = right.sum() / compared.sum()
    return share + 2 * (right - share * compared) / compared.mean()
