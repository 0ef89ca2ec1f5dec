"""`sampling.overlap`: ordering the next step's samples before this step trains."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from ...models.sampling.rollouts import Rollout
from ..engine.trainer import Engine

T = TypeVar("T")


class Lookahead(Generic[T]):
    """`place_order(engine, step)` orders a step's samples from the present weights."""

    def __init__(self, place_order: Callable[[Engine, int], T], overlap: bool) -> None:
        self._place_order, self._overlap = place_order, overlap
        self._ahead: T | None = None
        self._is_stale = False

    def for_this_step(self, engine: Engine) -> T:
        """This step's order. The first step after a start has none from the step before."""
        step, ahead = engine.state.global_step, self._ahead
        self._is_stale = ahead is not None
        if self._is_stale:  # Its samples differ from the present weights by a step, so others show a wrong engine.
            engine.record(engine.source.probe())
        order = self._place_order(engine, step) if ahead is None else ahead
        has_next = self._overlap and step + 1 < engine.state.max_steps
        self._ahead = self._place_order(engine, step + 1) if has_next else None
        return order

    def check(self, engine: Engine, rollouts: Sequence[Rollout]) -> None:
        """Hold the source to the trainer, by all the rollouts of this step."""
        if not self._is_stale:
            engine.record(engine.source.gap(rollouts))
