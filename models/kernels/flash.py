"""torch's fused attention kernels for CUDA, called directly. Imports only torch.

The public functions hide the log-sum-exp of each query's scores, or give no gradient for it. We need it to add up
attention that was computed in parts. These operators are private, so `checks.py` tests them before use.

Queries and outputs are [tokens, heads, head size], keys and values [tokens, key heads, head size], and a log-sum-exp
is [heads, tokens] in fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..uploads import upload

aten: Any = torch.ops.aten

Gradients = tuple[Tensor, Tensor, Tensor]  # Of queries, keys and values.


@dataclass(frozen=True)
class Attended:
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
    """A sequence's queries are then its last tokens."""
    window: int | None = None
    key_counts: Tensor | None = None
    """For keys that lie anywhere in a cache. There is no backward pass with it."""

    @classmethod
    def of(
        cls, queries: Sequence[int], keys: Sequence[int], device: torch.device, causal: bool, window: int | None = None
    ) -> "FlashCall":
        """For sequences that follow each other, given by their numbers of queries and of keys."""
        return cls(starts_of(queries, device), starts_of(keys, device), max(queries), max(keys), causal, window)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
        output, lse, *state, _ = aten._flash_attention_forward(
            q, k, v, *self._arguments(), False, scale=scale, seqused_k=self.key_counts, **self._window()
        )
        return Attended(output, lse, tuple(state))

    def backward(self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, scale: float) -> Gradients:
        tensors = (gradient, q, k, v, result.output, result.lse.contiguous())
        return aten._flash_attention_backward(
            *tensors, *self._arguments(), *result.state, scale=scale, **self._window()
        )

    def _arguments(self) -> tuple[Any, ...]:
        dropout = 0.0
        return self.query_starts, self.key_starts, self.most_queries, self.most_keys, dropout, self.causal

    def _window(self) -> dict[str, int]:
        return {"window_size_left": self.window - 1, "window_size_right": 0} if self.window else {}


class CudnnCall:
    """One causal sequence in cuDNN's kernel, which is faster on Hopper, but builds a plan for each new length."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Attended:
        output, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
            *map(_as_batch, (q, k, v)), None, True, 0.0, True, False, scale=scale
        )
        return Attended(output[0].transpose(0, 1), lse.view(q.shape[1], -1), (lse.shape, seed, offset, None, *sizes))

    def backward(self, gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Attended, scale: float) -> Gradients:
        lse_shape, *state = result.state
        tensors = (*map(_as_batch, (gradient, q, k, v, result.output)), result.lse.contiguous().view(lse_shape))
        gradients = aten._scaled_dot_product_cudnn_attention_backward(*tensors, *state, 0.0, True, scale=scale)
        of_q, of_k, of_v = (batch[0].transpose(0, 1) for batch in gradients)
        return of_q, of_k, of_v


def _as_batch(tokens: Tensor) -> Tensor:
    return tokens[None].transpose(1, 2)
