"""Copying small tensors to a device without waiting for it. Imports only torch."""

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device) -> Tensor:
    """Copy values to a device. A plain `to` would first wait for all the work that is queued there."""
    if device.type == "cuda" and not values.is_cuda:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)
