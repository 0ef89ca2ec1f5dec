"""A benchmark's items as columns, from which the accuracy of any part of them is taken."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ...stats.bootstrap import Bootstrap, Outcomes
from ...stats.intervals import Estimate, cluster_codes
from .languages import is_english
from .records import Item
from .rules.base import Rule

Key = Literal["language", "category", "subset"]


class Results:
    """The items' columns, and masks of their parts. Each is [items]."""

    def __init__(self, items: Sequence[Item], rule: Rule) -> None:
        self.items, self.rule = items, rule
        self.language, self.category, self.subset = (
            np.array([item[key] for item in items]) for key in ("language", "category", "subset")
        )
        self.correct = np.array([item["correct"] for item in items], dtype=float)
        self.cluster = cluster_codes([item["cluster"] for item in items], len(items))
        self.bootstrap = Bootstrap(self.cluster)
        self.translation = np.array(["task" in item for item in items])
        self.main = _or_else(~self.translation, self.translation)
        """All but the translation task, unless there is nothing else."""
        self.english = self.main & np.array([is_english(item["language"]) for item in items])
        self.counted = _or_else(self.main & ~self.english, self.main) if rule.languages else self.main
        """What the overall figure is taken over."""
        self.languages = {code: self.main & (self.language == code) for code in labels(self.language[self.main])}
        names = dict.fromkeys(self.category[self.main].tolist())
        self.categories = {name: self.main & (self.category == name) for name in names}
        language: tuple[Key, ...] = () if rule.pools_languages else ("language",)
        self._levels = [self._codes(*language), self._codes(*language, "category"), self._codes(*language, "subset")]
        self._subset_weight = np.array([rule.subset(item["subset"]).weight for item in items], dtype=float)

    def outcomes(self, part: NDArray, values: NDArray | None = None) -> Outcomes:
        """Weigh a part's `values`, by default what its items earned, as the rule says.

        Failures are left out, and the others of their subset take their weight.
        """
        values = self.correct if values is None else values
        part = np.flatnonzero(part & ~np.isnan(values))
        if self.rule.pooled or not len(part):
            return Outcomes.alike(values[part], self.cluster[part])
        language, category, subset = (codes[part] for codes in self._levels)
        weights = self._subset_weight[part] / np.bincount(subset)[subset]
        for codes in (category, language):
            weights /= np.bincount(codes, weights)[codes]
        return Outcomes(values[part], weights / weights.sum(), self.cluster[part])

    def accuracy(self, part: NDArray, values: NDArray | None = None) -> Estimate:
        return self.bootstrap.rate(self.outcomes(part, values))

    def by(self, names: NDArray, part: NDArray) -> dict[str, Estimate]:
        """A part's accuracy for each of the `names`, which is [items]."""
        return {name: self.accuracy(part & (names == name)) for name in labels(names[part])}

    def places(self, part: NDArray, *keys: Key) -> dict[Hashable, int]:
        """Each item's place, by its id and these keys. Items that are alike in them are told apart by their order."""
        seen: Counter[Hashable] = Counter()
        places = {}
        for index in np.flatnonzero(part).tolist():
            item = self.items[index]
            key = tuple(str(value).lower() for value in (item["id"], *(item[name] for name in keys)))
            seen[key] += 1
            places[key, seen[key]] = index
        return places

    def shared(self, ours: dict[Hashable, int], theirs: dict[Hashable, int]) -> NDArray:
        """[2, couples]: the places of the items that both have, and that neither failed on."""
        couples = np.array([(place, theirs[key]) for key, place in ours.items() if key in theirs], dtype=int)
        couples = couples.reshape(-1, 2)
        return couples[~np.isnan(self.correct[couples]).any(axis=1)].T

    def _codes(self, *keys: Key) -> NDArray:
        """Number the items so that those alike in these keys have one number."""
        return cluster_codes([tuple(item[key] for key in keys) for item in self.items], len(self.items))


def labels(names: NDArray) -> list[str]:
    return sorted(set(names.tolist()))


def _or_else(part: NDArray, otherwise: NDArray) -> NDArray:
    return part if part.any() else otherwise
