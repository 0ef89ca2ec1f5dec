"""The private parts of DeepSpeed that we use: ZeRO-3's parameters, its optimisers' insides and its checkpoint files.

Imports only torch, since DeepSpeed is optional.
"""

from collections.abc import Iterator
from math import ceil, prod
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor


def skip_inference_operator(deepspeed: ModuleType) -> None:
    """Keep DeepSpeed, on a CPU, from compiling an operator that only its inference engine uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_id")


def full_size(parameter: Tensor) -> int:
    """The number of a parameter's elements. Under ZeRO-3 `numel` is 0 unless it is gathered."""
    return getattr(parameter, "ds_numel", parameter.numel())


def full_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gather(parameters: list[Any]) -> None:
    """Make sharded parameters whole until they are released. All ranks must call this together."""
    parameters[0].all_gather_coalesced(parameters).wait()


def release(parameters: list[Any]) -> None:
    if parameters:
        parameters[0].partition(param_list=parameters)


def flat_masters(optimizer: Any) -> list[Tensor]:
    """This rank's flat fp32 weights, by which the inner optimiser keys its state. Stage 0 and NVMe have none."""
    attributes = vars(optimizer)
    if attributes.get("swap_optimizer"):
        return []
    return attributes.get("fp32_partitioned_groups_flat") or attributes.get("single_partition_of_fp32_groups") or []


def start_state(optimizer: Any, states: dict[Tensor, dict[str, Any]]) -> None:
    """Give each of the `flat_masters` its optimiser state, which DeepSpeed would make only at the first step."""
    optimizer.optimizer.state.update(states)
    if link_to_parameters := getattr(optimizer, "_lazy_init_hp_params_optimizer_state", None):  # Not under ZeRO-3.
        link_to_parameters()


class Piece(NamedTuple):
    """Where a rank's flat optimiser state holds its part of one parameter."""

    parameter_name: str
    state: dict[str, Any]
    start: int
    length: int


def saved_pieces(checkpoint: Path) -> list[Piece] | None:
    """The optimiser state in a checkpoint, rank after rank, or None if ZeRO did not save it."""
    files = sorted(checkpoint.glob("global_step*/*_optim_states.pt"), key=_rank_of)
    shards = [_load(file)["optimizer_state_dict"] for file in files]
    if not shards or not all(shard.get("zero_stage") for shard in shards):
        return None
    group_shapes = _engine_state(checkpoint)["param_shapes"]
    pieces: list[Piece] = []
    for shard in shards:
        pieces += _zero3_pieces(shard, group_shapes, len(shards)) if shard["zero_stage"] == 3 else _zero2_pieces(shard)
    return pieces


def saved_steps(checkpoint: Path) -> int:
    """How many optimiser steps the engine had taken, without those that it skipped for an overflow."""
    engine = _engine_state(checkpoint)
    return engine["global_steps"] - engine["skipped_steps"]


def _zero3_pieces(shard: dict[str, Any], group_shapes: list[dict[str, torch.Size]], ranks: int) -> Iterator[Piece]:
    """Every rank has an equal part of every parameter, which is padded to divide among them."""
    for group, shapes in enumerate(group_shapes):
        state, start = shard["optimizer_state_dict"]["state"].get(group, {}), 0
        for name, shape in shapes.items():
            length = ceil(prod(shape) / ranks)
            yield Piece(name, state, start, length)
            start += length


def _zero2_pieces(shard: dict[str, Any]) -> Iterator[Piece]:
    """Under stages 1 and 2, a rank has one stretch of each group's parameters, and records which."""
    for group, places in enumerate(shard["param_slice_mappings"]):
        state = shard["base_optimizer_state"]["state"].get(group, {})
        for name, place in places.items():
            yield Piece(name, state, place.start, place.numel)


def _rank_of(file: Path) -> int:
    return int(file.name.partition("rank_")[2].split("_")[0])


def _engine_state(checkpoint: Path) -> dict[str, Any]:
    return _load(min(checkpoint.glob("global_step*/*_model_states.pt")))


def _load(file: Path) -> Any:
    return torch.load(file, "cpu", mmap=True, weights_only=False)  # As DeepSpeed reads them.
