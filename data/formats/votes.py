"""Formats with a response A and a response B, with or without a verdict on them."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from ..messages import ConversationField, ResponseField, TextField, exchanges
from .schema import DECISIVE, Content, Schema, is_texts, pair

WINNER = re.compile(r"(?:(?:model|response|answer)[ _]?)?([ab])(?: ?> ?(?!\1)[ab])?|tie.*|draw|both[ _]?bad")
WINNER_COLUMNS = {"winner", "winner_model_a"}


class _TwoSides(Schema):
    prompt: ConversationField | None = None
    response_a: ResponseField = Field(validation_alias=AliasChoices("response_a", "conversation_a"))
    response_b: ResponseField = Field(validation_alias=AliasChoices("response_b", "conversation_b"))

    @model_validator(mode="before")
    @classmethod
    def _from_turns(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Make conversations of the arena's Kaggle files, whose three columns each list a text for every turn."""
        questions, *sides = (_listed(row.get(name)) for name in ("prompt", "response_a", "response_b"))
        if not is_texts(questions) or any(len(answers) != len(questions) for answers in sides):
            return row
        a, b = (exchanges(zip(questions, answers, strict=True)) for answers in sides)
        return row | {"prompt": None, "response_a": a, "response_b": b}

    def _pair(self, first: str, strength: float | None) -> Content:
        """Both responses, starting with side `first`."""
        better, worse = (self.response_b, self.response_a) if first == "b" else (self.response_a, self.response_b)
        if self.prompt is None and isinstance(better, str):
            raise ValueError("has two responses but no `prompt`")
        return pair(self.prompt, better, worse, strength, sides="the two sides")


class Arena(_TwoSides):
    """Two answers and a `winner`, or a column for each outcome."""

    needs = (WINNER_COLUMNS, {"response_a", "conversation_a"})
    unless = DECISIVE - {"prompt"}
    lowered = {"question", "response_a", "response_b", "conversation_a", "conversation_b"}
    lowered |= {"winner", "winner_model_a", "winner_model_b", "winner_tie"}
    renamed = {"question": "prompt"}

    winner: TextField | None = None
    winner_model_a: bool = False
    winner_model_b: bool = False
    winner_tie: bool = False

    @classmethod
    def matches(cls, row: Mapping[str, Any]) -> bool:
        """An empty `winner` is a vote that nobody has cast yet."""
        is_open = row.keys() & WINNER_COLUMNS == {"winner"} and row["winner"] in (None, "") and "prompt" in row
        return super().matches(row) and not is_open

    def content(self) -> Content:
        side = self._side()
        return self._pair(side, float(side != "tie"))

    def chosen_came_first(self) -> bool:
        return self._side() != "b"

    def _side(self) -> str:
        """The winner: "a", "b" or "tie"."""
        if self.winner is None:
            marked = {"a": self.winner_model_a, "b": self.winner_model_b, "tie": self.winner_tie}
            if sum(marked.values()) != 1:
                raise ValueError("needs a `winner`, or 1 in just one of winner_model_a, winner_model_b and winner_tie")
            return max(marked, key=marked.__getitem__)
        if found := WINNER.fullmatch(self.winner.strip().lower()):
            return found[1] or "tie"
        named = [side for side in "ab" if self.winner == (self.model_extra or {}).get(f"model_{side}")]
        if len(named) != 1:
            raise ValueError(f"winner: is {self.winner!r:.40}, and must be model_a, model_b or tie")
        return named[0]


class TwoResponses(_TwoSides):
    """Two answers that nobody has judged yet."""

    needs = ({"prompt"}, {"response_a"}, {"response_b"})
    unless = DECISIVE - {"prompt", "context", "input"} | {"winner_model_a", "response", "responses", "completion"}
    also_meta = {"response_a", "response_b"}

    @classmethod
    def matches(cls, row: Mapping[str, Any]) -> bool:
        return super().matches(row) and row.get("winner") in (None, "")

    def content(self) -> Content:
        return self._pair("a", None)


class JudgeBench(Schema):
    needs = ({"response_a", "response_b"},)
    unless = DECISIVE
    lowered = {"pair_id", "question", "response_a", "response_b", "label"}

    question: ConversationField
    response_a: ResponseField
    response_b: ResponseField
    label: Annotated[Literal["A>B", "B>A"], BeforeValidator(lambda value: "".join(str(value).upper().split()))]
    own_id: int | str | None = Field(default=None, alias="pair_id")

    @model_validator(mode="before")
    @classmethod
    def _has_label(cls, row: dict[str, Any]) -> dict[str, Any]:
        if "question" in row and "label" not in row:
            raise ValueError("has no `label` or `winner`. To read it without one, set data.columns.prompt=question")
        return row

    def content(self) -> Content:
        both = (self.response_a, self.response_b)
        return Content(self.question, both if self.label == "A>B" else both[::-1], 1)

    def chosen_came_first(self) -> bool:
        return self.label == "A>B"

    def kept_columns(self) -> dict[str, Any]:
        return {"pair_id": self.own_id, "label": self.label}


def _listed(value: Any) -> list[Any]:
    """The value as a list, which it may hold as JSON. Anything else gives an empty one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []
