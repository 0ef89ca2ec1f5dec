"""What a model's margins on held-out pairs say: accuracy in each slice, beside the rule "pick the longer"."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit

from ...data.labels import domain_of
from ...data.records import Group, clusters, one_spelling
from ...data.text.language_names import in_words
from ...data.text.style_features import FEATURES, style_counts
from ...data.turns import as_text
from ...stats.bootstrap import accuracy_by_length
from ...stats.diagnosis import Diagnosis
from ...stats.intervals import Estimate, mean, rate
from ...stats.regression import normalised_difference, style_coefficients

log = logging.getLogger(__name__)

MOST_SLICES = 500
CONFIDENCE_BINS = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


class Validation:
    """Figures for a summary, from a model's margins on held-out pairs.

    `margins` are [pairs]: by how much the model prefers each pair's chosen response. A margin of 0 is no win.
    """

    def __init__(self, pairs: Sequence[Group], truncated: Sequence[bool] = ()) -> None:
        self._truncated = np.array(truncated or [False] * len(pairs))
        self._pairs, self._cluster = pairs, np.array(clusters(pairs))
        languages, domains, strengths, chosen_is_longer = [], [], [], []
        for pair in pairs:
            languages.append(pair.language)
            domains.append(domain_of(pair))
            strengths.append(f"{pair.strength:g}")
            chosen, rejected = map(as_text, pair.responses)
            chosen_is_longer.append(len(chosen) > len(rejected))
        self._slices = {"languages": languages, "domains": one_spelling(domains), "strengths": strengths}
        for name, labels in self._slices.items():
            if len(set(labels)) > MOST_SLICES:
                log.warning("The held-out rows have %d %s, too many to show apart.", len(set(labels)), name)
                self._slices[name] = ["all"] * len(labels)
        self._longer = np.array(chosen_is_longer)

    def accuracy(self, margins: NDArray) -> dict[str, Any]:
        wins, cluster = margins > 0, self._cluster.tolist()
        figures = self._by_slice(wins) | {
            "longer": self._by_slice(self._longer),
            "gain_over_longer": mean(wins.astype(float) - self._longer, cluster),
            "by_length": accuracy_by_length(wins, self._longer, cluster),
        }
        by_truncation = self._diagnosis(margins).by_truncation()
        return figures | {"by_truncation": by_truncation} if by_truncation else figures

    def explanations(self, margins: NDArray) -> list[str]:
        diagnosis = self._diagnosis(margins)
        return [*diagnosis.on_learning(self._longer), *diagnosis.on_truncation()]

    def is_poor(self, margins: NDArray) -> bool:
        """Whether the margins show no judgment, or none beyond length."""
        return any(self._diagnosis(margins).on_learning(self._longer))

    def _diagnosis(self, margins: NDArray) -> Diagnosis:
        return Diagnosis(
            margins > 0, self._truncated, list(map(in_words, self._slices["languages"])), self._cluster.tolist()
        )

    def share(self, hits: NDArray) -> Estimate:
        return rate(hits, self._cluster.tolist())

    def calibration(self, margins: NDArray) -> dict[str, Any]:
        """How well confidence matches accuracy. σ(margin) is the model's probability for the chosen response."""
        confidence, wins, cluster = expit(np.abs(margins)), margins > 0, self._cluster.tolist()
        bins = np.digitize(confidence, CONFIDENCE_BINS[1:-1])
        return {
            "overconfidence": mean(confidence - wins, cluster),
            "log_loss": mean(-log_expit(margins), cluster),
            "accuracy_by_confidence": {
                "{:.1f} to {:.1f}".format(*CONFIDENCE_BINS[place : place + 2]): self._rate(wins, bins == place)
                for place in np.unique(bins)
            },
        }

    def style(self, margins: NDArray) -> dict[str, Estimate]:
        """The model's taste for each feature, with the label held fixed, as in the `style` job."""
        features = np.array([style_counts(pair.responses) for pair in self._pairs])
        differences = normalised_difference(features[:, 0], features[:, 1])
        wins = (np.sign(margins) + 1) / 2
        coefficients = style_coefficients(differences, wins, self._cluster.tolist(), np.ones(len(differences)))
        return dict(zip(FEATURES, coefficients, strict=True))

    def _by_slice(self, wins: NDArray) -> dict[str, Any]:
        figures: dict[str, Any] = {"accuracy": self.share(wins)}
        for name, labels in self._slices.items():
            figures[name] = {label: self._rate(wins, np.array(labels) == label) for label in sorted(set(labels))}
        return figures

    def _rate(self, wins: NDArray, mask: NDArray) -> Estimate:
        return rate(wins[mask], self._cluster[mask].tolist())
