"""A hybrid model's gated-delta-rule layers, run through a `Layout`, so that responses go on from their prompt's state.

Such a layer looks back in two ways: by a short convolution, and by a recurrent state. The layout says which tokens
come before which for both. Imports only torch and transformers.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from .attention import Convolution, Layout
from .kernels.delta_rule import delta_rule

RECURRENT_LAYER = "linear_attention"  # In a config's `layer_types`.
ARCHITECTURES = frozenset({"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"})


def recurrent_layers(config: Any) -> int:
    """How many of a model's layers are of this kind."""
    text = config.get_text_config()
    return text.layer_types.count(RECURRENT_LAYER) if text.model_type in ARCHITECTURES else 0


def state_bytes(config: Any) -> int:
    """What one sequence's states take over all such layers, in fp32."""
    if not (layers := recurrent_layers(config)):
        return 0
    text = config.get_text_config()
    state = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
    return 4 * layers * (state + (text.linear_conv_kernel_dim - 1) * convolved_width(text))


def convolved_width(text_config: Any) -> int:
    """The width of a token's queries, keys and values together."""
    keys = text_config.linear_num_key_heads * text_config.linear_key_head_dim
    return 2 * keys + text_config.linear_num_value_heads * text_config.linear_value_head_dim


def accept_layouts(hf_model: Any) -> None:
    """Have each such layer follow the `layout` of a forward pass. Without one, it runs as before."""
    if not recurrent_layers(hf_model.config):
        return
    for module in hf_model.modules():
        if type(module).__name__.endswith("GatedDeltaNet") and not hasattr(module, "takes_layouts"):
            module.forward, module.takes_layouts = partial(_forward, module, module.forward), True


def _forward(layer: Any, stock: Any, hidden_states: Tensor, layout: Layout | None = None, **others: Any) -> Tensor:
    """Each part of the layer is called once, on the whole row, as ZeRO-3 needs."""
    if layout is None:
        return stock(hidden_states, **others)
    mixed, gate, strength, decay = _projections(layer, hidden_states)
    convolution = Convolution(partial(_convolved, layer), layer.conv_kernel_size - 1)
    q, k, v = layout.convolve(layer.layer_idx, mixed, convolution).split(
        [layer.key_dim, layer.key_dim, layer.value_dim], -1
    )
    q, k = q.unflatten(-1, (-1, layer.head_k_dim)), k.unflatten(-1, (-1, layer.head_k_dim))
    v = v.unflatten(-1, (-1, layer.head_v_dim))
    log_decay = -layer.A_log.float().exp() * softplus(decay.float() + layer.dt_bias)
    rule = delta_rule(v.device, v.dtype, (layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim))
    read = layout.recur(layer.layer_idx, (q, k, v, log_decay, strength.sigmoid()), rule)
    gated = layer.norm(read.reshape(-1, layer.head_v_dim), gate.reshape(-1, layer.head_v_dim))
    return layer.out_proj(gated.reshape(*hidden_states.shape[:2], -1))


def _projections(layer: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The queries, keys and values side by side, the output's gate, and each write's strength and decay."""
    if hasattr(layer, "in_proj_qkv"):
        return layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    # Qwen3-Next has two projections, ordered by heads.
    q, k, v, gate, strength, decay = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([part.flatten(2) for part in (q, k, v)], -1), gate, strength, decay


def _convolved(layer: Any, x: Tensor) -> Tensor:
    output = layer.conv1d(x.mT)[..., : x.shape[1]]  # The module pads both ends.
    return ACT2FN[layer.activation](output).mT.to(x.dtype)
