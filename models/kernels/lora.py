"""Cheaper ways to run LoRA's layers, in training and in decoding. Imports only torch and peft."""

import functools
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn


class ReorderedLinear(Linear):
    """PEFT's LoRA layer, with the same arithmetic in a cheaper order.

    The scale is applied at the adapter's rank, and not at the layer's width. The frozen product is added in place, and
    comes last: the backward pass needs nothing from it, so recomputing a checkpointed block stops before its final one.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        down: Any = self.lora_A["default"]
        frozen: Any = self.base_layer
        autocast = torch.is_autocast_enabled(x.device.type)
        rows = x.flatten(0, -2).to(torch.get_autocast_dtype(x.device.type) if autocast else frozen.weight.dtype)
        # Autocast would only round an fp32 copy back, and keep the result for each adapter that reads these rows.
        low_rank = down(rows if autocast else rows.to(down.weight.dtype)) * self.scaling["default"]
        output = self.lora_B["default"](low_rank).to(rows.dtype)
        if frozen.bias is not None:
            output.add_(frozen.bias)
        return output.addmm_(rows, frozen.weight.to(rows.dtype).T).unflatten(0, x.shape[:-1])


def reorder_adapters(model: nn.Module) -> None:
    """For a model without dropout. Variants such as DoRA, and other kinds of layer, keep PEFT's own forward."""
    for module in model.modules():
        if type(module) is Linear and type(module.base_layer) is nn.Linear and not module.lora_variant:
            module.__class__ = ReorderedLinear


@contextmanager
def adapters_for_decoding(model: nn.Module) -> Generator[None]:
    """In this block an adapter costs two small products, with its matrices cast and scaled beforehand.

    Merging would be free, but in bf16 it rounds most of a small update away, and samples would be the base model's.
    """
    with ExitStack() as restore:
        for layer in model.modules():
            if _is_simple(layer):
                setattr(layer, "forward", _decoding_forward(layer))  # noqa: B010
                restore.callback(delattr, layer, "forward")
        yield


def _is_simple(layer: Any) -> bool:
    if type(layer) not in (Linear, ReorderedLinear) or type(layer.base_layer) is not nn.Linear:
        return False
    is_wrapped = "forward" in vars(layer) or hasattr(layer.base_layer.weight, "ds_id")  # By accelerate or ZeRO-3.
    is_active = layer.active_adapters == ["default"] and not (layer.disable_adapters or layer.merged)
    return is_active and not is_wrapped and not layer.lora_variant and layer.lora_B["default"].bias is None


def _decoding_forward(layer: Any) -> Any:
    frozen = layer.base_layer
    device = frozen.weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else frozen.weight.dtype
    down = layer.lora_A["default"].weight.to(dtype)
    up = (layer.lora_B["default"].weight * layer.scaling["default"]).to(dtype)
    return functools.partial(_with_low_rank, frozen, down.T, up.T)


def _with_low_rank(frozen: nn.Module, down: Tensor, up: Tensor, x: Tensor) -> Tensor:
    rows = x.flatten(0, -2).to(down.dtype)
    return frozen(rows).addmm_(rows @ down, up).unflatten(0, x.shape[:-1])
