"""95% intervals for rates and means, over observations that may come in clusters."""

from collections.abc import Hashable, Sequence
from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

Z = float(stats.norm.ppf(0.975))


class Estimate(TypedDict):
    """A figure from `n` observations with its 95% interval. What the data cannot give is None."""

    value: float | None
    low: float | None
    high: float | None
    n: int


def unknown(n: int = 0) -> Estimate:
    return Estimate(value=None, low=None, high=None, n=n)


def cluster_codes(clusters: Sequence[Hashable] | None, n: int) -> NDArray[np.intp]:
    """Number the clusters from 0. Without any, each observation is a cluster."""
    if clusters is None:
        return np.arange(n)
    codes: dict[Hashable, int] = {}
    return np.array([codes.setdefault(cluster, len(codes)) for cluster in clusters], dtype=np.intp)


def rate(hits: ArrayLike, clusters: Sequence[Hashable] | None = None, weights: ArrayLike | None = None) -> Estimate:
    """A weighted share, with Wilson's interval at the effective sample size.

    The effective size is p(1 − p) over the cluster-robust variance, so eight translations of one item that always
    agree count once. For independent, unweighted observations this is the ordinary Wilson interval.
    """
    x = np.asarray(hits, dtype=float)
    if not len(x):
        return unknown()
    w = np.ones_like(x) if weights is None else np.asarray(weights, dtype=float)
    p = float(np.average(x, weights=w))
    w = w / w.sum()
    codes = cluster_codes(clusters, len(x))
    variance = float(np.sum(np.bincount(codes, w * (x - p)) ** 2))
    if variance > 1e-15:
        size = min(p * (1 - p) / variance, 1 / float(np.sum(w**2)))
    else:  # Nothing shows how alike a cluster's members are, so take each cluster as one observation.
        size = 1 / float(np.sum(np.bincount(codes, w) ** 2))
    centre = (p + Z**2 / (2 * size)) / (1 + Z**2 / size)
    half = Z * float(np.sqrt(p * (1 - p) / size + Z**2 / (4 * size**2))) / (1 + Z**2 / size)
    return Estimate(value=p, low=min(p, max(0.0, centre - half)), high=max(p, min(1.0, centre + half)), n=len(x))


def mean(values: ArrayLike, clusters: Sequence[Hashable] | None = None, weights: ArrayLike | None = None) -> Estimate:
    """A weighted mean with Student's interval on the cluster-robust standard error. One cluster gives no interval."""
    x = np.asarray(values, dtype=float)
    if not len(x):
        return unknown()
    w = np.ones_like(x) if weights is None else np.asarray(weights, dtype=float)
    value = float(np.average(x, weights=w))
    sums = np.bincount(cluster_codes(clusters, len(x)), w * (x - value))
    count = len(sums)
    if count < 2:
        return Estimate(value=value, low=None, high=None, n=len(x))
    error = np.sqrt(np.sum(sums**2) * count / (count - 1)) / w.sum()
    half = float(stats.t.ppf(0.975, count - 1) * error)
    return Estimate(value=value, low=value - half, high=value + half, n=len(x))


def growth(
    after: ArrayLike, before: ArrayLike, clusters: Sequence[Hashable] | None = None, weights: ArrayLike | None = None
) -> Estimate:
    """mean(after) / mean(before) − 1 for paired counts, with its interval by the delta method."""
    a, b = np.asarray(after, dtype=float), np.asarray(before, dtype=float)
    if not b.any():
        return unknown(len(b))
    w = None if weights is None else np.asarray(weights, dtype=float)
    base = np.average(b, weights=w)
    ratio = np.average(a, weights=w) / base
    return mean(ratio - 1 + (a - ratio * b) / base, clusters, weights)


def total(sample: Sequence[float], population: int) -> Estimate:
    """The sum over a population, from a sample of it that was drawn without replacement."""
    average, n = mean(sample), len(sample)
    value = population * (average["value"] or 0.0)
    half = 0.0
    if average["high"] is not None:
        half = (population * average["high"] - value) * (1 - n / population) ** 0.5
    return Estimate(value=value, low=max(0.0, value - half), high=value + half, n=n)


def difference(a: Estimate, b: Estimate) -> Estimate:
    """a less b, for independent estimates with symmetric intervals."""
    if a["value"] is None or b["value"] is None:
        return unknown()
    value, n = a["value"] - b["value"], min(a["n"], b["n"])
    if a["high"] is None or b["high"] is None:
        return Estimate(value=value, low=None, high=None, n=n)
    half = float(np.hypot(a["high"] - a["value"], b["high"] - b["value"]))
    return Estimate(value=value, low=value - half, high=value + half, n=n)
