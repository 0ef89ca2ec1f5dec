"""The recording of kernels between a graph's `capture_begin` and `capture_end`.

CUDA does not run what it captures. Here a kernel has to run, to give its results their shapes, so what it wrote is
put back when the capture ends, and its results are overwritten.
"""

from dataclasses import dataclass, field

import torch

from .host import on_the_cpu, tensors_in

active = None
"""The recording in progress, if there is one."""


@dataclass
class Recording:
    steps: list = field(default_factory=list)
    """Each kernel's function, arguments, keyword arguments and results."""
    overwritten: list = field(default_factory=list)
    """Each tensor that a kernel has changed, with the values that it has when the capture has ended."""
    error: str | None = None

    def refuse(self, message):
        """As in CUDA, the whole capture is lost."""
        self.error = message
        raise RuntimeError(message)

    def run(self, compute, args, kwargs, written):
        """Compute and record a kernel that changes the tensors `written`. All its tensors are the CPU's by now."""
        self.overwritten += [(_same_memory(tensor), tensor.clone()) for tensor in written]
        results = compute(*args, **kwargs)
        places = _kept(tensors_in([results]))
        if not written:
            self.overwritten += [(place, _rubbish(place)) for place in places]
        self.steps.append((compute, _kept(args), {name: _kept(value) for name, value in kwargs.items()}, places))
        return results

    def undo(self):
        with on_the_cpu([]):
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)
        self.overwritten.clear()

    def replay(self):
        with on_the_cpu([]):
            for compute, args, kwargs, places in self.steps:
                for place, result in zip(places, tensors_in([compute(*args, **kwargs)]), strict=True):
                    if place.data_ptr() != result.data_ptr():
                        place.copy_(result)


def _rubbish(like):
    return torch.full_like(like, torch.nan if like.is_floating_point() else 0)


def _kept(value):
    """The value as a graph holds it: by address, so it sees new values in a tensor and not new memory behind it."""
    if isinstance(value, list | tuple):
        return [_kept(item) for item in value]
    return _same_memory(value) if isinstance(value, torch.Tensor) else value


def _same_memory(tensor):
    """A tensor of the CPU at the same address, which keeps that memory alive."""
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias.owner = storage
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())
