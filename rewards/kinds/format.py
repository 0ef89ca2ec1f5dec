"""`reward=format`: 1 for a response that has a required form, and 0 for any other."""

from collections.abc import Sequence
from typing import Literal

import regex
from pydantic import Field, field_validator

from ...data.records import Group
from ...data.turns import as_text
from ..interface import RewardKind, Score

SECONDS_TO_MATCH = 1


class FormatRewardConfig(RewardKind):
    kind: Literal["format"] = "format"
    pattern: str | None = Field(default=None, min_length=1)
    """A regular expression that the whole response must match. By default it must open with one <think> block."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            regex.compile(pattern or "")
        except regex.error as error:
            raise ValueError(f"is not a regular expression: {error}") from error
        return pattern

    def load(self) -> "FormatReward":
        return FormatReward(self.pattern)


class FormatReward:
    def __init__(self, pattern: str | None) -> None:
        self._pattern = regex.compile(pattern) if pattern else None  # Unlike `re`, it can give up on a match.

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [[self._score(as_text(text, reasoning=True).strip()) for text in group.responses] for group in groups]

    def _score(self, text: str) -> Score:
        if self._pattern is None:
            from trl.rewards import think_format_reward

            return Score(think_format_reward([[{"content": text}]])[0])
        try:
            return Score(1.0 if self._pattern.fullmatch(text, timeout=SECONDS_TO_MATCH) else 0.0)
        except TimeoutError:
            return Score(None, f"`pattern` took over {SECONDS_TO_MATCH} s to match. Avoid repeats that overlap")
