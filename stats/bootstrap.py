"""Intervals for accuracies and their differences, by drawing whole clusters again."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from .intervals import Estimate, Z, cluster_codes, rate, unknown

DRAWS = 2000
MOST_CLUSTERS = 4096  # More are dealt into this many, which keeps the variance and bounds the memory.
# With fewer clusters than this, or fewer of the rarer outcome, the draws are too coarse for percentiles.
FEW_CLUSTERS, FEW_OUTCOMES = 30, 10


class Outcomes(NamedTuple):
    """What a weighted mean is taken over. Each field is [items]: weights sum to 1, and clusters count from 0."""

    values: NDArray
    weights: NDArray
    clusters: NDArray

    @classmethod
    def alike(cls, values: ArrayLike, clusters: NDArray) -> "Outcomes":
        """Outcomes that all weigh the same."""
        return cls(np.asarray(values, dtype=float), np.ones(len(clusters)) / max(1, len(clusters)), clusters)

    @property
    def mean(self) -> float:
        return float(np.average(self.values, weights=self.weights))

    @property
    def size(self) -> float:
        """The number of equally weighted clusters that would tell as much."""
        return 1 / float(np.sum(np.bincount(self.clusters, self.weights) ** 2))


class Bootstrap:
    """Estimates with intervals from resampled clusters.

    All come from the same draws, so a difference is paired wherever its sides share a cluster.
    """

    def __init__(self, clusters: NDArray) -> None:
        self._counts = _times_drawn(min(int(clusters.max(initial=0)) + 1, MOST_CLUSTERS))

    def draws(self, outcomes: Outcomes) -> NDArray:
        """[DRAWS]: the mean in each draw, or NaN where it holds none of these items."""
        used, places = np.unique(outcomes.clusters % len(self._counts), return_inverse=True)
        sums = [np.bincount(places, outcomes.weights * values) for values in (outcomes.values, 1)]
        hits, total = np.array(sums) @ self._counts[used]
        return np.divide(hits, total, out=np.full(DRAWS, np.nan), where=total > 0)

    def rate(self, outcomes: Outcomes) -> Estimate:
        """The weighted share, with the percentile interval, or Wilson's for a small cell."""
        if not len(outcomes.values):
            return unknown()
        p, size = outcomes.mean, outcomes.size
        if size >= FEW_CLUSTERS and min(p, 1 - p) * size >= FEW_OUTCOMES:
            return percentiles(p, self.draws(outcomes), len(outcomes.values))
        wilson = rate(outcomes.values.clip(0, 1), outcomes.clusters.tolist(), outcomes.weights)
        return Estimate(value=p, low=min(p, wilson["low"] or 0), high=max(p, wilson["high"] or 0), n=wilson["n"])

    def difference(self, a: Outcomes, b: Outcomes) -> Estimate:
        """a less b. Where few clusters differ, or few do not, the interval is normal and widened as Wilson's is."""
        if not (n := min(len(a.values), len(b.values))):
            return unknown()
        value, parts, size = a.mean - b.mean, _by_cluster(a, b), min(a.size, b.size)
        if size >= FEW_CLUSTERS and min(_effective_count(parts), (1 - abs(value)) * size) >= FEW_OUTCOMES:
            return percentiles(value, self.draws(a) - self.draws(b), n)
        half = Z * float(np.sqrt(max(0, parts @ parts - value**2 / size) + (Z / size) ** 2))
        return Estimate(value=value, low=max(-1.0, value - half), high=min(1.0, value + half), n=n)

    def variance(self, parts: Sequence[Outcomes]) -> Estimate:
        """The variance of the parts' means, with an interval for that of their true means.

        The means' own noise adds to the figure. So the interval holds each multiple of their deviations to which that
        noise could have added this much, and it starts at 0 where the noise alone could have.
        """
        means = np.array([part.mean for part in parts])
        value = float(np.var(means, ddof=1))
        if min(part.size for part in parts) < FEW_CLUSTERS:
            return Estimate(value=value, low=None, high=None, n=len(parts))
        noise = np.array([self.draws(part) for part in parts]) - means[:, None]
        noise = noise[:, ~np.isnan(noise).any(0)]
        of_noise = np.var(noise, axis=0, ddof=1)
        direction = (means - means.mean()) / (np.sqrt(value) or 1)
        alignment = direction @ noise / (len(parts) - 1)
        deviations = np.linspace(0, np.sqrt(value) + 3 * np.sqrt(of_noise.max()), 400)[:, None]
        least, most = np.percentile(deviations**2 + 2 * deviations * alignment + of_noise, [2.5, 97.5], axis=1)
        candidates = deviations[:, 0] ** 2
        low, high = candidates[most >= value].min(initial=value), candidates[least <= value].max(initial=value)
        return Estimate(value=value, low=float(low), high=float(max(high, of_noise.mean())), n=len(parts))

    def kappa(self, a: NDArray, b: NDArray, clusters: NDArray) -> Estimate:
        """Cohen's κ between two lists of yes-or-no decisions on the same items.

        Where they seldom disagree, the interval follows from Wilson's for their agreement.
        """
        if len({*a, *b}) < 2:
            return unknown(len(a))
        parts = [Outcomes.alike(values, clusters) for values in (a == b, a, b)]
        agreed, p, q = (np.r_[part.mean, self.draws(part)] for part in parts)
        by_chance = p * q + (1 - p) * (1 - q)
        kappas = np.divide(agreed - by_chance, 1 - by_chance, out=np.full(len(p), np.nan), where=by_chance < 1 - 1e-9)
        if min(agreed[0], 1 - agreed[0]) * parts[0].size >= FEW_OUTCOMES:
            return percentiles(float(kappas[0]), kappas[1:], len(a))
        share = self.rate(parts[0])
        low, high = ((np.array([share["low"], share["high"]]) - by_chance[0]) / (1 - by_chance[0])).clip(-1, 1).tolist()
        return Estimate(value=float(kappas[0]), low=low, high=high, n=len(a))


def percentiles(value: float, draws: NDArray, n: int) -> Estimate:
    low, high = np.nanpercentile(draws, [2.5, 97.5]).tolist()
    return Estimate(value=value, low=min(low, value), high=max(high, value), n=n)


def p_of_difference(a: Outcomes, b: Outcomes) -> float:
    """The two-sided p-value of a less b. For paired items of equal weight, this is McNemar's corrected test."""
    if not len(a.values) or not len(b.values) or not (parts := _by_cluster(a, b)).any():
        return 1.0
    step = np.sum(np.abs(parts) ** 3) / (parts @ parts)
    return float(2 * stats.norm.sf(max(0, abs(parts.sum()) - step) / np.sqrt(parts @ parts)))


def accuracy_by_length(wins: NDArray, winner_is_longer: NDArray, clusters: Sequence[Hashable]) -> dict[str, Estimate]:
    """Accuracy where the winner is longer, on the other pairs, and the gap. A reward blind to length has no gap."""
    codes = cluster_codes(clusters, len(wins))
    longer, others = (Outcomes.alike(wins[mask], codes[mask]) for mask in (winner_is_longer, ~winner_is_longer))
    bootstrap = Bootstrap(codes)
    rates = {"winner_longer": bootstrap.rate(longer), "others": bootstrap.rate(others)}
    return rates | {"gap": bootstrap.difference(longer, others)}


def _by_cluster(a: Outcomes, b: Outcomes) -> NDArray:
    """Each cluster's part of a's mean less b's, with values taken from the middle of the two."""
    middle = (a.mean + b.mean) / 2
    parts = np.r_[a.weights * (a.values - middle), -b.weights * (b.values - middle)]
    return np.bincount(np.r_[a.clusters, b.clusters], parts).round(12)


def _effective_count(parts: NDArray) -> float:
    """How many parts of one size would be as uneven as these."""
    return float((parts @ parts) ** 2 / np.sum(parts**4)) if parts.any() else 0


@lru_cache(maxsize=2)
def _times_drawn(clusters: int) -> NDArray[np.uint8]:
    """[clusters, DRAWS]: how often a draw holds a cluster. The seed is fixed, so equal results get equal intervals."""
    return np.random.default_rng(0).multinomial(clusters, [1 / clusters] * clusters, DRAWS).T.astype(np.uint8, "C")
