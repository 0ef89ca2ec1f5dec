"""What a model's scores say on held-out responses that have thumbs or ratings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...data.records import clusters
from ...data.turns import as_text
from ...stats.concordance import concordance, concordance_gain
from ..engine.tokenised import Tokenised
from ..engine.trainer import Engine
from .pair_data import PairSet


class HeldOutRatings:
    """Accuracy here is over any two responses that are rated differently, whatever their prompts."""

    def __init__(self, rated: PairSet, rewards: Callable[[Engine, Sequence[Tokenised]], Tensor]) -> None:
        """`rewards` gives [groups, responses], padded."""
        self._rated, self._compute = rated, rewards
        self._sizes = [len(group.targets) for group in rated.groups]
        self._targets = np.array([target for group in rated.groups for target in group.targets])
        self._lengths = np.array([len(as_text(response)) for group in rated.groups for response in group.responses])
        self._languages = np.repeat([group.language for group in rated.groups], self._sizes)
        self._clusters = np.repeat(clusters(rated.groups), self._sizes)

    def measures(self, engine: Engine) -> dict[str, Any]:
        table = self._compute(engine, self._rated.pairs).double().numpy()
        scores = np.concatenate([row[:size] for row, size in zip(table, self._sizes, strict=True)])
        figures = self._rated.counts | self._by_language(scores)
        return figures | {
            "longer": self._by_language(self._lengths),
            "gain_over_longer": concordance_gain(scores, self._lengths, self._targets, self._clusters.tolist()),
        }

    def _by_language(self, scores: NDArray) -> dict[str, Any]:
        def accuracy(part: NDArray | slice) -> Any:
            return concordance(scores[part], self._targets[part], self._clusters[part].tolist())

        languages = {name: accuracy(self._languages == name) for name in np.unique(self._languages).tolist()}
        return {"accuracy": accuracy(slice(None)), "languages": languages}
