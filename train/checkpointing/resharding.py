"""A checkpoint's weights and optimiser state by parameter name, so that any number of ranks can load them.

DeepSpeed's own converter needs Adam, writes a second copy, and cannot go to or from a run without DeepSpeed.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn

from ...core import ranks
from ...core.errors import UserError
from ...models.loading import sharding
from ...models.passes import unwrapped
from ...models.private import of_deepspeed, of_peft
from ...models.private.of_deepspeed import Piece

Parameters = Mapping[str, Any]
# By a parameter's name: tensors with a number for each of its elements, and single numbers such as `step`.
State = Callable[[str], dict[str, Any]]


def saved_weights(checkpoint: Path, model: nn.Module) -> dict[str, Tensor]:
    """Read a checkpoint's weights by their names in `model`. The files may have others, as for experts."""
    if not isinstance(model, PeftModel):
        with sharding.weights_on_demand():  # So that it is not sharded. Its tensors are maps of the files.
            return type(unwrapped(model)).from_pretrained(checkpoint, dtype=torch.float32).state_dict()
    saved = load_file(checkpoint / "adapter_model.safetensors")
    keys = {name: of_peft.saved_name(name) for name, _ in model.named_parameters()}
    return {name: saved[key] for name, key in keys.items() if key in saved}


@torch.no_grad()
def set_weights(parameters: Parameters, weights: Mapping[str, Tensor], has_masters: bool) -> None:
    """Copy weights into the parameters, and with `has_masters` into DeepSpeed's fp32 copies of them."""
    for name, parameter in parameters.items():
        with sharding.changing([parameter]):
            parameter.data.copy_(weights[name])
        if has_masters:
            _set_in_shards(parameter, weights[name])


def saved_state(checkpoint: Path, order: Sequence[str]) -> State:
    """Read a checkpoint's optimiser state, whatever its layout. `order` names the parameters of the optimiser."""
    if (file := checkpoint / "optimizer.pt").is_file():
        states = torch.load(file, "cpu", mmap=True)["state"]
        by_name = {name: states.get(index, {}) for index, name in enumerate(order)}
        return by_name.__getitem__
    all_pieces = of_deepspeed.saved_pieces(checkpoint)
    if all_pieces is None:
        raise UserError(
            f"{checkpoint} resumes only with the DeepSpeed settings and processes that saved it", key="deepspeed"
        )
    pieces: dict[str, list[Piece]] = defaultdict(list)
    for piece in all_pieces:
        pieces[piece.parameter_name].append(piece)
    return lambda name: _joined(pieces[name])


def _joined(pieces: list[Piece]) -> dict[str, Any]:
    """One parameter's state, from the pieces that the ranks had of it."""
    state = dict(pieces[0].state)
    for key, value in state.items():
        if _is_array(value):
            state[key] = torch.cat([piece.state[key].narrow(0, piece.start, piece.length) for piece in pieces])
    return state


def set_state(optimizer: Any, parameters: Parameters, state_of: State, sharded: bool) -> None:
    """Put a saved state into a new optimiser, which is torch's, or with `sharded` DeepSpeed's."""
    if sharded:
        _set_sharded_state(optimizer, parameters, state_of)
        return
    names = {parameter: name for name, parameter in parameters.items()}
    order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states = {}
    for index, parameter in enumerate(order):
        if state := _shaped(state_of(names[parameter]), parameter.shape):
            states[index] = state
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})


def _set_sharded_state(optimizer: Any, parameters: Parameters, state_of: State) -> None:
    masters = of_deepspeed.flat_masters(optimizer)
    if not masters:
        raise UserError("with stage 0 or NVMe, a run resumes only with the processes that saved it", key="deepspeed")
    example = next(filter(None, map(state_of, parameters)), {})
    of_deepspeed.start_state(optimizer, {flat: _blank(example, flat) for flat in masters})
    for name, parameter in parameters.items():
        for key, value in _shaped(state_of(name), of_deepspeed.full_shape(parameter)).items():
            if _is_array(value):
                _set_in_shards(parameter, value, key)


def schedule_steps(checkpoint: Path) -> int:
    """How many steps the learning rate's schedule had taken."""
    if (file := checkpoint / "scheduler.pt").is_file():
        return torch.load(file)["last_epoch"]
    return of_deepspeed.saved_steps(checkpoint)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _shaped(state: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """Copy a state out of the checkpoint's mapped file, in its parameter's shape and without ZeRO-3's padding."""
    arrays = {key: value for key, value in state.items() if _is_array(value)}
    if any(value.numel() < prod(shape) or not value.is_floating_point() for value in arrays.values()):
        raise UserError("this optimiser's state resumes only with the settings that saved it", key="trainer.optim")
    numbers = {
        key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items() if key not in arrays
    }
    return numbers | {key: value.flatten()[: prod(shape)].view(*shape).clone() for key, value in arrays.items()}


def _blank(example: dict[str, Any], flat: Tensor) -> dict[str, Any]:
    """A state for flat weights: zeros for each of the example's arrays, and its single numbers as they are."""
    state = dict(example)
    for key, value in example.items():
        if _is_array(value):
            state[key] = torch.zeros_like(flat)
        elif isinstance(value, Tensor):
            state[key] = value.to(flat.device, copy=True)
    return state


def _set_in_shards(parameter: Any, value: Tensor, key: str | None = None) -> None:
    """Set this rank's part of a parameter's fp32 master, or of its optimiser state of this `key`."""
    from deepspeed import utils

    set_master, set_state_of = utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state
    if sharding.is_sharded(parameter):  # Those two would refuse a size that does not divide among the ranks.
        set_master, set_state_of = utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state
        length = len(utils.safe_get_local_fp32_param(parameter))
        shard = value.flatten()[ranks.index() * length :][:length]
        value = nn.functional.pad(shard, (0, length - len(shard)))
    if key:
        set_state_of(parameter, value, key)
    else:
        set_master(parameter, value)
