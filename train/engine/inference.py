"""Running models without gradients while one trains, with the work shared among the ranks."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from torch import Tensor, nn

from ...core import ranks
from ...core.progress import progress
from ...core.store import in_chunks
from ...models.batching import infer
from ...models.loading.reference import Reference
from ...models.passes import TokenGroup
from ...rewards.interface import GROUPS_PER_CHUNK
from .tokenised import Tokenised
from .trainer import Engine

T = TypeVar("T")
Values = Callable[[Sequence[TokenGroup]], list[list[float]]]
"""From groups to a number for each of their responses."""


def share_out(engine: Engine, costs: Sequence[int], work: Callable[[list[int]], list[T]]) -> list[T]:
    """As `ranks.share_out`, for work that runs the engine's models."""

    def without_gradients(indices: list[int]) -> list[T]:
        with engine.inference():
            return work(indices)

    return ranks.share_out(costs, without_gradients)


def values_by(engine: Engine, model: nn.Module, compute: Callable[[nn.Module, Sequence[TokenGroup]], Tensor]) -> Values:
    """The `Values` that a pass such as `response_logprobs` gives, in forward passes that fit `micro_batch_tokens`."""

    def values(groups: Sequence[TokenGroup]) -> list[list[float]]:
        results = infer(model, groups, compute, engine.config.micro_batch_tokens)
        return [
            [float(sum(branches)) for branches in group.by_reply(group_results)]
            for group, group_results in zip(groups, results, strict=True)
        ]

    return values


def values_of_rows(engine: Engine, label: str, rows: Sequence[Tokenised], values: Values) -> list[list[float]]:
    """The `values` of each row, computed by all ranks together under a progress bar."""

    def work(indices: list[int]) -> list[list[float]]:
        results = []
        with progress(label, len(indices)) as advance:
            for chunk in in_chunks(indices, GROUPS_PER_CHUNK):
                results += values([rows[index].tokens for index in chunk])
                advance(len(chunk))
        return results

    return share_out(engine, [sum(row.tokens.lengths()) for row in rows], work)


@contextmanager
def reference_named(engine: Engine, name: str) -> Generator[Reference]:
    """The reference that the objective holds, or else one that is loaded for this block alone."""
    held = engine.objective.reference
    reference = held or Reference(name, engine.model, engine.chat)
    yield reference
    if not held:
        reference.release()
