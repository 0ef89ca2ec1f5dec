"""Partial pooling: a row's coefficients are shared ones plus a difference for each kind that the row is of."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

MOST_KINDS = 40  # Of one factor. Rows of rarer kinds take the shared coefficients.
IMAGINED_PAIRS = 16  # In a fit by least squares, a kind's difference from the others is taken as 0 in this many more.


class Pooling:
    """The kinds of some factors, such as the languages and the sources.

    A fit has `blocks` sets of coefficients: the shared one, and then each kind's difference from it. A prior holds the
    differences near 0, so a kind with few rows stays close to the others. A factor with one kind has no block.
    """

    def __init__(self, factors: Sequence[Sequence[Hashable]]) -> None:
        """Each of the `factors` gives the kind of every row."""
        self._block_of: dict[tuple[int, Hashable], int] = {}
        for factor, kinds in enumerate(factors):
            if len(counts := Counter(kinds)) > 1:
                for kind, _ in counts.most_common(MOST_KINDS):
                    self._block_of[factor, kind] = 1 + len(self._block_of)
        self.blocks = 1 + len(self._block_of)

    def blocks_of(self, factor: int) -> dict[Hashable, int]:
        """The block of each kind of the factor at this place."""
        return {kind: block for (place, kind), block in self._block_of.items() if place == factor}

    def membership(self, kinds: Sequence[Hashable]) -> NDArray:
        """[blocks]: 1 for the blocks that apply to a row of these kinds, one of each factor, and 0 for the others."""
        applies = np.zeros(self.blocks)
        applies[[0, *(self._block_of.get(kind, 0) for kind in enumerate(kinds))]] = 1
        return applies

    def per_column(self, shared: float, difference: float, features: int) -> NDArray:
        """[blocks × features]: one value for the shared coefficients' columns, and another for the differences'."""
        return np.repeat([shared] + [difference] * (self.blocks - 1), features)


def in_blocks(s: NDArray, membership: NDArray) -> NDArray:
    """The columns of a pooled fit, [rows, blocks × features], from `s` [rows, features] and [rows, blocks]."""
    return (membership[:, :, None] * s[:, None, :]).reshape(len(s), membership.shape[1] * s.shape[1])
