"""The private parts of accelerate that we use outside training. Imports only torch."""

from collections.abc import Callable
from typing import Any

from torch import nn


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """Give a module another forward. On several GPUs, it goes inside accelerate's wrapper that moves the inputs."""
    setattr(module, "_old_forward" if hasattr(module, "_old_forward") else "forward", forward)
