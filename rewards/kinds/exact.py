"""`reward=exact`: 1 for a response whose final answer is the row's, and 0 for any other."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal

from ...data.records import Group
from ..answers import AnswerRewardConfig, stated_answer
from ..interface import Score

# With a leading zero it is a code, such as 007, and stays text.
NUMBER = re.compile(r"-?(0|[1-9]\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?")
LATEX_WRAPPER = re.compile(r"\$([^$]+)\$|\\text(?:bf)?\{([^{}]+)\}")


class ExactRewardConfig(AnswerRewardConfig):
    kind: Literal["exact"] = "exact"

    def load(self) -> "ExactReward":
        return ExactReward(self)


class ExactReward:
    def __init__(self, config: ExactRewardConfig) -> None:
        self._config = config

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        return [self._score(group) for group in groups]

    def _score(self, group: Group) -> list[Score]:
        right = {_comparable(stated_answer(answer)) for answer in self._config.answers(group)}
        given = map(stated_answer, group.responses)
        return [Score(float(_comparable(answer) in right)) for answer in given]


def _comparable(answer: str) -> str | Decimal:
    """A number by its value, since files hold 42 as 42.0, and a text without regard to letter case and spacing."""
    text = " ".join(unicodedata.normalize("NFC", answer).casefold().split())
    if wrapped := LATEX_WRAPPER.fullmatch(text):
        text = (wrapped[1] or wrapped[2]).strip()
    return Decimal(text.replace(",", "")) if NUMBER.fullmatch(text) else text
