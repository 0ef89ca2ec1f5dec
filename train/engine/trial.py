"""Training on a job's largest pass before its first step, so that a job that cannot fit its GPU fails at once."""

import heapq
import logging
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil

import torch
from torch import Tensor

from ...core import ranks
from ...models.batching import pack, tokens_computed
from ...models.loading import sharding
from ...models.passes import TokenGroup, shares_prompts
from ...models.private import of_deepspeed, of_transformers
from ..dry_run.memory import OPTIMISER_BYTES
from .config import TrainConfig
from .hf_trainer import HfTrainer
from .recomputation import Recomputation
from .saving import trained_parameters
from .tokenised import Tokenised

log = logging.getLogger(__name__)

GIB = 2**30

Forward = Callable[[Sequence[TokenGroup]], Tensor]


@dataclass(frozen=True)
class LargestPass:
    row: int | str
    """The id of its longest row."""
    groups: Sequence[TokenGroup]
    tokens: int

    @classmethod
    def of(
        cls, rows: Iterable[Tokenised], as_group: Callable[[Tokenised], TokenGroup], config: TrainConfig, shared: bool
    ) -> "LargestPass":
        """The fullest pass of a step that had the longest of these rows."""

        def size(row: Tokenised) -> int:
            return max(row.tokens.longest(), tokens_computed([row.tokens], shared))  # A prompt may be all it has.

        longest = heapq.nlargest(config.batch_size, rows, key=size)
        groups = [as_group(row) for row in longest]
        candidates = []
        for indices in pack(groups, config.micro_batch_tokens, shared):
            batch = [groups[index] for index in indices]
            candidates.append(cls(longest[indices[0]].id, batch, tokens_computed(batch, shared)))
        return max(candidates, key=lambda candidate: candidate.tokens)


def with_longest_responses(prompt: Tensor, n: int, tokens: int) -> TokenGroup:
    """A group for a prompt whose responses are still to be sampled. Its own tokens stand in for them."""
    return TokenGroup(prompt, [prompt[torch.arange(tokens) % len(prompt)]] * n)


def try_largest_pass(largest: LargestPass, forward: Forward, trainer: HfTrainer, config: TrainConfig) -> None:
    """Stop now if the pass does not fit. Otherwise use the room that is left to recompute fewer layers."""
    device, train_on = trainer.args.device, partial(_train_without_effect, forward, trainer, config)
    with _failing_early(largest):
        _optimisers_room = torch.empty(_optimiser_bytes_to_come(trainer, config), dtype=torch.uint8, device=device)
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        train_on(largest.groups)
    peak, total = torch.cuda.max_memory_allocated(device), torch.cuda.mem_get_info(device)[1]
    message = "Trial: the largest pass, of %d tokens with row %s, takes %.1f of the GPU's %.0f GiB."
    log.info(message, largest.tokens, largest.row, peak / GIB, total / GIB)

    # Eager attention keeps weights that grow with the square of the length, which a short probe would miss.
    is_linear = shares_prompts(trainer.model) or of_transformers.attention_implementation(trainer.model) == "sdpa"
    # Under ZeRO-3, a layer that keeps its activations may keep its gathered weights with them.
    if not is_linear or config.sets_checkpointing or sharding.is_active():
        return
    group_size = config.deepspeed.sequence_parallel
    recomputation = Recomputation(trainer.model, ceil(largest.tokens / group_size), peak - before)
    recomputation.probe(train_on, group_size)
    if trainer.is_deepspeed_enabled:
        recomputation.decide_once(ceil(max(largest.tokens, config.micro_batch_tokens) / group_size))
    else:
        recomputation.decide_for_each_pass()


def _train_without_effect(
    forward: Forward, trainer: HfTrainer, config: TrainConfig, groups: Sequence[TokenGroup]
) -> None:
    """Run a pass as in the middle of a step, with weight zero. DeepSpeed adds its zeros to the first gradient."""
    trainer.model_wrapped.train()
    if not trainer.is_deepspeed_enabled and config.batch_size > ranks.count():
        for parameter in trained_parameters(trainer.model).values():  # A later pass finds the earlier ones' gradients.
            parameter.grad = torch.zeros_like(parameter)
    trainer.backward(lambda: {"loss": forward(groups)}, weight=0, is_last=False)
    if not trainer.is_deepspeed_enabled:
        trainer.model.zero_grad()


def _optimiser_bytes_to_come(trainer: HfTrainer, config: TrainConfig) -> int:
    """What the optimiser's first step will take of the device, for moments that do not exist yet."""
    optimizer, zero = trainer.optimizer, config.deepspeed.zero()
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    if optimizer.state or (zero.get("offload_optimizer") or {}).get("device", "none") != "none":
        return 0
    trained = sum(map(of_deepspeed.full_size, trained_parameters(trainer.model).values()))
    moments = next(size for name, size in OPTIMISER_BYTES.items() if name in trainer.args.optim)
    return moments * trained // (ranks.count() if zero["stage"] else 1)


@contextmanager
def _failing_early(largest: LargestPass) -> Generator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = f"The largest pass, of {largest.tokens} tokens with row {largest.row}, ran out of memory in a trial."
        raise torch.OutOfMemoryError(message) from error
