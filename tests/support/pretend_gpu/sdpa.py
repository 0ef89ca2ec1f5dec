"""`scaled_dot_product_attention`, which chooses among its kernels as on an H100, and those kernels.

Tensors are [batch, heads, tokens, size].
"""

import torch
from torch.backends import cuda as backends
from torch.nn.functional import pad

from . import attention, flash
from .dispatch import kernel_of, register_composite
from .operators import HALF, aten


def can_use_cudnn(params, debug=False):
    q, k = params.query, params.key
    fits = q.shape[-1] <= 256 and q.shape[-1] % 8 == 0 and q.shape[-1] == params.value.shape[-1] and k.shape[2] > 1
    return backends.cudnn_sdp_enabled() and _is_fusable(params) and q.dtype in HALF and fits


def can_use_flash(params, debug=False):
    q, k = params.query, params.key
    is_plain = params.attn_mask is None and not (params.is_causal and q.shape[2] != k.shape[2])
    fits = q.dtype in HALF and q.shape[-1] == params.value.shape[-1] <= 256
    return backends.flash_sdp_enabled() and _is_fusable(params) and is_plain and fits


def _can_use_efficient(params):
    has_own_keys = params.query.shape[1] == params.key.shape[1]
    return backends.mem_efficient_sdp_enabled() and _is_fusable(params) and has_own_keys


def _is_fusable(params):
    q, k, v = params.query, params.key, params.value
    is_dense = all(tensor.is_cuda and tensor.dim() == 4 and tensor.stride(-1) == 1 for tensor in (q, k, v))
    learns_mask = params.attn_mask is not None and params.attn_mask.requires_grad
    return is_dense and (params.enable_gqa or q.shape[1] == k.shape[1]) and not params.dropout and not learns_mask


def _choose(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    flash.require(q.dtype == k.dtype == v.dtype, "Expected query, key, and value to have the same dtype")
    params = backends.SDPAParams(q, k, v, attn_mask, dropout_p, is_causal, enable_gqa)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, q.new_zeros(()), -torch.inf)
    if can_use_cudnn(params):
        return aten._scaled_dot_product_cudnn_attention(q, k, v, attn_mask, True, 0.0, is_causal, scale=scale)[0]
    if can_use_flash(params):
        size = q.shape[-1]
        q, k, v = (pad(tensor, (0, -size % 8)) if size % 8 else tensor for tensor in (q, k, v))
        scale = size**-0.5 if scale is None else scale
        return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal, scale=scale)[0][..., :size]
    if _can_use_efficient(params):
        return aten._scaled_dot_product_efficient_attention(q, k, v, attn_mask, True, 0.0, is_causal, scale=scale)[0]
    flash.require(backends.math_sdp_enabled(), "No available kernel. Aborting execution.")
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(q, k, v, attn_mask, dropout_p, is_causal, **options)[0]


register_composite(aten.scaled_dot_product_attention.default, _choose)


@kernel_of(aten._scaled_dot_product_cudnn_attention.default)
def _cudnn(q, k, v, mask, gives_lse, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    flash.check(q, k, v, dropout_p)
    out, lse = attention.forward(q, k, v, _bias(q, k, mask, is_causal), scale)
    lse = lse[..., None] if gives_lse else None
    return torch.empty_like(q).copy_(out), lse, None, None, q.shape[2], k.shape[2], *_seed_and_offset(), None


@kernel_of(aten._scaled_dot_product_cudnn_attention_backward.default)
def _cudnn_backward(
    grad, q, k, v, out, lse, seed, offset, mask, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, *, scale=None
):
    flash.check(q, k, v, dropout_p)
    flash.require(grad.dtype == out.dtype == q.dtype, "query, out and grad_out must have the same dtype")
    is_laid_out = lse.dtype == torch.float32 and lse.shape == (*q.shape[:3], 1)
    flash.require(is_laid_out, "logsumexp must be fp32 of [batch, heads, tokens, 1]")
    return attention.backward(grad, q, k, v, out, lse[..., 0], _bias(q, k, mask, is_causal), scale)


@kernel_of(aten._scaled_dot_product_flash_attention.default)
def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    flash.check(q, k, v, dropout_p)
    out, lse = attention.forward(q, k, v, _bias(q, k, None, is_causal, from_the_end=True), scale)
    return torch.empty_like(q).copy_(out), lse, None, None, q.shape[2], k.shape[2], *flash.random_state(), None


@kernel_of(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_backward(
    grad, q, k, v, out, lse, cum_seq_q, cum_seq_k, max_q, max_k, dropout_p, is_causal, seed, offset, *, scale=None
):
    return attention.backward(grad, q, k, v, out, lse, _bias(q, k, None, is_causal, from_the_end=True), scale)


@kernel_of(aten._scaled_dot_product_efficient_attention.default)
def _efficient(q, k, v, mask, gives_lse, dropout_p=0.0, is_causal=False, *, scale=None):
    return *attention.forward(q, k, v, _bias(q, k, mask, is_causal), scale), *_seed_and_offset()


@kernel_of(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_backward(grad, q, k, v, mask, out, lse, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None):
    return *attention.backward(grad, q, k, v, out, lse, _bias(q, k, mask, is_causal), scale), None


def _bias(q, k, mask, is_causal, from_the_end=False):
    """The mask as a bias. A causal one starts at the first key, but FlashAttention's ends at the last key."""
    bias = 0.0 if mask is None else mask.float()
    if not is_causal:
        return bias
    queries, keys = q.shape[2], k.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if from_the_end else 0)
    return bias + attention.bias_of(visible)


def _seed_and_offset():
    return torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)
