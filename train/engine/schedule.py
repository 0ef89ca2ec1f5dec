"""Which rows a step gets."""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil

import numpy as np


@dataclass(frozen=True)
class Schedule:
    """A step's rows depend on the seed and the step alone. An epoch's last step takes those that are left."""

    size: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return ceil(self.size / self.batch_size)

    def step(self, step: int) -> list[int]:
        epoch, place = divmod(step, self.steps_per_epoch)
        return _order(self.size, self.seed, epoch)[place * self.batch_size : (place + 1) * self.batch_size].tolist()

    def rows_reached(self, steps: int) -> list[int]:
        """The rows that any of a run's `steps` gets, each once."""
        return [index for step in range(min(steps, self.steps_per_epoch)) for index in self.step(step)]


@lru_cache(maxsize=1)
def _order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(size)
