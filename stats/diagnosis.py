"""Sentences that explain a reward's accuracy on pairs: that it knows nothing or only length, or that text was cut."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .bootstrap import Bootstrap, Outcomes, accuracy_by_length, p_of_difference
from .intervals import Estimate, cluster_codes, mean, rate
from .significance import LEVEL, holm, sign_beyond_chance
from .wording import counted, percent

WORTH_HAVING = 0.65  # An interval that holds both chance and this accuracy decides nothing.
MORE_TRUNCATED = 0.1  # By this much a language's truncated share must exceed the others' to be a possible cause.


class Diagnosis:
    """The arguments are [pairs]: whether the reward was right, and what is known of each pair."""

    def __init__(
        self, wins: NDArray, truncated: NDArray, languages: Sequence[str], clusters: Sequence[Hashable]
    ) -> None:
        self._wins, self._truncated, self._languages = wins.astype(float), truncated.astype(bool), np.array(languages)
        self._clusters = cluster_codes(clusters, len(wins))

    def by_truncation(self) -> dict[str, Estimate]:
        """Accuracy on the truncated pairs and on the whole ones. It is empty unless there are both."""
        if self._truncated.all() or not self._truncated.any():
            return {}
        return {"truncated": self._accuracy(self._truncated), "whole": self._accuracy(~self._truncated)}

    def on_learning(self, winner_is_longer: NDArray) -> Iterator[str]:
        """Say so if the reward knows only length, or nothing. A reward that knows more gets no sentence."""
        clusters = self._clusters.tolist()
        accuracy, by_length = rate(self._wins, clusters), accuracy_by_length(self._wins, winner_is_longer, clusters)
        longer, others = by_length["winner_longer"], by_length["others"]
        beats_length = sign_beyond_chance(mean(self._wins - winner_is_longer, clusters)) > 0
        likes_length = sign_beyond_chance(longer, 0.5) > 0 and sign_beyond_chance(by_length["gap"]) > 0
        if likes_length and sign_beyond_chance(others, 0.5) <= 0 and not beats_length:
            yield (
                f"The reward mostly follows length, and is no better than picking the longer. It is right on "
                f"{percent(longer)} of the pairs whose winner is longer, and on {percent(others)} of the rest."
            )
        elif sign_beyond_chance(accuracy, 0.5) < 0:
            yield (
                f"The reward is below chance, at {percent(accuracy)}. Equal scores count as wrong. Check that the "
                "labels are not reversed."
            )
        elif sign_beyond_chance(accuracy, 0.5) > 0:
            return
        elif (accuracy["high"] or 1) >= WORTH_HAVING:
            yield f"{counted(accuracy['n'], 'pairs')} cannot show whether the reward is better than chance."
        else:
            yield f"The reward has learned nothing that these pairs show: {percent(accuracy)} is chance."
        if self._truncated.mean() > 0.5:
            yield f"Truncation may be the cause: it has cut {self._truncated.mean():.0%} of the pairs."

    def on_truncation(self) -> Iterator[str]:
        """Say where truncation costs accuracy, and name the languages whose lag it may explain."""
        if not (split := self.by_truncation()):
            return
        lost = Bootstrap(self._clusters).difference(self._outcomes(~self._truncated), self._outcomes(self._truncated))
        if sign_beyond_chance(lost) > 0:
            truncated, whole = map(percent, split.values())
            yield f"Accuracy is {truncated} on the truncated pairs, and {whole} on the whole ones."
        parts = {str(name): self._languages == name for name in np.unique(self._languages)}
        tested = {name: p_of_difference(self._outcomes(part), self._outcomes(~part)) for name, part in parts.items()}
        for name, p in holm(tested).items():
            part = parts[name]
            if p >= LEVEL or self._wins[part].mean() > self._wins[~part].mean():
                continue
            here, elsewhere = self._truncated[part].mean(), self._truncated[~part].mean()
            if here >= elsewhere + MORE_TRUNCATED:
                uncut = self._accuracy(part & ~self._truncated)
                yield (
                    f"Truncation may explain why {name} is behind: it has cut {here:.0%} of its pairs, and "
                    f"{elsewhere:.0%} of the others."
                    + (f" On its whole pairs, accuracy is {percent(uncut)}." if uncut["n"] else "")
                )

    def _accuracy(self, part: NDArray) -> Estimate:
        return rate(self._wins[part], self._clusters[part].tolist())

    def _outcomes(self, part: NDArray) -> Outcomes:
        return Outcomes.alike(self._wins[part], self._clusters[part])
