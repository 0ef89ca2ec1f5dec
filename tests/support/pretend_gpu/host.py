"""Lets the CPU's kernels work on the device's tensors, by changing which device those say they are on."""

from contextlib import contextmanager

import torch

from .shim import CPU, library

_shim = library()


def tensors_in(values):
    """The tensors of a list of arguments or results, which may hold further lists."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def relabel(holder, index):
    """Put a tensor, a storage or a generator on the device of this index, or on the CPU, without copying it."""
    if isinstance(holder, torch.Tensor):
        _shim.relabel_tensor(holder._cdata, index)
    elif isinstance(holder, torch.Generator):
        _shim.relabel_generator(holder._cdata, index)
    else:
        _shim.relabel_storage(holder._cdata, index)


@contextmanager
def on_the_cpu(holders):
    """Make these the CPU's for the block, and compute operators as a kernel does: without autograd or autocast."""
    homes = [(holder, holder.device.index) for holder in holders]
    for holder, _ in homes:
        relabel(holder, CPU)
    try:
        with (
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
            torch._C.DisableTorchFunction(),
        ):
            yield
    finally:
        for holder, index in homes:
            relabel(holder, index)
