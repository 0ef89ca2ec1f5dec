"""Which groups a step gets, and which rank computes each."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """A step's groups depend on the seed and the step alone. An epoch's last step takes those that are left."""

    size: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.size // self.batch_size)

    def step(self, step: int) -> list[int]:
        epoch, place = divmod(step, self.steps_per_epoch)
        return _order(self.size, self.seed, epoch)[place * self.batch_size : (place + 1) * self.batch_size].tolist()


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Indices for each rank: the costliest first, each to the rank that has least so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        rank = loads.index(min(loads))
        shares[rank].append(index)
        loads[rank] += costs[index]
    return shares


def quarters(steps: int) -> dict[str, range]:
    """The steps, counted from 1, that a summary compares."""
    quarter = max(1, steps // 4)
    return {"first_quarter": range(1, quarter + 1), "last_quarter": range(steps - quarter + 1, steps + 1)}
