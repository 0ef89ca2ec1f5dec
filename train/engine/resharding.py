"""A checkpoint's weights and optimiser state by parameter name, so that any number of ranks can take them up.

DeepSpeed's own converter needs Adam, writes a second copy, and cannot go to or from a run without DeepSpeed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch import Tensor, nn

from ...core import ranks
from ...core.errors import UserError
from ...models.loading import sharding
from ...models.passes import unwrapped

Parameters = Mapping[str, Any]
# By a parameter's name: tensors with a number for each of its elements, and single numbers such as `step`.
State = Callable[[str], dict[str, Any]]


class _Piece(NamedTuple):
    """Where one rank has its part of a parameter."""

    state: dict[str, Any]
    start: int
    length: int


def saved_weights(checkpoint: Path, model: nn.Module) -> dict[str, Tensor]:
    """Under the names that they have in `model`. The files may have others, as for a mixture of experts."""
    if not isinstance(model, PeftModel):
        with sharding.weights_on_demand():  # So that it is not sharded. Its tensors are maps of the files.
            return type(unwrapped(model)).from_pretrained(checkpoint, dtype=torch.float32).state_dict()
    saved = load_file(checkpoint / "adapter_model.safetensors")
    keys = {name: name.replace(".modules_to_save", "").replace(".default", "") for name, _ in model.named_parameters()}
    return {name: saved[key] for name, key in keys.items() if key in saved}


@torch.no_grad()
def set_weights(parameters: Parameters, weights: Mapping[str, Tensor], has_masters: bool) -> None:
    for name, parameter in parameters.items():
        with sharding.changing([parameter]):
            parameter.data.copy_(weights[name])
        if has_masters:
            _set_in_shards(parameter, weights[name])


def saved_state(checkpoint: Path, order: Sequence[str]) -> State:
    """`order` is the parameters' names in the optimiser's groups."""
    if (file := checkpoint / "optimizer.pt").is_file():
        states = torch.load(file, "cpu", mmap=True)["state"]
        by_name = {name: states.get(index, {}) for index, name in enumerate(order)}
        return by_name.__getitem__
    pieces: dict[str, list[_Piece]] = defaultdict(list)
    for name, piece in _pieces(checkpoint):
        pieces[name].append(piece)

    def state(name: str) -> dict[str, Any]:
        return {
            key: torch.cat([own.state[key].narrow(0, *own[1:]) for own in pieces[name]]) if _is_array(value) else value
            for key, value in pieces[name][0].state.items()
        }

    return state


def set_state(optimizer: Any, parameters: Parameters, state_of: State, sharded: bool) -> None:
    """`optimizer` is torch's, or with `sharded` DeepSpeed's."""
    if not sharded:
        by_parameter = {parameter: name for name, parameter in parameters.items()}
        order = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states = {index: _shaped(state_of(by_parameter[own]), own.shape) for index, own in enumerate(order)}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {i: own for i, own in states.items() if own}})
        return
    own = vars(optimizer)
    flats = own.get("fp32_partitioned_groups_flat") or own.get("single_partition_of_fp32_groups")
    if not flats or getattr(optimizer, "swap_optimizer", False):
        raise UserError("with stage 0 or NVMe, a run resumes only with the processes that saved it", key="deepspeed")
    # DeepSpeed makes its optimiser's state at the first step.
    example = next(filter(None, map(state_of, parameters)), {})
    for flat in flats:
        optimizer.optimizer.state[flat] = {key: _blank(value, flat) for key, value in example.items()}
    if link := getattr(optimizer, "_lazy_init_hp_params_optimizer_state", None):
        link()
    for name, parameter in parameters.items():
        for key, value in _shaped(state_of(name), getattr(parameter, "ds_shape", parameter.shape)).items():
            if _is_array(value):
                _set_in_shards(parameter, value, key)


def _pieces(checkpoint: Path) -> Iterator[tuple[str, _Piece]]:
    """Rank after rank."""
    files = sorted(
        checkpoint.glob("global_step*/*_optim_states.pt"), key=lambda f: int(f.name.partition("rank_")[2].split("_")[0])
    )
    shards = [_load(file)["optimizer_state_dict"] for file in files]
    if not shards or not all(shard.get("zero_stage") for shard in shards):
        raise UserError(
            f"{checkpoint} resumes only with the DeepSpeed settings and processes that saved it", key="deepspeed"
        )
    shapes = _load(min(checkpoint.glob("global_step*/*_model_states.pt")))["param_shapes"]
    for shard in shards:
        if shard["zero_stage"] == 3:
            for group, own in enumerate(shapes):
                start, state = 0, shard["optimizer_state_dict"]["state"].get(group, {})
                for name, shape in own.items():
                    yield name, _Piece(state, start, length := -(-prod(shape) // len(shards)))
                    start += length
        else:
            for group, own in enumerate(shard["param_slice_mappings"]):
                state = shard["base_optimizer_state"]["state"].get(group, {})
                yield from ((name, _Piece(state, place.start, place.numel)) for name, place in own.items())


def schedule_steps(checkpoint: Path) -> int:
    """How often the learning rate's schedule had moved on."""
    if (file := checkpoint / "scheduler.pt").is_file():
        return torch.load(file)["last_epoch"]
    saved = _load(min(checkpoint.glob("global_step*/*_model_states.pt")))
    return saved["global_steps"] - saved["skipped_steps"]


def _load(file: Path) -> Any:
    return torch.load(file, "cpu", mmap=True, weights_only=False)  # As DeepSpeed reads them.


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _shaped(state: dict[str, Any], shape: Sequence[int]) -> dict[str, Any]:
    """Without ZeRO-3's padding, and no longer a map of the checkpoint's file."""
    arrays = {key: value for key, value in state.items() if _is_array(value)}
    if any(value.numel() < prod(shape) or not value.is_floating_point() for value in arrays.values()):
        raise UserError("this optimiser's state resumes only with the settings that saved it", key="trainer.optim")
    numbers = {
        key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items() if key not in arrays
    }
    return numbers | {key: value.flatten()[: prod(shape)].view(*shape).clone() for key, value in arrays.items()}


def _blank(value: Any, flat: Tensor) -> Any:
    if _is_array(value):
        return torch.zeros_like(flat)
    return value.to(flat.device, copy=True) if isinstance(value, Tensor) else value


def _set_in_shards(parameter: Any, value: Tensor, key: str | None = None) -> None:
    """The fp32 master, or the optimiser's state of this `key`."""
    from deepspeed.utils import safe_set_full_fp32_param, safe_set_full_optimizer_state

    # Under ZeRO-3 those functions refuse a parameter whose size does not divide among the ranks.
    if sharding.is_sharded(parameter):
        shard, _ = parameter._z3_optimizer._get_fp32_opt_state_partition(parameter, False, key)
        own = value.flatten()[ranks.index() * len(shard) :][: len(shard)]
        shard.data[: len(own)] = own
    elif key:
        safe_set_full_optimizer_state(parameter, value, key)
    else:
        safe_set_full_fp32_param(parameter, value)
