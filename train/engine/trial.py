"""Training on a job's largest pass before its first step, so that a job that cannot fit fails at once."""

import logging
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.batching import pack, tokens_computed
from ...models.passes import TokenGroup

log = logging.getLogger(__name__)

GIB = 2**30

TrainOn = Callable[[Sequence[TokenGroup]], None]  # A forward and a backward pass that change nothing.


@dataclass(frozen=True)
class LargestPass:
    row: int | str
    """The id of its longest row."""
    groups: Sequence[TokenGroup]

    @classmethod
    def packed(cls, longest: Sequence[tuple[int | str, TokenGroup]], budget: int, shared: bool) -> "LargestPass":
        """The fullest pass of a step that had all these rows, each given with its id."""
        groups = [group for _, group in longest]
        fullest = max(pack(groups, budget, shared), key=lambda p: tokens_computed([groups[i] for i in p], shared))
        return cls(longest[fullest[0]][0], [groups[index] for index in fullest])


def with_longest_responses(prompt: Tensor, n: int, tokens: int) -> TokenGroup:
    """A prompt whose responses are still to be sampled. Its own tokens stand in for them."""
    return TokenGroup(prompt, [prompt[torch.arange(tokens) % len(prompt)]] * n)


def run_trial(largest: LargestPass, tokens: int, train_on: TrainOn, device: torch.device) -> int:
    """The bytes that the pass takes at its peak, beyond those that were in use before."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    with failing_early(largest, tokens):
        train_on(largest.groups)
    peak, total = torch.cuda.max_memory_allocated(device), torch.cuda.mem_get_info(device)[1]
    message = "Trial: the largest pass, of %d tokens with row %s, takes %.1f of the GPU's %.0f GiB."
    log.info(message, tokens, largest.row, peak / GIB, total / GIB)
    return peak - before


@contextmanager
def failing_early(largest: LargestPass, tokens: int) -> Generator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = f"The largest pass, of {tokens} tokens with row {largest.row}, ran out of memory in a trial."
        raise torch.OutOfMemoryError(message) from error
