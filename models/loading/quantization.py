"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import logging
import re
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from ...core.errors import UserError
from ..private import of_accelerate, of_bitsandbytes
from .classes import is_for_text
from .form import Form

log = logging.getLogger(__name__)

BYTES = {4: 0.516, 8: 1.0}  # Of a quantised weight, with its share of the scales.


def check_installed(name: str | None = None) -> None:
    """Refuse quantisation without bitsandbytes. `name` is a model that needs it."""
    if not find_spec("bitsandbytes"):
        why = f"{name} runs quantised, and " if name else ""
        advice = "Run `pip install 'prefloop[quantization]'`"
        raise UserError(f"{why}bitsandbytes is not installed. {advice}", key="quantization")


def stored_method(config: Any) -> str | None:
    """How a checkpoint was saved quantised, if it was."""
    return (getattr(config, "quantization_config", None) or {}).get("quant_method")


def stored_bits(config: Any) -> int | None:
    """The bits of a checkpoint that was saved quantised by bitsandbytes."""
    settings = getattr(config, "quantization_config", None) or {}
    return 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None


def bits_to_load(name: str, config: Any, form: Form) -> int | None:
    """The bits of the weights as they load: those of the files, or those that are asked for."""
    stored = stored_bits(config)
    if form.bits and form.bits != stored and (method := stored_method(config)):
        how = f"in {stored} bits" if stored else f"as {method}"
        raise UserError(f"{name} is quantised already, {how}. Leave it unset", key="quantization")
    return stored or form.bits


def quantised_layers(hf_model: Any, trained_whole: Sequence[str]) -> dict[str, Any]:
    """By name, the linear layers within a model's blocks. Heads, image encoders and trained modules are left out."""
    layers = {}
    for name, module in _linear_layers(hf_model).items():
        is_trained = any(f".{part}." in f".{name}." for part in trained_whole)
        if re.search(r"\.\d+\.", name) and is_for_text(hf_model, name) and not is_trained:
            layers[name] = module
    return layers


def _linear_layers(hf_model: Any) -> dict[str, Any]:
    return {name: module for name, module in hf_model.named_modules() if type(module) in (nn.Linear, Conv1D)}


def settings_for(skeleton: Any, bits: int, dtype: torch.dtype, trained_whole: Sequence[str]) -> BitsAndBytesConfig:
    """QLoRA's settings for 4 bits: NF4, with scales that are quantised in their turn."""
    layers = quantised_layers(skeleton, trained_whole)
    share = sum(layer.weight.numel() for layer in layers.values()) / skeleton.num_parameters()
    log.info("%.0f%% of the parameters are quantised to %d bits.", 100 * share, bits)
    return BitsAndBytesConfig(
        load_in_4bit=bits == 4,
        load_in_8bit=bits == 8,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in _linear_layers(skeleton) if name not in layers],
    )


def widen(hf_model: Any, dtype: torch.dtype) -> None:
    """Give the weights that are not quantised this precision, if they were loaded in a lower one."""
    for parameter in hf_model.parameters():
        if parameter.dtype == torch.bfloat16:
            parameter.data = parameter.data.to(dtype)


def keep_activations(hf_model: Any, dtype: torch.dtype) -> None:
    """Have each quantised layer compute in `dtype` with its dequantised weights, in training and outside it alike.

    Otherwise 8 bits would round the activations too, by a rule that depends on the other rows of a batch.
    """
    from bitsandbytes.nn import Linear4bit, Linear8bitLt

    for layer in hf_model.modules():
        if isinstance(layer, Linear4bit):
            of_bitsandbytes.compute_in(layer, dtype)
        elif isinstance(layer, Linear8bitLt):
            of_accelerate.replace_forward(layer, partial(_int8_forward, layer))


def _int8_forward(layer: Any, x: Tensor) -> Tensor:
    output: Any = _Int8Product.apply(x, *of_bitsandbytes.int8_parts(layer))
    return output if layer.bias is None else output + layer.bias.to(output.dtype)


class _Int8Product(torch.autograd.Function):
    """Keeps the 8-bit weights for the backward pass, and not their dequantised copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, integers: Tensor, scales: Tensor) -> Tensor:
        ctx.save_for_backward(integers, scales)
        return x @ (integers * scales).to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        integers, scales = ctx.saved_tensors
        return gradients[0] @ (integers * scales).to(gradients[0].dtype), None, None


def dequantise(hf_model: Any, dtype: torch.dtype) -> None:
    """Give a quantised model plain layers, whose weights have the values that it computed with."""
    transposed = [name for name, layer in hf_model.named_modules() if of_bitsandbytes.replaced_class(layer) is Conv1D]
    of_bitsandbytes.dequantise(hf_model, dtype)
    for name in transposed:  # GPT-2's layers come back as `nn.Linear`, which would be saved the wrong way round.
        linear = hf_model.get_submodule(name)
        with torch.device("meta"):
            layer = Conv1D(linear.out_features, linear.in_features)
        layer.weight, layer.bias = nn.Parameter(linear.weight.T.contiguous()), linear.bias
        hf_model.set_submodule(name, layer)
