"""Groups packed into forward passes by a budget of tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .passes import TokenGroup, shares_prompts

DEFAULT_TOKENS = 4096


def tokens_computed(groups: Sequence[TokenGroup], shared: bool) -> int:
    """The size of one forward pass over these groups, with the plain path's copies and padding."""
    if shared:
        return sum(sum(group.lengths()) for group in groups)
    return sum(len(group.responses) for group in groups) * max(group.longest() for group in groups)


def pack(groups: Sequence[TokenGroup], budget: int, shared: bool) -> list[list[int]]:
    """The groups' indices in batches, longest first. A group is never split: one over the budget goes alone."""
    batches: list[list[int]] = []
    for index in sorted(range(len(groups)), key=lambda index: -groups[index].longest()):
        if batches and _fits([groups[member] for member in batches[-1]], groups[index], budget, shared):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def deal_passes(groups: Sequence[TokenGroup], ranks: int, budget: int, shared: bool) -> list[list[list[int]]]:
    """For each pass, the groups' indices for each rank. Under ZeRO a pass ends only when it has on all ranks.

    So long groups run side by side, and beside one that is over the budget the other ranks take as many tokens.
    """
    if ranks == 1:
        return [[batch] for batch in pack(groups, budget, shared)]
    costs = [tokens_computed([group], shared) for group in groups]
    passes, left = [], sorted(range(len(groups)), key=lambda index: -costs[index])
    while left:
        room, waiting, left = max(budget, costs[left[0]]), left, []
        batches: list[list[int]] = [[] for _ in range(ranks)]
        for index in waiting:
            lightest = min(batches, key=lambda batch: sum(costs[member] for member in batch))
            fits = not lightest or _fits([groups[member] for member in lightest], groups[index], room, shared)
            (lightest if fits else left).append(index)
        passes.append(batches)
    return passes


def _fits(batch: list[TokenGroup], group: TokenGroup, budget: int, shared: bool) -> bool:
    # On the plain path a short group beside a long one would be mostly padding.
    alike = shared or 3 * group.longest() > 2 * batch[0].longest()
    return alike and tokens_computed([*batch, group], shared) <= budget


@torch.no_grad()
def infer(
    model: nn.Module,
    groups: Sequence[TokenGroup],
    compute: Callable[[nn.Module, Sequence[TokenGroup]], Sequence[Tensor] | Tensor],
    budget: int = DEFAULT_TOKENS,
) -> list[list[Tensor]]:
    """`compute`'s result for each response of each group, in input order.

    Groups that have the same prompt compute it once, and equal responses to it get exactly equal results.
    """
    keys = [(_key(group.prompt), [_key(response) for response in group.responses]) for group in groups]
    prompts: dict[bytes, tuple[Tensor, dict[bytes, Tensor]]] = {}
    for group, (prompt, responses) in zip(groups, keys, strict=True):
        prompts.setdefault(prompt, (group.prompt, {}))[1].update(zip(responses, group.responses, strict=True))
    shared = shares_prompts(model)
    work = [
        TokenGroup(prompt, part)
        for prompt, responses in prompts.values()
        for part in _parts(list(responses.values()), len(prompt), budget, shared)
    ]
    results: dict[tuple[bytes, bytes], Tensor] = {}
    for indices in pack(work, budget, shared):
        batch = [work[index] for index in indices]
        values = iter(_on_the_cpu(compute(model, batch)))
        for group in batch:
            prompt = _key(group.prompt)
            results |= {(prompt, _key(response)): next(values) for response in group.responses}
    return [[results[prompt, response] for response in responses] for prompt, responses in keys]


def _on_the_cpu(values: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """In one copy, since each would wait for the device."""
    flat = torch.cat([value.flatten() for value in values]).cpu()
    parts = flat.split([value.numel() for value in values])
    return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]


def _parts(responses: list[Tensor], prompt: int, budget: int, shared: bool) -> list[list[Tensor]]:
    """One prompt's responses in parts of bounded memory. A shared prompt is repeated only for as many tokens again."""
    parts: list[list[Tensor]] = []
    room = 0
    for response in responses:
        cost = len(response) if shared else prompt + len(response)
        if cost > room:
            parts.append([])
            room = max(budget, prompt) if shared else budget
        parts[-1].append(response)
        room -= cost
    return parts


def _key(ids: Tensor) -> bytes:
    return ids.cpu().int().numpy().tobytes()
