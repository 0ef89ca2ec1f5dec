"""Two ways to keep a model from learning its data's taste in style: a term in the score, and rebalanced rows."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy.special import expit

from ...core.progress import progress
from ...data.labels import comparisons
from ...data.records import Group
from ...data.text.style_features import FEATURES, Feature, style_levels
from ...stats.intervals import Estimate, unknown
from ...stats.regression import deviations, style_slopes, winning_log_odds

STATE_FILE = "style_term-v1.safetensors"
FIRST_ROWS, RECENT_PAIRS = 4096, 2048
# How far the term is expected to move from its first fit, in log-odds for a deviation of a feature.
PRIOR_SD = 0.3


class StyleTerm:
    """w · levels, which is added to each score in training and dropped afterwards.

    A w that was trained with the model would share the bias with it in no particular way. One that is fitted to the
    labels alone is too small, since the content that it cannot see blurs them, and the model would learn the rest. So
    after each step w is fitted to the recent labels, beside what style leaves unexplained of the model's margins.
    """

    def __init__(self, groups: Sequence[Group], features: Sequence[Feature]) -> None:
        self._groups, self._features = groups, features
        rows = np.random.default_rng(0).permutation(len(groups))[:FIRST_ROWS].tolist()
        s = np.concatenate([_differences(groups[row], features) for row in rows])
        self._scale = deviations(s)
        self._first = winning_log_odds(s / self._scale, np.ones(len(s)))[0]
        self._recent = np.zeros((0, len(FEATURES) + 2))  # Each pair's differences, margin and weight.
        self._fit()

    def of(self, row: int) -> list[float]:
        return (style_levels(self._groups[row].responses, self._features) @ (self._w / self._scale)).tolist()

    def observe(self, scores: Iterable[tuple[int, list[float]]], by_strength: bool) -> None:
        """A step's scores by row, without the term."""
        new = []
        for row, r in scores:
            group = self._groups[row]
            decided = [comparison for comparison in comparisons(group) if comparison.strength]
            for s, (better, worse, strength) in zip(_differences(group, self._features), decided, strict=True):
                new.append([*s, r[better] - r[worse], (strength if by_strength else 1) / len(decided)])
        self._recent = np.vstack([self._recent, *new])[-RECENT_PAIRS:]
        self._fit()

    def estimates(self) -> dict[str, Estimate]:
        """The points that the term gives for each doubling of a feature."""
        n = len(self._recent)
        ends = np.array([self._w, self._w - self._half, self._w + self._half]).T / self._scale[:, None]
        return {
            name: Estimate(value=value, low=low, high=high, n=n) if self._recent[:, place].any() else unknown(n)
            for place, (name, (value, low, high)) in enumerate(zip(FEATURES, ends.tolist(), strict=True))
        }

    def save(self, checkpoint: Path) -> None:
        save_file({"recent": self._recent}, checkpoint / STATE_FILE)

    def load(self, checkpoint: Path) -> None:
        self._recent = load_file(checkpoint / STATE_FILE)["recent"]
        self._fit()

    def _fit(self) -> None:
        self._w, self._half = self._first, np.zeros_like(self._first)
        if len(self._recent):
            s, (margins, weights) = self._recent[:, :-2], self._recent[:, -2:].T
            content, x = margins - s @ style_slopes(s, margins), s / self._scale
            change, self._half = winning_log_odds(x, weights / weights.mean(), content + x @ self._first, PRIOR_SD)
            self._w = self._first + change


def rebalanced(groups: Sequence[Group], features: Sequence[Feature]) -> list[int]:
    """As many places as there are rows, each row in proportion to how surprising its label is from style alone.

    With weights of 1 − P(label | style) from a logistic fit, chosen and rejected responses have the same mean levels.
    """
    each = []
    with progress("rebalancing", len(groups)) as advance:
        for group in groups:
            each.append(_differences(group, features))
            advance(1)
    s, shares = np.concatenate(each), np.concatenate([np.ones(len(own)) / max(1, len(own)) for own in each])
    w = winning_log_odds(s, shares)[0]
    weights = np.array([expit(-own @ w).mean() if len(own) else 0.5 for own in each])
    # Even steps through the rows in order of their weight leave far less imbalance than independent draws would.
    order = np.argsort(weights, kind="stable")
    steps = (np.arange(len(groups)) + 0.5) * weights.mean()
    return sorted(order[np.searchsorted(np.cumsum(weights[order]), steps)].tolist())


def _differences(group: Group, features: Sequence[Feature]) -> NDArray:
    """[comparisons that are no tie, FEATURES]: the better response's levels less the worse one's."""
    levels = style_levels(group.responses, features)
    return np.reshape([levels[a] - levels[b] for a, b, strength in comparisons(group) if strength], (-1, len(FEATURES)))
