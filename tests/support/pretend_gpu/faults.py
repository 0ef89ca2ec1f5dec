"""Kernels that fail on purpose, as one may on a user's machine.

with faults.broken("flash", "wrong"):
    ...
"""

from contextlib import contextmanager

from .host import tensors_in

OPERATORS = {
    "flash": ["_flash_attention_forward", "_scaled_dot_product_flash_attention"],
    "flash backward": ["_flash_attention_backward", "_scaled_dot_product_flash_attention_backward"],
    "cudnn": ["_scaled_dot_product_cudnn_attention"],
    "cudnn backward": ["_scaled_dot_product_cudnn_attention_backward"],
    "rms_norm": ["_fused_rms_norm"],
    "rms_norm backward": ["_fused_rms_norm_backward"],
    "graph": ["graph"],
}

_broken = {}


@contextmanager
def broken(kernel, how):
    """Break a kernel, so that it gives `wrong` numbers or `raises`. A graph that is wrong replays nothing."""
    _broken.update(dict.fromkeys(OPERATORS[kernel], {"wrong": False, "raises": True}[how]))
    try:
        yield
    finally:
        for name in OPERATORS[kernel]:
            del _broken[name]


def strikes(name):
    """Whether this operator is to give wrong numbers now. It raises for one that is to raise."""
    if _broken.get(name):
        raise RuntimeError(f"CUDA error: no kernel image is available for execution on the device ({name})")
    return name in _broken


def spoil(results):
    """Make a kernel's first result wrong in a way that keeps its size and leaves it finite."""
    first = tensors_in([results])[0]
    first.copy_(first.roll(1, -1))
