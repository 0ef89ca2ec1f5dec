"""Sequence parallelism: a group of ranks splits each shared row by its tokens, and for attention by its heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from ...core.errors import UserError
from ...models.attention import Convolution, Recurrence, Rule, SharedRow
from ...models.passes import row_states, shares_prompts, unwrapped
from ...models.recurrence import recurrent_layers


def check_sequence_parallel(size: int, ranks: int, config: Any) -> None:
    if size > 1 and recurrent_layers(config):
        raise UserError("cannot split the recurrent layers of a hybrid model", key="deepspeed.sequence_parallel")
    if ranks % size or config.num_attention_heads % size:
        raise UserError(
            f"must divide the {ranks} processes and the model's {config.num_attention_heads} attention heads",
            key="deepspeed.sequence_parallel",
        )


def split_rows(model: nn.Module, size: int, timeout: timedelta) -> None:
    """Split each row of a pass with gradients among a sequence-parallel group of `size` neighbouring ranks.

    They must all make that pass on the same row. Each gets the whole loss, so their gradients add up to `size` times
    its gradient.
    """
    hf_model = unwrapped(model)
    if not shares_prompts(model):
        raise UserError("needs a model that takes the shared-prompt pass", key="deepspeed.sequence_parallel")
    check_sequence_parallel(size, dist.get_world_size(), hf_model.config.get_text_config())
    sp_group: Any = dist.new_subgroups(size, timeout=timeout)[0]

    def states(hf_model: Any, ids: Tensor, positions: Tensor, layout: SharedRow, kept: list[int]) -> Tensor:
        if not torch.is_grad_enabled():
            return row_states(hf_model, ids, positions, layout, kept)
        filler = -len(ids) % size  # Padding, as a prompt that nothing attends to.
        length = (len(ids) + filler) // size
        start = dist.get_rank(sp_group) * length
        ids, positions = (pad(row, (0, filler))[start : start + length] for row in (ids, positions))
        whole = replace(layout, groups=[*layout.groups, [filler]]) if filler else layout
        places = [place for place, token in enumerate(kept) if start <= token < start + length]
        kept_here = [kept[place] - start for place in places]
        local = row_states(hf_model, ids, positions, _SplitRow(whole, sp_group), kept_here)
        index = torch.tensor(places, dtype=torch.long, device=local.device)
        return _Sum.apply(local.new_zeros(len(kept), local.shape[1]).index_copy(0, index, local), sp_group)

    hf_model.row_states = states


@dataclass(frozen=True)
class _SplitRow:
    """The layout of a rank's part of a row.

    After Ulysses' exchange a rank has the whole row for some of the heads, and attends over it as without a split.
    """

    whole: SharedRow
    sp_group: Any

    def convolve(self, layer: int, x: Tensor, convolution: Convolution) -> Tensor:
        raise NotImplementedError("`check_sequence_parallel` refuses recurrent layers")

    def recur(self, layer: int, inputs: Sequence[Tensor], recurrence: Recurrence) -> Tensor:
        raise NotImplementedError("`check_sequence_parallel` refuses recurrent layers")

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        from deepspeed.sequence.layer import DistributedAttention

        size, key_heads = dist.get_world_size(self.sp_group), k.shape[1]
        if key_heads % size:
            k, v = (tensor.repeat_interleave(lcm(key_heads, size) // key_heads, 1) for tensor in (k, v))
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks.chunk(size)[dist.get_rank(self.sp_group)])

        def attend_locally(*by_token: Tensor) -> Tensor:
            q, k, v = (tensor.transpose(1, 2) for tensor in by_token)
            return self.whole.attend(layer, q, k, v, rule).transpose(1, 2)

        attention = DistributedAttention(attend_locally, self.sp_group, scatter_idx=2, gather_idx=1)  # pyright: ignore[reportArgumentType]
        return attention(*(tensor.transpose(1, 2) for tensor in (q, k, v)), 0).transpose(1, 2)


class _Sum(torch.autograd.Function):
    """Sums a tensor over a sequence-parallel group, and its gradient too."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, sp_group: Any) -> Tensor:
        ctx.sp_group, total = sp_group, part.contiguous().clone()
        dist.all_reduce(total, group=sp_group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, None]:
        return _Sum.apply(gradients[0], ctx.sp_group), None
