"""What the rewards that check an answer share: a row's right answers, and the answer that a text ends with."""

import re
from collections.abc import Sequence
from decimal import Decimal
from math import isfinite
from typing import Any

from pydantic import Field

from ..core.errors import UserError
from ..data.records import Group, label_key
from ..data.turns import Response, as_text
from .interface import RewardKind

BOX = re.compile(r"\\boxed\s*\{")
BRACE = re.compile(r"\\.|[{}]")  # A backslash takes the next character with it, so that `\{` is no brace.
ANSWER_LABEL = re.compile(r"\banswer(?:[* ]{0,4}:|\s+is\b[* ]{0,4}:?)", re.IGNORECASE)


class AnswerRewardConfig(RewardKind):
    """The base of rewards that hold a response against a column of its row."""

    column: str = Field(default="answer", min_length=1)
    """The column with the right answer: a text, a number, or a list of which any is right."""

    def check(self, groups: Sequence[Group]) -> None:
        for group in groups:
            self.answers(group)

    def answers(self, group: Group) -> list[str]:
        """The row's right answers as texts. Raises UserError if it has none."""
        names = [name for name in (self.column, *group.meta) if label_key(name) == label_key(self.column)]
        cells = [group.meta[name] for name in names if name in group.meta]
        if not cells:
            others = f". Its other columns are {', '.join(group.meta):.200}" if group.meta else ""
            raise UserError(f"row {group.id} has no `{self.column}`{others}", key="reward.column")
        items = cells[0] if isinstance(cells[0], list) else [cells[0]]
        if any(isinstance(item, list | dict) for item in items):
            message = f"`{self.column}` of row {group.id} must be a text, a number or a list of those"
            raise UserError(message, key="reward.column")
        answers = [text for text in map(_as_text, items) if stated_answer(text)]
        if not answers:
            raise UserError(f"`{self.column}` of row {group.id} is empty", key="reward.column")
        return answers


def _as_text(value: Any) -> str:
    if isinstance(value, float):  # pandas writes an empty cell as NaN, and Python 0.00001 as 1e-05.
        return f"{Decimal(repr(value)):f}" if isfinite(value) else ""
    return "" if value is None else str(value)


def conclusion(response: Response) -> str:
    """The part of a text that holds its answer: what is in its last <answer> tag, or else all after its think block."""
    text = as_text(response)
    before_end, end_tag, _ = text.rpartition("</answer>")
    _, start_tag, tagged = before_end.rpartition("<answer>")
    return tagged if start_tag and end_tag else text


def stated_answer(response: Response) -> str:
    """The answer alone, without the reasoning before it. A text that marks no answer is taken whole."""
    text = conclusion(response).strip()
    if (boxed := _last_box(text)) is not None:
        return _without_decoration(boxed)
    last_line = text.rpartition("\n")[2]
    if "####" in last_line:  # GSM8K's mark. On an earlier line it is a Markdown heading.
        text = last_line.rpartition("####")[2]
    *reasoning, after_label = ANSWER_LABEL.split(text)
    if reasoning:
        text = after_label.removeprefix("**").strip().partition("\n")[0]
    return _without_decoration(text)


def _last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{…}`, or None if there is none or it is never closed."""
    starts = [found.end() for found in BOX.finditer(text)]
    if not starts:
        return None
    depth = 1
    for brace in BRACE.finditer(text, starts[-1]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[starts[-1] : brace.start()]
    return None


def _without_decoration(answer: str) -> str:
    """Remove the spaces, the bold marks and the full stop around an answer, unless they are all that it is."""
    answer = answer.strip()
    plain = answer.removesuffix(".").removeprefix("**").removesuffix("**").removesuffix(".")
    return plain.strip() or answer
