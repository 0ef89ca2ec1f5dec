"""What the processes of one job tell each other outside a training pass. For a process alone, all of it is trivial.

These exchanges have no time limit, so a rank can wait for another's judge or disk.
`launch/cluster/membership.py` notices a rank that has died.
"""

import os
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from .errors import BudgetError

# How much longer the slowest rank may take, as a share, so that neighbouring items stay on one rank.
SLACK_FOR_NEIGHBOURS = 0.1

T = TypeVar("T")

_group: Any = None


def is_launched() -> bool:
    """Whether torchrun, `deepspeed` or `accelerate launch` has started this process as a rank."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def connect(group: Any) -> None:
    """Use `group`, a gloo process group of all ranks, for the exchanges of this module."""
    global _group
    _group = group


def connected() -> bool:
    return _group is not None


def count() -> int:
    return _group.size() if connected() else 1


def index() -> int:
    return _group.rank() if connected() else 0


def is_first() -> bool:
    """Whether this is the rank that logs and writes files. Until the ranks have connected, the launcher says so."""
    if is_launched() and not connected():
        return os.environ["RANK"] == "0"
    return index() == 0


def place_on_node() -> tuple[int, int]:
    """This rank's index among those of its node, and how many they are. A node's ranks are consecutive."""
    if not connected():
        return 0, 1
    return int(os.environ["LOCAL_RANK"]), int(os.environ.get("LOCAL_WORLD_SIZE", count()))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    import torch.distributed

    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value, _group)
    return values


def from_first(value: T) -> T:
    """The first rank's value, on every rank."""
    return gather(value)[0]


def share_out(costs: Sequence[int], work: Callable[[list[int]], list[T]]) -> list[T]:
    """Divide items among the ranks by their `costs`, and give every rank all results, in the items' order.

    Every rank calls this with the same costs. `work` is called once, with this rank's indices in ascending order, even
    if there are none, and returns a result for each. If it raises a `BudgetError` on one rank, the others first finish
    their share, so that what they have paid for is recorded, and then all raise it.
    """
    shares = deal(costs, count())
    try:
        outcome = work(shares[index()])
    except BudgetError as error:
        outcome = error
    results: dict[int, T] = {}
    for share, rank_outcome in zip(shares, gather(outcome), strict=True):
        if isinstance(rank_outcome, BudgetError):
            raise rank_outcome
        results.update(zip(share, rank_outcome, strict=True))
    return [results[item] for item in range(len(costs))]


def share_by(costs: Sequence[int]) -> list[int]:
    """The indices that `share_out` gives this rank."""
    return deal(costs, count())[index()]


def least(number: int) -> int:
    """The smallest of the ranks' numbers, on every rank."""
    if count() == 1:
        return number
    import torch

    found = torch.tensor(number, device="cpu")  # While ZeRO-3 loads a model, the default is the GPU.
    torch.distributed.all_reduce(found, torch.distributed.ReduceOp.MIN, _group)
    return int(found)


def wait() -> None:
    """Return once every rank has come here."""
    least(0)


def share_of(limit: int) -> int:
    """This rank's part of a limit that holds for the whole job."""
    return max(1, limit // count())


def deal(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """The indices of each rank's items, so that all ranks finish at about the same time.

    Neighbours may share a document, which a rank then reads once, so each rank gets a consecutive stretch. Where items
    are too few or too uneven for that, they are dealt one by one.
    """
    costs = [max(1, cost) for cost in costs]

    def slowest(shares: list[list[int]]) -> int:
        return max(sum(costs[item] for item in share) for share in shares)

    stretches, one_by_one = _stretches(costs, ranks), _costliest_first(costs, ranks)
    if all(stretches) and slowest(stretches) <= (1 + SLACK_FOR_NEIGHBOURS) * slowest(one_by_one):
        return stretches
    return one_by_one


def _stretches(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Lay the items end to end, cut that line into equal parts, and give an item to the part that holds its middle."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total = sum(costs)
    for item, end in enumerate(accumulate(costs)):
        middle = end - costs[item] / 2
        shares[int(middle / total * ranks)].append(item)
    return shares


def _costliest_first(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Give each item, from the costliest down, to the rank that has the least work so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        rank = loads.index(min(loads))
        shares[rank].append(item)
        loads[rank] += costs[item]
    return [sorted(share) for share in shares]
