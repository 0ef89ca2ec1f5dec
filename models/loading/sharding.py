"""ZeRO-3 outside the engine's training passes: loading a model in shards, and running it without gradients.

DeepSpeed gathers a module's weights whenever it is called, so all ranks would have to make the same calls. In sampling
and scoring they do not. There a rank that needs a layer says so, and the others, whether they wait for a later layer or
have finished, help to gather it.
"""

import os
import weakref
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any

import psutil
import torch
from torch import nn

from ...core import ranks
from ...core.context import changed_context, current_context
from ...core.errors import BudgetError
from ..private import of_deepspeed, of_torch, of_transformers
from ..private.of_deepspeed import is_sharded
from .placement import default_device, free_bytes

FINISHED = 2**62  # In place of a unit's number: this rank needs no more weights.
UNITS_PER_MODEL = 2**20


def zero3(zero: dict[str, Any], gather_share: float) -> AbstractContextManager[None]:
    """Shard the models that load in the block. `zero` is the `zero_optimization` of DeepSpeed's settings."""
    return changed_context(sharded_models=_ShardedModels(zero, gather_share))


def is_active() -> bool:
    return current_context().sharded_models is not None


def loading(dtype: torch.dtype) -> AbstractContextManager[None]:
    """Have `from_pretrained` shard each module as it is made. Every rank must load the same model."""
    models = current_context().sharded_models
    return models.loading(dtype) if models else nullcontext()


def changing(parameters: list[Any]) -> Any:
    """Make the parameters whole for the block, and keep the values that the first rank gives them."""
    if not any(map(is_sharded, parameters)):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(parameters, modifier_rank=0)


def register(model: nn.Module) -> None:
    """Have `weights_on_demand` gather this sharded model's weights, for as long as the model exists."""
    models = current_context().sharded_models
    assert models is not None
    models.register(model)


def weights_on_demand() -> AbstractContextManager[None]:
    """Let each rank run any sharded model as often as it likes, without gradients. Every rank must enter the block.

    Gathered weights stay for as long as they fit. What other libraries load in the block is not sharded.
    """
    models = current_context().sharded_models
    return models.weights_on_demand() if models else nullcontext()


def bytes_still_to_gather() -> int:
    """How much more of the device's memory the present `weights_on_demand` block may take."""
    models = current_context().sharded_models
    return models.bytes_still_to_gather() if models else 0


class _ShardedModels:
    """The state of one job behind the functions above."""

    def __init__(self, zero: dict[str, Any], gather_share: float) -> None:
        self._zero = {key: value for key, value in zero.items() if value != "auto"}
        self._gather_share = gather_share
        self._numbers = count()
        self._models = weakref.WeakValueDictionary[int, nn.Module]()
        self._gatherer: _WeightGatherer | None = None

    def loading(self, dtype: torch.dtype) -> AbstractContextManager[None]:
        precision = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
        return of_transformers.deepspeed_settings(
            {"zero_optimization": self._zero, "train_micro_batch_size_per_gpu": 1} | precision
        )

    def register(self, model: nn.Module) -> None:
        number = next(self._numbers)
        self._models[number] = model
        if self._gatherer:
            self._gatherer.add(number, model)

    @contextmanager
    def weights_on_demand(self) -> Generator[None]:
        if self._gatherer:  # An outer block does the gathering.
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(of_transformers.deepspeed_settings(None))
            self._gatherer = gatherer = _WeightGatherer(stack, ranks.least(int(self._gather_share * _free_bytes())))
            stack.callback(setattr, self, "_gatherer", None)
            for number, model in sorted(self._models.items()):
                gatherer.add(number, model)
            try:
                yield
            except BudgetError:  # The other ranks finish their shares, and need this one's part of the weights.
                gatherer.serve_until(FINISHED)
                raise
            gatherer.serve_until(FINISHED)

    def bytes_still_to_gather(self) -> int:
        return self._gatherer.bytes_to_come() if self._gatherer else 0


class _WeightGatherer:
    """Gathers a layer's weights just before it runs, and keeps them for as long as they fit into `room` bytes.

    All ranks take part in each gathering, so they agree on what is kept.
    """

    def __init__(self, stack: ExitStack, room: int) -> None:
        self._stack, self._room = stack, room
        self._units: dict[int, list[Any]] = {}
        self._kept: set[Any] = set()
        self._hooked: set[nn.Module] = set()
        stack.callback(lambda: of_deepspeed.release(list(self._kept)))

    def add(self, number: int, model: nn.Module) -> None:
        """Take over the gathering for a model, whose `number` is the same on all ranks."""
        new = {module for module in model.modules() if module not in self._hooked}
        self._hooked |= new
        for module in new:
            self._stack.enter_context(of_torch.without_forward_hooks(module))  # DeepSpeed's are among them.
        for key, unit in enumerate(_units(model), number * UNITS_PER_MODEL):
            if unit in new and (parameters := list(filter(is_sharded, unit.parameters()))):
                self._units[key] = parameters
                unit.register_forward_pre_hook(partial(self._before, key))
                unit.register_forward_hook(partial(self._after, key), always_call=True)

    def bytes_to_come(self) -> int:
        missing = {parameter for unit in self._units.values() for parameter in unit} - self._kept
        size = sum(of_deepspeed.full_size(parameter) * parameter.element_size() for parameter in missing)
        return min(self._room, size)

    def serve_until(self, wanted: int) -> None:
        """Gather the units that ranks ask for, until this rank has the `wanted` one or all ranks have finished.

        The earliest unit that any rank asks for comes first, so that ranks which are behind catch up.
        """
        while wanted == FINISHED or not self._kept.issuperset(self._units[wanted]):
            if (key := ranks.least(wanted)) == FINISHED:
                return
            missing = [parameter for parameter in self._units[key] if parameter not in self._kept]
            of_deepspeed.gather(missing)
            if (size := sum(parameter.nbytes for parameter in missing)) <= self._room:
                self._room -= size
                self._kept.update(missing)
            if key == wanted:
                return
            self._after(key)

    def _before(self, key: int, *_: Any) -> None:
        with of_torch.without_function_modes():  # The check of the shared pass would widen the buffers.
            self.serve_until(key)

    def _after(self, key: int, *_: Any) -> None:
        with of_torch.without_function_modes():
            of_deepspeed.release([parameter for parameter in self._units[key] if parameter not in self._kept])


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """The modules whose weights are gathered at once: each layer, and each other module that has weights."""
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        if is_layer or list(child.parameters(recurse=False)):
            yield child
        else:
            yield from _units(child)


def _free_bytes() -> int:
    if not torch.cuda.is_available():
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))
    return free_bytes(default_device())
