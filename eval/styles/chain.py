"""Style along the chain from data to reward to policies, for all rows or for those of one language."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...data.text.style_features import FEATURES
from ...stats.bootstrap import accuracy_by_length
from ...stats.intervals import Estimate, difference, mean, rate
from ...stats.regression import normalised_difference, style_coefficients
from ..comparing.comparison import BASELINE
from .restyling import CHANGES


@dataclass(frozen=True)
class Measured:
    """Each field has a place for each pair, probe or response."""

    language: NDArray
    cluster: NDArray

    def of(self, language: str | None) -> NDArray:
        return np.full(len(self.language), True) if language is None else self.language == language


@dataclass(frozen=True)
class Pairs(Measured):
    counts: NDArray
    """[pairs, 2, FEATURES], the chosen response first."""
    winner_is_longer: NDArray
    decided: NDArray
    margins: NDArray | None = None
    """The reward's, and NaN where it failed."""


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


def analyse(pairs: Pairs, probes: Probes | None, responses: Responses | None, language: str | None) -> dict[str, Any]:
    own, s = pairs.of(language), normalised_difference(pairs.counts[:, 0], pairs.counts[:, 1])
    decided = own & pairs.decided
    cluster, gaps = pairs.cluster[decided].tolist(), pairs.counts[decided, 0] - pairs.counts[decided, 1]
    found: dict[str, Any] = {
        "data": _by_feature(style_coefficients(s[decided], np.ones(len(cluster)), cluster)),
        "skew": _by_feature([mean(column, cluster) for column in gaps.T]),
    }
    if pairs.margins is not None:
        known = own & ~np.isnan(pairs.margins)
        wins = (np.sign(pairs.margins[known]) + 1) / 2
        # The label is held fixed, so this is the reward's taste beyond agreeing with the data.
        coefficients = style_coefficients(s[known], wins, pairs.cluster[known].tolist(), pairs.decided[known])
        known &= decided
        by_length = (pairs.margins[known] > 0, pairs.winner_is_longer[known], pairs.cluster[known].tolist())
        found |= {"reward": _by_feature(coefficients), "reward_accuracy": accuracy_by_length(*by_length)}
    if probes:
        usable = probes.of(language) & ~np.isnan(probes.effects)
        parts = {name: usable & (probes.change == name) for name in CHANGES}
        parts = {name: (probes.effects[p], probes.cluster[p].tolist()) for name, p in parts.items() if p.any()}
        found["changes"] = {name: mean(*part) for name, part in parts.items()}
        found["changes_preferred"] = {name: rate((np.sign(x) + 1) / 2, c) for name, (x, c) in parts.items()}
    if responses and responses.of(language).any():
        found["prompts"] = len(set(responses.cluster[responses.of(language)].tolist()))
        found["policies"] = {name: _policy(responses, name, language, found["skew"]) for name in responses.tables}
    return found


def _policy(responses: Responses, name: str, language: str | None, skew: dict[str, Estimate]) -> dict[str, Any]:
    def means(table: NDArray) -> dict[str, Estimate]:
        known = (responses.of(language) & ~np.isnan(column) for column in table.T)
        columns = zip(responses.keys, table.T, known, strict=True)
        return {key: mean(column[own], responses.cluster[own].tolist()) for key, column, own in columns}

    found = {"mean": means(responses.tables[name])}
    if BASELINE in responses.tables and name != BASELINE:
        change = means(responses.tables[name] - responses.tables[BASELINE])
        found |= {"change": change, "excess": {key: difference(change[key], skew[key]) for key in FEATURES}}
    return found


def _by_feature(estimates: list[Estimate]) -> dict[str, Estimate]:
    return dict(zip(FEATURES, estimates, strict=True))
