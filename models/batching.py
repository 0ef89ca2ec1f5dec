"""Groups packed into forward passes by a budget of tokens."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .passes import Branch, TokenGroup, shares_prompts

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


def deal_passes(groups: Sequence[TokenGroup], ranks: int, budget: int | None, shared: bool) -> list[list[list[int]]]:
    """Deal the groups to passes and ranks. Returns the groups' indices for each pass, and within it for each rank.

    With ZeRO, every rank waits for the slowest one in each pass. So long groups go into the same pass, and when one
    is over the budget, the other ranks may take as many tokens as it has. Without a budget, a rank takes one group.
    """
    if ranks == 1 and budget:
        return [[batch] for batch in pack(groups, budget, shared)]
    costs = [tokens_computed([group], shared) for group in groups]
    passes, left = [], sorted(range(len(groups)), key=lambda index: -costs[index])
    while left:
        room, waiting, left = max(budget, costs[left[0]]) if budget else 0, left, []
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
    """`compute`'s result for each branch of each group, in input order.

    Groups that have the same prompt compute it once, and equal responses to it get exactly equal results.
    """
    shared = shares_prompts(model)
    work = []
    for group in _one_group_per_prompt(groups):
        parts = _parts(group.branches(), len(group.prompt), budget, shared)
        work += [TokenGroup.of(group.prompt, part) for part in parts]
    results: dict[tuple[bytes, bytes], Tensor] = {}
    for indices in pack(work, budget, shared):
        batch = [work[index] for index in indices]
        values = iter(_on_the_cpu(compute(model, batch)))
        for group in batch:
            results |= {key: next(values) for key in _response_keys(group)}
    return [[results[key] for key in _response_keys(group)] for group in groups]


def _one_group_per_prompt(groups: Sequence[TokenGroup]) -> list[TokenGroup]:
    """Merge the groups that have the same prompt, and keep each of its different responses once."""
    merged: dict[bytes, tuple[Tensor, dict[bytes, Branch]]] = {}
    for group in groups:
        _, branches = merged.setdefault(Branch(group.prompt).as_bytes(), (group.prompt, {}))
        branches |= {branch.as_bytes(): branch for branch in group.branches()}
    return [TokenGroup.of(prompt, list(branches.values())) for prompt, branches in merged.values()]


def _response_keys(group: TokenGroup) -> list[tuple[bytes, bytes]]:
    prompt = Branch(group.prompt).as_bytes()
    return [(prompt, branch.as_bytes()) for branch in group.branches()]


def _on_the_cpu(values: Sequence[Tensor] | Tensor) -> list[Tensor]:
    """Move the values to the CPU in one copy, since every copy waits for the device."""
    flat = torch.cat([value.flatten() for value in values]).cpu()
    parts = flat.split([value.numel() for value in values])
    return [part.view(value.shape) for part, value in zip(parts, values, strict=True)]


def _parts(responses: Sequence[Branch], prompt_tokens: int, budget: int, shared: bool) -> list[list[Branch]]:
    """Split one prompt's responses into parts that bound a pass's memory.

    Each part computes the prompt again, so a shared prompt's part may hold as many tokens as the prompt has.
    """
    parts: list[list[Branch]] = []
    room = 0
    for response in responses:
        cost = len(response.ids) + (0 if shared else prompt_tokens)
        if cost > room:
            parts.append([])
            room = max(budget, prompt_tokens) if shared else budget
        parts[-1].append(response)
        room -= cost
    return parts
