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
        differences = np.concatenate([_differences(groups[row], features) for row in rows])
        self._scale = deviations(differences)
        self._first_w = winning_log_odds(differences / self._scale, np.ones(len(differences)))[0]
        self._recent = np.zeros((0, len(FEATURES) + 2))  # Each pair's differences, margin and weight.
        self._fit()

    def of(self, row: int) -> list[float]:
        """The term for each response of a row."""
        return (style_levels(self._groups[row].responses, self._features) @ (self._w / self._scale)).tolist()

    def observe(self, scores: Iterable[tuple[int, list[float]]], by_strength: bool) -> None:
        """Refit the term after a step, from each row's scores without the term."""
        new = []
        for row, row_scores in scores:
            group = self._groups[row]
            decided = [comparison for comparison in comparisons(group) if comparison.strength]
            differences = _differences(group, self._features)
            for difference, (better, worse, strength) in zip(differences, decided, strict=True):
                weight = (strength if by_strength else 1) / len(decided)
                new.append([*difference, row_scores[better] - row_scores[worse], weight])
        self._recent = np.vstack([self._recent, *new])[-RECENT_PAIRS:]
        self._fit()

    def estimates(self) -> dict[str, Estimate]:
        """The points that the term gives for each doubling of a feature."""
        n = len(self._recent)
        ends = np.array([self._w, self._w - self._half_width, self._w + self._half_width]).T / self._scale[:, None]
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
        """Fit w to the recent pairs, as a change from the first fit."""
        self._w, self._half_width = self._first_w, np.zeros_like(self._first_w)
        if not len(self._recent):
            return
        differences, (margins, weights) = self._recent[:, :-2], self._recent[:, -2:].T
        content_margins = margins - differences @ style_slopes(differences, margins)
        standardised = differences / self._scale
        offsets = content_margins + standardised @ self._first_w
        change, self._half_width = winning_log_odds(standardised, weights / weights.mean(), offsets, PRIOR_SD)
        self._w = self._first_w + change


def rebalanced(groups: Sequence[Group], features: Sequence[Feature]) -> list[int]:
    """Draw as many row indices as there are rows, each in proportion to how surprising its label is from style alone.

    With weights of 1 − P(label | style) from a logistic fit, chosen and rejected responses have the same mean levels.
    """
    by_row = []
    with progress("rebalancing", len(groups)) as advance:
        for group in groups:
            by_row.append(_differences(group, features))
            advance(1)
    # A row counts once, however many pairs it holds.
    pair_weights = np.concatenate([np.ones(len(pairs)) / max(1, len(pairs)) for pairs in by_row])
    w = winning_log_odds(np.concatenate(by_row), pair_weights)[0]
    weights = np.array([expit(-pairs @ w).mean() if len(pairs) else 0.5 for pairs in by_row])
    # Even steps through the rows in order of their weight leave far less imbalance than independent draws would.
    order = np.argsort(weights, kind="stable")
    steps = (np.arange(len(groups)) + 0.5) * weights.mean()
    return sorted(order[np.searchsorted(np.cumsum(weights[order]), steps)].tolist())


def _differences(group: Group, features: Sequence[Feature]) -> NDArray:
    """The better response's style levels less the worse one's: [comparisons that are no tie, FEATURES]."""
    levels = style_levels(group.responses, features)
    return np.reshape([levels[a] - levels[b] for a, b, strength in comparisons(group) if strength], (-1, len(FEATURES)))
