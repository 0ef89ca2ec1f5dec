"""What every reward is: it takes groups of text, and gives each response a number or an explicit failure."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from math import isfinite
from typing import Any, ClassVar, Protocol

from ..data.config import Config
from ..data.errors import RunError, UserError
from ..data.records import Group
from ..data.run_folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Score:
    value: float | None
    """None is a failure, and `error` says why."""
    error: str | None = None
    truncated: bool = False
    """Whether the reward saw less than the whole text."""
    detail: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, value: float, truncated: bool = False) -> "Score":
        return cls(value, truncated=truncated) if isfinite(value) else cls(None, f"the reward is {value}", truncated)


class Reward(Protocol):
    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        """A score for each response of each group, in input order."""
        ...


class RewardKind(Config):
    """The base of each kind's config."""

    chunk: ClassVar[int] = 64
    """Groups that are scored between two saves of a run's progress."""

    def check(self, groups: Sequence[Group]) -> None:
        """Refuse what can be seen to be wrong, in the settings or the prompts, before any weights load."""

    def load(self) -> Reward:
        raise NotImplementedError


class Scorer:
    """A reward at work in a run: loaded when first needed, with progress shown and saved, and failures reported."""

    def __init__(self, kind: RewardKind, run: RunFolder) -> None:
        self._kind, self._run = kind, run

    @cached_property
    def reward(self) -> Reward:
        try:
            return self._kind.load()
        except UserError as error:
            raise UserError(str(error) if str(error).startswith("reward.") else f"reward: {error}") from error

    def score_all(self, groups: Sequence[Group], label: str = "scoring") -> list[list[Score]]:
        """Stops the run if nothing could be scored."""
        saved = self._run.resumable(label, groups, self._work, self._kind.chunk)
        results = [[Score(**score) for score in scores] for scores in saved]
        scores = [score for group in results for score in group]
        if errors := Counter(score.error for score in scores if score.value is None):
            message = f"The reward failed on {errors.total()} of {len(scores)} responses: {errors.most_common(1)[0][0]}"
            if errors.total() == len(scores):
                self._run.forget(label)
                raise RunError(message)
            log.warning(message)
        if truncated := sum(score.truncated for score in scores):
            log.warning(
                "%d of %d responses were scored on shortened text or cut-off judge notes.", truncated, len(scores)
            )
        return results

    def _work(self, groups: Sequence[Group]) -> list[Any]:
        return [[asdict(score) for score in scores] for scores in self.reward.score(groups)]
