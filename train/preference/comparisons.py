"""The comparisons of a pass's pairs and ranked lists, as tensors that a pairwise loss can index."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...data.labels import Comparison
from ...models.uploads import upload
from ..engine.tokenised import Tokenised


@dataclass(frozen=True)
class Comparisons:
    """Every tensor is [comparisons]. A pair has one comparison, and a ranked list one for any two responses."""

    rows: int
    row: Tensor
    better: Tensor
    """The place of the better response, among all those of the pass."""
    worse: Tensor
    strength: Tensor
    """0 for a tie."""
    share: Tensor
    """One over its row's comparisons, so that a list weighs as much as a pair."""
    share_of_decided: Tensor
    """The same without the ties, which get 0."""

    @classmethod
    def of(cls, batch: Sequence[Tokenised], labels: Sequence[list[Comparison]], device: torch.device) -> "Comparisons":
        places, weights, first = [], [], 0
        for row, (example, label) in enumerate(zip(batch, labels, strict=True)):
            decided = sum(comparison.strength > 0 for comparison in label)
            for better, worse, strength in label:
                places.append((row, first + better, first + worse))
                weights.append((strength, 1 / len(label), 1 / decided if strength > 0 else 0))
            first += example.tokens.reply_count()
        row, better, worse = upload(torch.tensor(places, dtype=torch.long).view(-1, 3), device).unbind(1)
        strength, share, share_of_decided = upload(
            torch.tensor(weights, dtype=torch.float32).view(-1, 3), device
        ).unbind(1)
        return cls(len(batch), row, better, worse, strength, share, share_of_decided)

    def row_means(self, values: Tensor, ties: bool = True) -> Tensor:
        """[rows]: the mean of each row's values, which are [comparisons], with or without those of its `ties`."""
        weighted = values * (self.share if ties else self.share_of_decided)
        return weighted.new_zeros(self.rows).index_add(0, self.row, weighted)
