"""`reward=function`: a Python function of the user's."""

import copy
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from ...core.config import OPERATIONAL
from ...core.errors import UserCodeError, UserError
from ...core.user_code import CODE, Target, describe, load_function
from ...data.records import Group
from ...data.turns import as_text
from ..interface import RewardKind, Score
from ..time_limit import TimeLimit, TimeLimitExceeded

log = logging.getLogger(__name__)


class FunctionRewardConfig(RewardKind):
    kind: Literal["function"] = "function"
    target: Annotated[Target, CODE]
    """FILE.py:NAME. NAME(prompt, responses) returns a float, or None, for each. It gets `meta` if it declares it."""
    timeout: Annotated[float | None, OPERATIONAL] = Field(default=60, gt=0, le=10**6)
    """Seconds for one call, after which that prompt's responses count as failures. null is no limit."""
    reasoning: bool = False
    """Give it each response with its reasoning, in a think block before the answer."""

    @property
    def sees_order(self) -> bool:
        return True

    def check(self, groups: Sequence[Group]) -> None:
        self.load()

    def load(self) -> "FunctionReward":
        return FunctionReward(load_function("reward.target", self.target), self.timeout, self.reasoning)


class FunctionReward:
    def __init__(self, function: Callable[..., Any], timeout: float | None, reasoning: bool = False) -> None:
        self._function, self._reasoning = function, reasoning
        self._has_withheld = False
        self._timeout, self._time_limit = timeout, TimeLimit(timeout)
        self._wants_meta = "meta" in inspect.signature(function).parameters

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [self._score_in_time(group) for group in groups]

    def _score_in_time(self, group: Group) -> list[Score]:
        try:
            return self._time_limit.run(lambda: self._score(group))
        except TimeLimitExceeded:
            error = f"the function did not return within its `timeout` of {self._timeout:g} s"
            return [Score(None, error) for _ in group.responses]

    def _score(self, group: Group) -> list[Score]:
        texts = [as_text(response, self._reasoning) for response in group.responses]
        if not self._has_withheld and texts != [as_text(response, reasoning=True) for response in group.responses]:
            self._has_withheld = True
            log.info("The reward's function gets each answer without its reasoning. Its key `reasoning` adds that.")
        meta = {"meta": copy.deepcopy(group.meta)} if self._wants_meta else {}
        try:
            values = self._function(copy.deepcopy(group.prompt), texts, **meta)
        except Exception as error:
            raise UserCodeError(f"failed on row {group.id}: {describe(error)}", key="reward.target") from error
        try:
            scores = list(map(_as_score, values))
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(group.responses) or isinstance(values, str | dict):
            raise UserError(
                f"must return a number or None for each of the {len(group.responses)} responses "
                f"of row {group.id}, and returned {values!r:.80}",
                key="reward.target",
            )
        return scores


def _as_score(value: Any) -> Score:
    return Score(None, "the function returned None") if value is None else Score.of(float(value))
