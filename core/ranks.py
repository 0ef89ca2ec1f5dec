"""What the processes of one job tell each other outside a training pass. For a process alone, all of it is trivial.

These exchanges have no time limit, so a rank can wait for another's judge or disk.
`launch/cluster/membership.py` notices a rank that has died.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from .errors import BudgetError

T = TypeVar("T")

_group: Any = None


def connect(group: Any) -> None:
    """`group` is a gloo process group of all ranks."""
    global _group
    _group = group


def connected() -> bool:
    return _group is not None


def count() -> int:
    return _group.size() if connected() else 1


def index() -> int:
    return _group.rank() if connected() else 0


def is_first() -> bool:
    return index() == 0


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    import torch.distributed

    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value, _group)
    return values


def pausable(work: Callable[[], T]) -> T | BudgetError:
    """For `gather_unless_paused`. A rank that has spent its budget lets the others' calls finish and be recorded."""
    try:
        return work()
    except BudgetError as error:
        return error


def gather_unless_paused(value: T | BudgetError) -> list[T]:
    values: list[Any] = gather(value)
    if pause := next((own for own in values if isinstance(own, BudgetError)), None):
        raise pause
    return values


def least(number: int) -> int:
    if count() == 1:
        return number
    import torch

    found = torch.tensor(number, device="cpu")  # While ZeRO-3 loads a model, the default is the GPU.
    torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MIN, _group)
    return int(found)


def wait() -> None:
    least(0)


def share_of(limit: int) -> int:
    """This rank's part of a limit that holds for the whole job."""
    return max(1, limit // count())


def stretches(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Consecutive indices for each rank, of about equal cost. Neighbours, which may share a document, stay together."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total = sum(costs)
    for place, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
        shares[(2 * end - cost) * ranks // (2 * total + 1)].append(place)
    return shares
