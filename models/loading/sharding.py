"""ZeRO-3 outside the engine's training passes: loading a model in shards, and running it without gradients.

DeepSpeed gathers a module's weights whenever it is called, so all ranks would have to make the same calls. In sampling
and scoring they do not. There a rank that needs a layer says so, and the others, whether they wait for a later layer or
have finished, help to gather it.
"""

import os
import weakref
from collections import OrderedDict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import psutil
import torch
from torch import nn
from transformers.integrations import deepspeed as integration

from ...core import ranks
from ...core.errors import BudgetError
from .placement import default_device, free_bytes

FINISHED = 2**62
UNITS_PER_MODEL = 2**20


@dataclass
class _Job:
    zero: dict[str, Any]
    gather_share: float
    numbers: Iterator[int] = field(default_factory=count)
    models: weakref.WeakValueDictionary[int, nn.Module] = field(default_factory=weakref.WeakValueDictionary)
    lender: "_Lender | None" = None


_job: _Job | None = None


@contextmanager
def zero3(zero: dict[str, Any], gather_share: float) -> Generator[None]:
    """A job whose models are sharded. `zero` is its DeepSpeed settings' `zero_optimization`."""
    global _job
    _job = _Job({key: value for key, value in zero.items() if value != "auto"}, gather_share)
    try:
        yield
    finally:
        _job = None


def is_active() -> bool:
    return _job is not None


def is_sharded(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id")


@contextmanager
def loading(dtype: torch.dtype) -> Generator[None]:
    """`from_pretrained` shards each module as it is made. Every rank must load the same model."""
    assert _job is not None
    precision = {name: {"enabled": dtype == own} for name, own in {"bf16": torch.bfloat16, "fp16": torch.half}.items()}
    with _transformers_settings({"zero_optimization": _job.zero, "train_micro_batch_size_per_gpu": 1} | precision):
        yield


def changing(parameters: list[Any]) -> Any:
    """In this block the parameters are whole, and what the first rank makes of them is kept."""
    if not any(map(is_sharded, parameters)):
        return nullcontext()
    from deepspeed.runtime.zero import GatheredParameters

    return GatheredParameters(parameters, modifier_rank=0)


def register(model: nn.Module) -> None:
    """A sharded model, which `weights_on_demand` is to serve for as long as it exists."""
    assert _job is not None
    _job.models[number := next(_job.numbers)] = model
    if _job.lender:
        _job.lender.add(number, model)


@contextmanager
def weights_on_demand() -> Generator[None]:
    """Every rank enters, and may then run any sharded models as often as it likes, without gradients.

    Gathered weights stay for as long as they fit. What other libraries load in the block is not sharded.
    """
    if _job is None or _job.lender:
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(_transformers_settings(None))
        _job.lender = lender = _Lender(stack, ranks.least(int(_job.gather_share * _free_bytes())))
        stack.callback(setattr, _job, "lender", None)
        for number, model in sorted(_job.models.items()):
            lender.add(number, model)
        try:
            yield
        except BudgetError:  # The other ranks finish their shares, and need this one's part of the weights.
            lender.serve_until(FINISHED)
            raise
        lender.serve_until(FINISHED)


def bytes_still_to_gather() -> int:
    """What the present `weights_on_demand` block may yet take of the device."""
    return _job.lender.bytes_to_come() if _job and _job.lender else 0


class _Lender:
    """All ranks take part in each gathering, so they agree on what is kept."""

    def __init__(self, stack: ExitStack, room: int) -> None:
        self._stack, self._room = stack, room
        self._units: dict[int, list[Any]] = {}
        self._kept: set[Any] = set()
        self._hooked: set[nn.Module] = set()
        stack.callback(lambda: _release(list(self._kept)))

    def add(self, number: int, model: nn.Module) -> None:
        new = {module for module in model.modules() if module not in self._hooked}
        self._hooked |= new
        for module in new:
            for hooks in ("_forward_pre_hooks", "_forward_hooks"):  # DeepSpeed's own are among them.
                self._stack.callback(setattr, module, hooks, getattr(module, hooks))
                setattr(module, hooks, OrderedDict())
        for key, unit in enumerate(_units(model), number * UNITS_PER_MODEL):
            if unit in new and (parameters := list(filter(is_sharded, unit.parameters()))):
                self._units[key] = parameters
                unit.register_forward_pre_hook(partial(self._before, key))
                unit.register_forward_hook(partial(self._after, key), always_call=True)

    def bytes_to_come(self) -> int:
        missing = {parameter for unit in self._units.values() for parameter in unit} - self._kept
        return min(self._room, sum(parameter.ds_numel * parameter.element_size() for parameter in missing))

    def serve_until(self, wanted: int) -> None:
        """The earliest layer that any rank asks for comes first, so ranks that are in different places catch up."""
        while not (wanted != FINISHED and self._kept.issuperset(self._units[wanted])):
            if (key := ranks.least(wanted)) == FINISHED:
                return
            missing = [parameter for parameter in self._units[key] if parameter not in self._kept]
            missing[0].all_gather_coalesced(missing).wait()
            if (size := sum(parameter.nbytes for parameter in missing)) <= self._room:
                self._room -= size
                self._kept.update(missing)
            if key == wanted:
                return
            self._after(key)

    def _before(self, key: int, *_: Any) -> None:
        with torch._C.DisableTorchFunction():  # The check of the shared pass would widen the buffers.
            self.serve_until(key)

    def _after(self, key: int, *_: Any) -> None:
        with torch._C.DisableTorchFunction():
            _release([parameter for parameter in self._units[key] if parameter not in self._kept])


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """What is gathered at once: a whole layer, or a module outside the layers that has weights."""
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if is_layer or next(child.parameters(recurse=False), None) is not None else _units(child)


def _release(parameters: list[Any]) -> None:
    if parameters:
        parameters[0].partition(param_list=parameters)


def _free_bytes() -> int:
    if not torch.cuda.is_available():
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", ranks.count()))
    return free_bytes(default_device())


@contextmanager
def _transformers_settings(settings: dict[str, Any] | None) -> Generator[None]:
    """transformers keeps one DeepSpeed config for the whole process, by a weak reference."""
    previous = integration._hf_deepspeed_config_weak_ref
    integration.unset_hf_deepspeed_config()
    _alive = settings and integration.HfDeepSpeedConfig(settings)
    try:
        yield
    finally:
        integration._hf_deepspeed_config_weak_ref = previous
