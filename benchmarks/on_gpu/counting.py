"""Running a model of any size on tensors that have a shape and no data, and counting its kernels and its memory."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

NO_LAUNCH = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view")
ATTENTION_BACKWARD = ("_flash_attention_backward", "_scaled_dot_product_cudnn_attention_backward")


class Counting(TorchDispatchMode):
    """In this mode every tensor of a GPU is fake, while the CPU's stay real.

    A single number that is read back is 0, and a tensor is all ones. For the sampler, that means no NaN and no end.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fake, self._storages = FakeTensorMode(allow_non_fake_inputs=True), set()
        self.held = 0
        """The bytes of all live tensors."""
        self.restart()

    def restart(self) -> None:
        self.peak = self.held
        self.launches: Counter[str] = Counter()
        self.largest: Counter[str] = Counter()
        """For each operator, the bytes of its largest result."""

    def materialise(self, model: nn.Module) -> None:
        """Move a model from the meta device to the GPU. Tied weights stay tied."""
        moved: dict[Tensor, Any] = {}
        for module in model.modules():
            for slots in (module._parameters, module._buffers):
                for name, tensor in slots.items():
                    if tensor is not None and tensor not in moved:
                        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")
                        moved[tensor] = (
                            nn.Parameter(fake, tensor.requires_grad) if slots is module._parameters else fake
                        )
                    slots[name] = None if tensor is None else moved[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        target = kwargs.get("device")
        reads_gpu = any(isinstance(value, Tensor) and value.is_cuda for value in tree_leaves(args) if name != "device")
        if name == "device" or not (reads_gpu or (target and target.type == "cuda")):
            return func(*args, **kwargs)
        if name == "_local_scalar_dense":
            return 0
        if target and target.type == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        with self._fake:
            results = func(*args, **kwargs)
        tensors = [value for value in tree_leaves(results) if isinstance(value, Tensor)]
        for tensor in tensors:
            self._hold(tensor.untyped_storage())
        self.peak = max(self.peak, self.held + (_workspace(*args[1:3]) if name in ATTENTION_BACKWARD else 0))
        if tensors and not func.is_view and name not in NO_LAUNCH:
            self.launches[name] += 1
            self.largest[name] = max(self.largest[name], tensors[0].numel() * tensors[0].element_size())
        return results

    def _hold(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self.held += storage.nbytes()
            weakref.finalize(storage, self._release, storage._cdata, storage.nbytes())

    def _release(self, address: int, size: int) -> None:
        self._storages.remove(address)
        self.held -= size


def _workspace(q: Tensor, k: Tensor) -> int:
    """What a backward kernel allocates inside: the queries' gradient in fp32, and each head's of keys and values."""
    heads_for_each_key = q.shape[1] // k.shape[1]
    return 4 * q.numel() + (2 * heads_for_each_key * k.numel() * k.element_size() if heads_for_each_key > 1 else 0)
