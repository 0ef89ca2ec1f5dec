"""Attention over a shared row in at most three fused calls, however many groups it holds. Imports only torch.

1. Every prompt and every response attends to itself, as sequences of one call.
2. Each group's responses attend to its prompt, which is not copied for them.
3. A very long first prompt leaves most of its first call to cuDNN.

A response's two results are weighted by their log-sum-exps, and an attention sink is one more term of that sum.
Under a sliding window, one call does it all: each response gets a copy of the prompt's last keys before its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..uploads import upload
from .flash import Attended, CudnnCall, FlashCall

Groups = Sequence[Sequence[int]]  # For each: the length of its prompt, and then those of its responses.


@dataclass(frozen=True)
class ToPrompts:
    """The call in which responses attend to their prompts, and the places of both in the row."""

    call: FlashCall
    responses: Tensor
    prompts: Tensor


@dataclass(frozen=True)
class RowPlan:
    """The calls for one row. All layers with the same window share a plan."""

    causal: FlashCall
    to_prompts: ToPrompts | None = None
    cudnn_tokens: int = 0
    """The row's first tokens, whose queries go to cuDNN."""
    key_places: Tensor | None = None
    """Under a window: the place in the row of each key of `causal`."""

    @classmethod
    def full(cls, groups: Groups, cudnn_tokens: int, device: torch.device) -> "RowPlan":
        lengths = [length for group in groups for length in group]
        causal = FlashCall.of([lengths[0] - cudnn_tokens, *lengths[1:]], lengths, device, causal=True)
        answered = [(prompt, responses) for prompt, responses in _places(groups) if responses]
        if not answered:
            return cls(causal, cudnn_tokens=cudnn_tokens)
        keys = [prompt for prompt, _ in answered]
        queries = [torch.cat(responses) for _, responses in answered]
        call = FlashCall.of(list(map(len, queries)), list(map(len, keys)), device, causal=False)
        to_prompts = ToPrompts(call, upload(torch.cat(queries), device), upload(torch.cat(keys), device))
        return cls(causal, to_prompts, cudnn_tokens)

    @classmethod
    def windowed(cls, groups: Groups, window: int, device: torch.device) -> "RowPlan":
        keys = []
        for prompt, responses in _places(groups):
            in_sight = prompt[max(0, len(prompt) - window + 1) :]
            keys += [prompt, *(torch.cat([in_sight, response]) for response in responses)]
        lengths = [length for group in groups for length in group]
        causal = FlashCall.of(lengths, list(map(len, keys)), device, causal=True, window=window)
        return cls(causal, key_places=upload(torch.cat(keys), device))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        """Make the calls. Tensors are [1, heads, tokens, head size], and `sinks` is [heads]."""
        by_token = (tensor[0].transpose(0, 1).contiguous() for tensor in (q, k, v))
        output: Any = _Attention.apply(*by_token, sinks, self, scale)
        return output.transpose(0, 1)[None]

    def keys(self, row: Tensor) -> Tensor:
        """The keys or values of the causal call, from those of the row."""
        return row if self.key_places is None else row[self.key_places]


def _places(groups: Groups) -> list[tuple[Tensor, list[Tensor]]]:
    """For each group: the places in the row of its prompt's tokens, and of each response's."""
    sizes = [sum(group) for group in groups]
    places = []
    for group, span in zip(groups, torch.arange(sum(sizes)).split(sizes), strict=True):
        prompt, *responses = span.split(list(group))
        places.append((prompt, responses))
    return places


class _Attention(torch.autograd.Function):
    """Merges the results of a plan's calls.

    Given the merged output and log-sum-exp, each kernel's backward pass yields its part of the exact gradient.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, plan: RowPlan, scale: float) -> Tensor:
        first = plan.cudnn_tokens
        causal = plan.causal.forward(q[first:], plan.keys(k), plan.keys(v), scale)
        output, lse = causal.output, causal.lse
        ctx.plan, ctx.scale, ctx.causal_state = plan, scale, causal.state
        if first:
            start = CudnnCall().forward(q[:first], k[:first], v[:first], scale)
            output, lse = torch.cat([start.output, output]), torch.cat([start.lse, lse], 1)
            ctx.cudnn_state = start.state
        if part := plan.to_prompts:
            prompts = part.call.forward(q[part.responses], k[part.prompts], v[part.prompts], scale)
            responses_lse = lse[:, part.responses]
            share = torch.sigmoid(prompts.lse - responses_lse).T[..., None]
            merged = torch.lerp(output[part.responses].float(), prompts.output.float(), share)
            output.index_copy_(0, part.responses, merged.to(output.dtype))
            lse.index_copy_(1, part.responses, torch.logaddexp(responses_lse, prompts.lse))
            ctx.prompts_state = prompts.state
        if sinks is not None:
            output.mul_(torch.sigmoid(lse - sinks[:, None]).T[..., None])
            lse = torch.logaddexp(lse, sinks.float()[:, None])
        ctx.save_for_backward(q, k, v, sinks, output, lse)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, output, lse = ctx.saved_tensors
        plan, gradient, first = ctx.plan, gradients[0].contiguous(), ctx.plan.cudnn_tokens

        def of_call(call: Any, state: Any, queries: slice | Tensor, keys: slice | Tensor) -> list[Tensor]:
            result = Attended(output[queries], lse[:, queries], state)
            return list(call.backward(gradient[queries], q[queries], k[keys], v[keys], result, ctx.scale))

        if plan.key_places is None:
            of_q, of_k, of_v = of_call(plan.causal, ctx.causal_state, slice(first, None), slice(None))
        else:
            of_q, *of_copies = of_call(plan.causal, ctx.causal_state, slice(None), plan.key_places)
            of_k, of_v = (_added_up(copies, plan.key_places, len(k)) for copies in of_copies)
        if first:
            more_q, more_k, more_v = of_call(CudnnCall(), ctx.cudnn_state, slice(first), slice(first))
            of_q = torch.cat([more_q, of_q])
            of_k[:first] += more_k
            of_v[:first] += more_v
        if part := plan.to_prompts:
            more_q, more_k, more_v = of_call(part.call, ctx.prompts_state, part.responses, part.prompts)
            of_q.index_add_(0, part.responses, more_q)
            of_k.index_add_(0, part.prompts, more_k)
            of_v.index_add_(0, part.prompts, more_v)
        of_sinks = None
        if ctx.needs_input_grad[3]:
            weights = torch.exp(sinks.float()[:, None] - lse)
            of_sinks = -(weights * (gradient * output).sum(-1, dtype=torch.float32).T).sum(1).to(sinks.dtype)
        return of_q, of_k, of_v, of_sinks, None, None


def _added_up(copies: Tensor, places: Tensor, tokens: int) -> Tensor:
    """The gradient of a row's keys or values, from that of their copies."""
    total = copies.new_zeros(tokens, *copies.shape[1:], dtype=torch.float32)
    return total.index_add_(0, places, copies.float()).to(copies.dtype)
