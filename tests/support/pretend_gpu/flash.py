"""FlashAttention-2 in its variable-length form, with the demands that CUDA's kernel makes of its arguments.

Queries are [tokens, heads, size], and keys and values [keys, key heads, size]. Whatever the real kernel leaves
unwritten, such as the rows of no sequence, is NaN here.
"""

from dataclasses import dataclass

import torch

from . import attention
from .dispatch import kernel_of
from .operators import HALF, aten


@dataclass(frozen=True)
class Padded:
    """Where the tokens of some sequences lie in a packed tensor. Both fields are [sequences, longest]."""

    places: torch.Tensor
    real: torch.Tensor

    @classmethod
    def of(cls, starts, lengths):
        steps = torch.arange(int(lengths.max()))
        real = steps < lengths[:, None]
        return cls((starts[:, None] + steps) * real, real)

    def read(self, packed):
        """From [tokens, heads, ...] to [sequences, heads, longest, ...], with zeros as padding."""
        padded = packed[self.places]
        padded[~self.real] = 0
        return padded.transpose(1, 2)

    def write(self, packed, padded):
        packed[self.places[self.real]] = padded.transpose(1, 2)[self.real]


@kernel_of(aten._flash_attention_forward.default)
def forward(
    q, k, v, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, return_debug_mask,
    *, scale=None, window_size_left=None, window_size_right=None, seqused_k=None, num_splits=None,
):  # fmt: skip
    check(q, k, v, dropout_p)
    out, lse = torch.full_like(q, torch.nan), torch.full((q.shape[1], len(q)), torch.nan, dtype=torch.float32)
    window = (window_size_left, 0 if is_causal else window_size_right)
    for queries, keys, bias in _batches(cum_seq_q, cum_seq_k, seqused_k, max_q, max_k, window):
        batch_out, batch_lse = attention.forward(queries.read(q), keys.read(k), keys.read(v), bias, scale)
        queries.write(out, batch_out)
        queries.write(lse.T, batch_lse)
    return out, lse, *random_state(), q.new_empty(0)


@kernel_of(aten._flash_attention_backward.default)
def backward(
    grad, q, k, v, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, rng_state, unused,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    check(q, k, v, dropout_p)
    require(grad.dtype == out.dtype == q.dtype, "query, out and dout must have the same dtype")
    require(grad.shape == out.shape == q.shape, "out and dout must have the shape of query")
    is_laid_out = lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    require(is_laid_out, "logsumexp is read as contiguous fp32 of [heads, tokens]")
    of_q, of_k, of_v = (torch.full_like(tensor, torch.nan) for tensor in (q, k, v))
    window = (window_size_left, 0 if is_causal else window_size_right)
    for queries, keys, bias in _batches(cum_seq_q, cum_seq_k, None, max_q, max_k, window):
        inputs = queries.read(grad), queries.read(q), keys.read(k), keys.read(v), queries.read(out), queries.read(lse.T)
        gradients = attention.backward(*inputs, bias, scale)
        for side, packed, gradient in zip((queries, keys, keys), (of_q, of_k, of_v), gradients, strict=True):
            side.write(packed, gradient)
    return of_q, of_k, of_v


def _batches(cum_seq_q, cum_seq_k, seqused_k, max_q, max_k, window):
    """Yields the queries, keys and bias of sequences whose lengths are within a factor of four of each other."""
    require(cum_seq_q is not None and cum_seq_k is not None, "the pretend GPU has only the variable-length form")
    for given in (cum_seq_q, cum_seq_k, *([] if seqused_k is None else [seqused_k])):
        require(given.dtype == torch.int32 and given.is_contiguous(), "sequence lengths must be contiguous int32")
    q_lengths, k_lengths = cum_seq_q.diff(), cum_seq_k.diff() if seqused_k is None else seqused_k
    require(0 < len(q_lengths) == len(k_lengths) == len(cum_seq_k) - 1, "queries and keys need one batch size")
    require(min(q_lengths.min(), k_lengths.min()) >= 0, "a sequence has a negative length")
    require(q_lengths.max() <= max_q and k_lengths.max() <= max_k, "a sequence is longer than max_q or max_k")
    sizes = 64 * (q_lengths.clamp(min=1).log2() // 2) + k_lengths.clamp(min=1).log2() // 2
    left, right = window
    for size in sizes.unique():
        chosen = (sizes == size).nonzero()[:, 0]
        queries, keys = Padded.of(cum_seq_q[chosen], q_lengths[chosen]), Padded.of(cum_seq_k[chosen], k_lengths[chosen])
        # The last query of a sequence stands at its last key.
        positions = torch.arange(queries.real.shape[1]) + (k_lengths - q_lengths)[chosen, None]
        ahead = torch.arange(keys.real.shape[1]) - positions[..., None]
        visible = queries.real[..., None] & keys.real[:, None]
        if left is not None and 0 <= left < max_k:
            visible &= ahead >= -left
        if right is not None and 0 <= right < max_k:
            visible &= ahead <= right
        yield queries, keys, attention.bias_of(visible)[:, None]


def check(q, k, v, dropout_p):
    """What FlashAttention and cuDNN both demand."""
    require(q.dtype in HALF, "FlashAttention and cuDNN only support fp16 and bf16 data type")
    require(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    require(q.stride(-1) == k.stride(-1) == v.stride(-1) == 1, "Input tensor must have contiguous last dimension")
    require(q.shape[-1] <= 256 and q.shape[-1] % 8 == 0, "head size must be a multiple of 8, and at most 256")
    require(q.shape[1] % k.shape[1] == 0, "Number of heads in key/value must divide number of heads in query")
    require(k.shape == v.shape and k.shape[-1] == q.shape[-1], "key and value must have one shape and query's size")
    require(not dropout_p, "the pretend GPU has no dropout in attention")


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def random_state():
    return torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
