"""Sequence parallelism: a team of ranks splits each shared row by its tokens, and for attention by its heads."""

from dataclasses import dataclass, replace
from datetime import timedelta
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from ...core.errors import UserError
from ...models.attention import Rule, SharedRow
from ...models.passes import row_states, shares_prompts, unwrapped


def check_team(size: int, ranks: int, config: Any) -> None:
    if ranks % size or config.num_attention_heads % size:
        raise UserError(
            f"must divide the {ranks} processes and the model's {config.num_attention_heads} attention heads",
            key="deepspeed.sequence_parallel",
        )


def split_rows(model: nn.Module, size: int, timeout: timedelta) -> None:
    """In passes with gradients, which every `size` neighbouring ranks must then make on the same groups.

    Each of them gets the whole loss, so their gradients add up to `size` times its gradient.
    """
    core = unwrapped(model)
    if not shares_prompts(model):
        raise UserError("needs a model that takes the shared-prompt pass", key="deepspeed.sequence_parallel")
    check_team(size, dist.get_world_size(), core.config.get_text_config())
    team: Any = dist.new_subgroups(size, timeout=timeout)[0]

    def states(core: Any, ids: Tensor, positions: Tensor, layout: SharedRow, kept: list[int]) -> Tensor:
        if not torch.is_grad_enabled():
            return row_states(core, ids, positions, layout, kept)
        filler = -len(ids) % size  # A prompt of its own, which nothing attends to.
        length = (len(ids) + filler) // size
        start = dist.get_rank(team) * length
        ids, positions = (pad(own, (0, filler))[start : start + length] for own in (ids, positions))
        whole = replace(layout, groups=[*layout.groups, [filler]]) if filler else layout
        places = [place for place, token in enumerate(kept) if start <= token < start + length]
        own = row_states(core, ids, positions, _SplitRow(whole, team), [kept[place] - start for place in places])
        index = torch.tensor(places, dtype=torch.long, device=own.device)
        return _Sum.apply(own.new_zeros(len(kept), own.shape[1]).index_copy(0, index, own), team)

    core.row_states = states


@dataclass(frozen=True)
class _SplitRow:
    """After Ulysses' exchange a rank has the whole row for some of the heads, so the prompt is shared as ever."""

    whole: SharedRow
    team: Any

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, rule: Rule) -> Tensor:
        from deepspeed.sequence.layer import DistributedAttention

        size, key_heads = dist.get_world_size(self.team), k.shape[1]
        if key_heads % size:
            k, v = (own.repeat_interleave(lcm(key_heads, size) // key_heads, 1) for own in (k, v))
        if rule.sinks is not None:
            rule = replace(rule, sinks=rule.sinks.chunk(size)[dist.get_rank(self.team)])

        def local(*by_token: Tensor) -> Tensor:
            q, k, v = (own.transpose(1, 2) for own in by_token)
            return self.whole.attend(layer, q, k, v, rule).transpose(1, 2)

        attention = DistributedAttention(local, self.team, scatter_idx=2, gather_idx=1)  # pyright: ignore[reportArgumentType]
        return attention(*(own.transpose(1, 2) for own in (q, k, v)), 0).transpose(1, 2)


class _Sum(torch.autograd.Function):
    """Over a team, in both directions."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, team: Any) -> Tensor:
        ctx.team, total = team, part.contiguous().clone()
        dist.all_reduce(total, group=team)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, None]:
        return _Sum.apply(gradients[0], ctx.team), None
