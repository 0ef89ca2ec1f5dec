"""Style along the chain from data to reward to policies, for all rows or for those of one language."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...data.text.style_features import FEATURES
from ...stats.bootstrap import accuracy_by_length
from ...stats.intervals import Estimate, difference, mean, rate
from ...stats.regression import normalised_difference, style_coefficients
from ..comparing.records import BASELINE
from ..summaries import Estimates, StyleAnalysis, StyleOfPolicy
from .restyling import CHANGES


@dataclass(frozen=True)
class Measured:
    """Measurements as columns: each field has a place for each pair, probe or response."""

    language: NDArray
    cluster: NDArray

    def of(self, language: str | None) -> NDArray:
        """The mask of one language's entries, or of all."""
        return np.full(len(self.language), True) if language is None else self.language == language


@dataclass(frozen=True)
class Pairs(Measured):
    counts: NDArray
    """[pairs, 2, FEATURES], the chosen response first."""
    winner_is_longer: NDArray
    decided: NDArray
    margins: NDArray | None = None
    """The chosen response's reward less the other's, and NaN where it failed."""


@dataclass(frozen=True)
class Probes(Measured):
    change: NDArray
    effects: NDArray
    """The changed response's score less the original's, in typical margins. NaN is a failure."""


@dataclass(frozen=True)
class Responses(Measured):
    keys: list[str]
    tables: dict[str, NDArray]
    """By policy, [responses, keys]."""


def analyse(pairs: Pairs, probes: Probes | None, responses: Responses | None, language: str | None) -> StyleAnalysis:
    """Estimate each feature's part in the labels, in the reward and in the policies. No `language` means all."""
    in_language, s = pairs.of(language), normalised_difference(pairs.counts[:, 0], pairs.counts[:, 1])
    decided = in_language & pairs.decided
    cluster, gaps = pairs.cluster[decided].tolist(), pairs.counts[decided, 0] - pairs.counts[decided, 1]
    analysis: StyleAnalysis = {
        "data": _by_feature(style_coefficients(s[decided], np.ones(len(cluster)), cluster)),
        "skew": _by_feature([mean(column, cluster) for column in gaps.T]),
    }
    if pairs.margins is not None:
        known = in_language & ~np.isnan(pairs.margins)
        wins = (np.sign(pairs.margins[known]) + 1) / 2
        # The label is held fixed, so this is the reward's taste beyond agreeing with the data.
        coefficients = style_coefficients(s[known], wins, pairs.cluster[known].tolist(), pairs.decided[known])
        analysis["reward"] = _by_feature(coefficients)
        known &= decided
        analysis["reward_accuracy"] = accuracy_by_length(
            pairs.margins[known] > 0, pairs.winner_is_longer[known], pairs.cluster[known].tolist()
        )
    if probes:
        analysis["changes"], analysis["changes_preferred"] = _effects(probes, language)
    if responses and responses.of(language).any():
        skew = analysis["skew"]
        analysis["prompts"] = len(set(responses.cluster[responses.of(language)].tolist()))
        analysis["policies"] = {name: _policy(responses, name, language, skew) for name in responses.tables}
    return analysis


def _effects(probes: Probes, language: str | None) -> tuple[Estimates, Estimates]:
    """Each change's mean effect on the score, and how often the reward prefers the changed response."""
    usable = probes.of(language) & ~np.isnan(probes.effects)
    means, preferred = {}, {}
    for name in CHANGES:
        if (tried := usable & (probes.change == name)).any():
            effects, clusters = probes.effects[tried], probes.cluster[tried].tolist()
            means[name], preferred[name] = mean(effects, clusters), rate((np.sign(effects) + 1) / 2, clusters)
    return means, preferred


def _policy(responses: Responses, name: str, language: str | None, skew: Estimates) -> StyleOfPolicy:
    def means(table: NDArray) -> Estimates:
        by_key = {}
        for key, column in zip(responses.keys, table.T, strict=True):
            known = responses.of(language) & ~np.isnan(column)
            by_key[key] = mean(column[known], responses.cluster[known].tolist())
        return by_key

    policy: StyleOfPolicy = {"mean": means(responses.tables[name])}
    if BASELINE in responses.tables and name != BASELINE:
        change = policy["change"] = means(responses.tables[name] - responses.tables[BASELINE])
        policy["excess"] = {feature: difference(change[feature], skew[feature]) for feature in FEATURES}
    return policy


def _by_feature(estimates: list[Estimate]) -> Estimates:
    return dict(zip(FEATURES, estimates, strict=True))
