"""Two ways to keep a model from learning its data's taste in style: a term in the score, and rebalanced rows."""

from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file
from scipy.special import expit

from ...core.progress import progress
from ...data.labels import comparisons, domain_of
from ...data.records import Group, label_key
from ...data.text.style_features import FEATURES, Feature, style_levels
from ...stats.intervals import Estimate, unknown
from ...stats.pooling import IMAGINED_PAIRS, Pooling, in_blocks
from ...stats.regression import PRIOR_SD, deviations, style_slopes, winning_log_odds

Factor = Literal["language", "source"]
# The second also has each recent pair's languages and sources. One term for all rows is saved as the first.
SINGLE_STATE_FILE, POOLED_STATE_FILE = "style_term-v1.safetensors", "style_term-v2.safetensors"
FIRST_ROWS, RECENT_PAIRS = 4096, 2048
# In log-odds for a deviation of a feature: how far a language or a source is expected to be from the others, and how
# far the term is expected to move from its first fit.
SPREAD_SD, CHANGE_SD = 0.5, 0.3


class StyleTerm:
    """w · levels, which is added to each score in training and dropped afterwards.

    A w that was trained with the model would share the bias with it in no particular way. One that is fitted to the
    labels alone is too small, since the content that it cannot see blurs them, and the model would learn the rest. So
    after each step w is fitted to the recent labels, beside what style leaves unexplained of the model's margins.

    Each language and source has its own w, partly pooled. One w for all would be too large where style counts least,
    and the model would make up for that by learning the opposite taste there.
    """

    def __init__(self, groups: Sequence[Group], features: Sequence[Feature], by: Sequence[Factor]) -> None:
        self._groups, self._features = groups, features
        self._start(by)

    def _start(self, by: Sequence[Factor]) -> None:
        """Fit w to the labels alone."""
        groups, self._by = self._groups, by
        self._pooling = Pooling(list(zip(*map(self._kinds, groups), strict=True)) if by else [])
        differences, memberships = [], []
        for row in np.random.default_rng(0).permutation(len(groups))[:FIRST_ROWS].tolist():
            group = groups[row]
            differences.append(_differences(group, self._features))
            memberships += [self._membership(group)] * len(differences[-1])
        first = np.concatenate(differences)
        self._scale = deviations(first)
        columns = in_blocks(first / self._scale, np.array(memberships).reshape(len(first), self._pooling.blocks))
        prior_sd = self._pooling.per_column(PRIOR_SD, SPREAD_SD, len(FEATURES))
        self._w = self._first_w = winning_log_odds(columns, np.ones(len(first)), prior_sd=prior_sd)[0]
        self._recent = np.zeros((0, len(FEATURES) + 2))  # Each pair's differences, margin and weight.
        self._recent_memberships = np.zeros((0, self._pooling.blocks))

    def of(self, row: int) -> list[float]:
        """The term for each response of a row."""
        group = self._groups[row]
        w = self._membership(group) @ self._w.reshape(-1, len(FEATURES))
        return (style_levels(group.responses, self._features) @ (w / self._scale)).tolist()

    def observe(self, scores: Iterable[tuple[int, list[float]]], by_strength: bool) -> None:
        """Refit the term after a step, from each row's scores without the term."""
        new, memberships = [], []
        for row, row_scores in scores:
            group = self._groups[row]
            decided = [comparison for comparison in comparisons(group) if comparison.strength]
            differences = _differences(group, self._features)
            for difference, (better, worse, strength) in zip(differences, decided, strict=True):
                weight = (strength if by_strength else 1) / len(decided)
                new.append([*difference, row_scores[better] - row_scores[worse], weight])
                memberships.append(self._membership(group))
        self._recent = np.vstack([self._recent, *new])[-RECENT_PAIRS:]
        self._recent_memberships = np.vstack([self._recent_memberships, *memberships])[-RECENT_PAIRS:]
        self._fit()

    def estimates(self) -> dict[str, Estimate]:
        """The points that the term gives for each doubling of a feature, on average over the recent pairs."""
        return self._mean_term(np.ones(len(self._recent), dtype=bool))

    def estimates_by_language(self) -> dict[str, dict[str, Estimate]]:
        """The same for each language that has a term of its own."""
        blocks = self._pooling.blocks_of(self._by.index("language")) if "language" in self._by else {}
        return {str(name): self._mean_term(self._recent_memberships[:, block] > 0) for name, block in blocks.items()}

    def save(self, checkpoint: Path) -> None:
        if self._pooling.blocks == 1:
            save_file({"recent": self._recent}, checkpoint / SINGLE_STATE_FILE)
        else:
            state = {"recent": self._recent, "memberships": self._recent_memberships}
            save_file(state, checkpoint / POOLED_STATE_FILE)

    def load(self, checkpoint: Path) -> None:
        """A checkpoint that was trained with one term for all rows goes on so."""
        if (checkpoint / POOLED_STATE_FILE).is_file():
            state = load_file(checkpoint / POOLED_STATE_FILE)
        else:
            self._start(by=())
            state = load_file(checkpoint / SINGLE_STATE_FILE)
            state["memberships"] = np.ones((len(state["recent"]), 1))
        if state["memberships"].shape[1] == self._pooling.blocks:  # `resume_from` may bring other languages.
            self._recent, self._recent_memberships = state["recent"], state["memberships"]
            self._fit()

    def _kinds(self, group: Group) -> tuple[Hashable, ...]:
        kinds = {"language": group.language, "source": (group.source, label_key(domain_of(group)))}
        return tuple(kinds[factor] for factor in self._by)

    def _membership(self, group: Group) -> NDArray:
        return self._pooling.membership(self._kinds(group))

    def _mean_term(self, part: NDArray) -> dict[str, Estimate]:
        """The mean term of a part of the recent pairs. A feature that never differs there has no estimate."""
        if not (n := int(part.sum())):
            return dict.fromkeys(FEATURES, unknown())
        sums = np.kron(self._recent_memberships[part].mean(0), np.eye(len(FEATURES)))
        half_widths = self._fit(sums) / self._scale
        values = sums @ self._w / self._scale
        differs = [column.any() for column in self._recent[part, :-2].T]
        return {
            name: Estimate(value=value, low=value - half, high=value + half, n=n) if known else unknown(n)
            for name, value, half, known in zip(FEATURES, values.tolist(), half_widths.tolist(), differs, strict=True)
        }

    def _fit(self, sums: NDArray | None = None) -> NDArray:
        """Fit w to the recent pairs, as a change from the first fit. Returns the half-widths of `sums @ w`."""
        if not len(self._recent):
            return np.zeros(0)
        differences, (margins, weights) = self._recent[:, :-2], self._recent[:, -2:].T
        columns = in_blocks(differences, self._recent_memberships)
        imagined = self._pooling.per_column(1, IMAGINED_PAIRS, len(FEATURES))
        content_margins = margins - columns @ style_slopes(columns, margins, imagined)
        standardised = in_blocks(differences / self._scale, self._recent_memberships)
        offsets = content_margins + standardised @ self._first_w
        change, half_widths = winning_log_odds(standardised, weights / weights.mean(), offsets, CHANGE_SD, sums)
        self._w = self._first_w + change
        return half_widths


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
