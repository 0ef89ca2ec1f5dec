"""`reward=function`: a Python function of the user's."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from ...core.errors import UserError
from ...core.user_code import CODE, Target, describe, load_function
from ...data.records import Group, as_text
from ..interface import RewardKind, Score


class FunctionRewardConfig(RewardKind):
    kind: Literal["function"] = "function"
    target: Annotated[Target, CODE]
    """FILE.py:NAME. NAME(prompt, responses) returns a float, or None, for each. It gets `meta` if it declares it."""

    @property
    def sees_order(self) -> bool:
        return True

    def check(self, groups: Sequence[Group]) -> None:
        self.load()

    def load(self) -> "FunctionReward":
        return FunctionReward(load_function("reward.target", self.target))


class FunctionReward:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._wants_meta = "meta" in inspect.signature(function).parameters

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [self._score(group) for group in groups]

    def _score(self, group: Group) -> list[Score]:
        texts = [as_text(response) for response in group.responses]
        meta = {"meta": copy.deepcopy(group.meta)} if self._wants_meta else {}
        try:
            values = self._function(copy.deepcopy(group.prompt), texts, **meta)
        except Exception as error:
            raise UserError(f"failed on row {group.id}: {describe(error)}", key="reward.target") from error
        try:
            scores = [Score(None, "the function returned None") if v is None else Score.of(float(v)) for v in values]
        except (TypeError, ValueError):
            scores = None
        if scores is None or len(scores) != len(group.responses) or isinstance(values, str | dict):
            raise UserError(
                f"must return a number or None for each of the {len(group.responses)} responses "
                f"of row {group.id}, and returned {values!r:.80}",
                key="reward.target",
            )
        return scores
