"""Which fused kernels a model uses. `checks.py` decides that. Imports only torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

FLASH = "flash attention"
CUDNN = "cuDNN attention for long prompts"
DECODING = "batched decoding"
NORM = "fused RMSNorm"
TOLERANCE = 0.02  # Of a result's norm. Rounding to bf16 accounts for a quarter of it.


@dataclass(frozen=True)
class Kernels:
    """The kernels that have passed their check for one device, precision and size of attention head."""

    dtype: torch.dtype | None = None
    head_size: int | None = None
    passed: tuple[str, ...] = ()
    failed: Mapping[str, str] = field(default_factory=dict)
    """Why each of the other kernels failed, by its name."""

    def can_attend(self, kernel: str, q: Tensor, v: Tensor) -> bool:
        """Whether `kernel` has passed its check for queries and values like these."""
        return kernel in self.passed and q.dtype == self.dtype and q.shape[-1] == v.shape[-1] == self.head_size


PLAIN = Kernels()


def difference(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str | None:
    """Says by how much a fast path's results differ from the plain computation's, if that is more than rounding."""
    for fast, plain in zip(actual, expected, strict=True):
        error = float((fast.detach().float() - plain.detach().float()).norm() / plain.detach().float().norm())
        if not error <= TOLERANCE:
            return f"it differs from the plain computation by {error:.1%}"
    return None


def failure(error: Exception) -> str:
    """Says what a fast path has raised."""
    return f"it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
