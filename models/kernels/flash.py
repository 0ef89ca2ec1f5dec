"""Calls of torch's fused attention kernels for CUDA. Imports only torch.

They also give the log-sum-exp of each query's scores, which we need to add up attention that was computed in parts.
The operators are private, so `checks.py` tests them before use.

Queries and outputs are [tokens, heads, head size], keys and values [tokens, key heads, head size], and a log-sum-exp
is [heads, tokens] in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..private import of_torch
from ..uploads import upload

Gradients = tuple[Tensor, Tensor, Tensor]  # Of queries, keys and values.


class Attended(NamedTuple):
    output: Tensor
    lse: Tensor
    state: tuple[Any, ...]
    """What else the kernel wants back in its backward pass."""


def starts_of(lengths: Sequence[int], device: torch.device) -> Tensor:
    """[sequences + 1]: where each sequence starts, and where the last one ends."""
    return upload(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


@dataclass(frozen=True)
class FlashCall:
    """Many sequences in one call of the flash kernel, which needs no preparation for a new length."""

    query_starts: Tensor
    key_starts: Tensor
    most_queries: int
    most_keys: int
    causal: bool = False
    """Whether attention is causal, with a sequence's queries as its last tokens."""
    window: int | None = None
    key_counts: Tensor | None = None
    """The number of each sequence's keys, where they lie apart in a cache. There is no backward pass with it."""

    @classmethod
    def of(
        cls, queries: Sequence[int], keys: Sequence[int], device: torch.device, causal: bool, window: int | None = None
    ) -> "FlashCall":
        """The call for sequences that follow each other, given by their numbers of queries and of keys."""
        return cls(starts_of(queries, device), starts_of(keys, device), max(queries), max(keys), causal, window)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
        result = of_torch.flash_forward((q, k, v), self._sequences(), self.causal, self.window, scale, self.key_counts)
        return Attended(*result)

    def backward(self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, scale: float) -> Gradients:
        return of_torch.flash_backward(gradient, (q, k, v), result, self._sequences(), self.causal, self.window, scale)

    def _sequences(self) -> of_torch.Sequences:
        return self.query_starts, self.key_starts, self.most_queries, self.most_keys


class CudnnCall:
    """One causal sequence in cuDNN's kernel, which is faster on Hopper, but builds a plan for each new length."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
        return Attended(*of_torch.cudnn_forward((q, k, v), scale))

    def backward(self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, scale: float) -> Gradients:
        return of_torch.cudnn_backward(gradient, (q, k, v), result, scale)
