"""The private parts of torch that we use. Imports only torch.

The public attention functions hide the log-sum-exp of each query's scores, or give no gradient for it, so the fused
operators are called directly. `kernels/flash.py` gives the shapes of their tensors.
"""

from collections import OrderedDict
from collections.abc import Generator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import CausalBias, causal_lower_right

aten: Any = torch.ops.aten
NO_DROPOUT = 0.0

QKV = tuple[Tensor, Tensor, Tensor]  # Queries, keys and values, or their gradients.
Result = tuple[Tensor, Tensor, tuple[Any, ...]]  # The output, its log-sum-exp, and what the backward pass wants back.
Sequences = tuple[Tensor, Tensor, int, int]  # Where queries and keys start, and the most of them in one sequence.


def flash_forward(
    qkv: QKV, sequences: Sequences, causal: bool, window: int | None, scale: float, key_counts: Tensor | None
) -> Result:
    output, lse, *state, _ = aten._flash_attention_forward(
        *qkv, *sequences, NO_DROPOUT, causal, False, scale=scale, seqused_k=key_counts, **_window(window)
    )
    return output, lse, tuple(state)


def flash_backward(
    gradient: Tensor, qkv: QKV, result: Result, sequences: Sequences, causal: bool, window: int | None, scale: float
) -> QKV:
    output, lse, state = result
    tensors = (gradient, *qkv, output, lse.contiguous())
    return aten._flash_attention_backward(
        *tensors, *sequences, NO_DROPOUT, causal, *state, scale=scale, **_window(window)
    )


def _window(window: int | None) -> dict[str, int]:
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def cudnn_forward(qkv: QKV, scale: float) -> Result:
    """Attend over one causal sequence."""
    output, lse, *sizes, seed, offset, _ = aten._scaled_dot_product_cudnn_attention(
        *map(_as_batch, qkv), None, True, NO_DROPOUT, True, False, scale=scale
    )
    heads = qkv[0].shape[1]
    return output[0].transpose(0, 1), lse.view(heads, -1), (lse.shape, seed, offset, None, *sizes)


def cudnn_backward(gradient: Tensor, qkv: QKV, result: Result, scale: float) -> QKV:
    output, lse, (lse_shape, *state) = result
    tensors = (*map(_as_batch, (gradient, *qkv, output)), lse.contiguous().view(lse_shape))
    gradients = aten._scaled_dot_product_cudnn_attention_backward(*tensors, *state, NO_DROPOUT, True, scale=scale)
    of_q, of_k, of_v = (batch[0].transpose(0, 1) for batch in gradients)
    return of_q, of_k, of_v


def _as_batch(tokens: Tensor) -> Tensor:
    return tokens[None].transpose(1, 2)


def lower_right_bias(queries: int, keys: int) -> CausalBias:
    """As `causal_lower_right`, which would reserve memory for all queries × keys."""
    bias = causal_lower_right(1, 1)
    bias.seq_len_q, bias.seq_len_kv = queries, keys
    return bias


def without_function_modes() -> AbstractContextManager[Any]:
    """Suspend any `TorchFunctionMode` that the caller is in."""
    return torch._C.DisableTorchFunction()


@contextmanager
def without_forward_hooks(module: nn.Module) -> Generator[None]:
    """Set a module's hooks aside for the block. Those that are registered in the block end with it."""
    hooks = module._forward_pre_hooks, module._forward_hooks
    module._forward_pre_hooks, module._forward_hooks = OrderedDict(), OrderedDict()
    try:
        yield
    finally:
        module._forward_pre_hooks, module._forward_hooks = hooks
