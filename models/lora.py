"""A cheaper way to run LoRA's layers in training. Imports only torch and peft."""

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
