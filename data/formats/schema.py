"""What every format has: how it is recognised, and the columns that any row may have."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict

from ..messages import IdListsField, TextField, ToolsField
from ..turns import Message, Response, as_messages, simplest

# Each of these decides a row's format. Other names, such as `completions` or `winner`, may be the user's own.
DECISIVE = {"prompt", "messages", "chosen", "rejected", "context", "query", "input"}
DECISIVE |= {"response1", "response2", "overall_preference", "win_response", "lose_response"}
# These are put in lower case in any row. A run's identity hashes the result, so a new format adds nothing here.
COLUMNS = DECISIVE | {"id", "idx", "language", "system", "tools", "meta", "response", "responses", "strength"}
COLUMNS |= {"answer", "answers", "dataset", "category", "source", "subset", "domain"}


class Content(NamedTuple):
    prompt: list[Message]
    responses: Sequence[Response] = ()
    strength: float | None = None


class Schema(BaseModel):
    """A format. Its fields are its columns, in any letter case, and a row's other columns become `meta`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    needs: ClassVar[Sequence[Set[str]]] = ()
    """A row has this format if it has a column from each of these sets, and none from `unless`."""
    unless: ClassVar[Set[str]] = set()
    also_meta: ClassVar[Set[str]] = set()
    """Fields that reward functions get in `meta` too."""
    lowered: ClassVar[Set[str]] = set()
    """What `tidy_columns` puts in lower case beside COLUMNS. Changing this or `renamed` changes runs' identities."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """Columns that `tidy_columns` gives another name, unless the row already has it."""

    id: int | str | None = None
    idx: int | str | None = None
    language: str | None = None
    system: TextField | None = None
    tools: ToolsField = None
    meta: dict[str, Any] | None = None
    sampled_ids: IdListsField = None

    @classmethod
    def matches(cls, row: Mapping[str, Any]) -> bool:
        """Whether a row, with its names in lower case, has this format."""
        return all(names & row.keys() for names in cls.needs) and not cls.unless & row.keys()

    def content(self) -> Content:
        raise NotImplementedError

    def chosen_came_first(self) -> bool | None:
        """Whether the first response of `content` is the one that a rater saw first, if the format tells."""
        return None

    def kept_columns(self) -> dict[str, Any]:
        """What the format adds to `meta` from its fields."""
        return {}


def asked(*parts: str | None) -> list[Message]:
    """A prompt of one user message, with each part on its own line, as LLaMA-Factory joins Alpaca's columns."""
    return [{"role": "user", "content": "\n".join(part for part in parts if part and part.strip())}]


def pair(
    prompt: list[Message] | None, better: Response, worse: Response, strength: float | None, sides: str
) -> Content:
    """Make a pair of two responses, which may be whole conversations. `sides` names the two in messages."""
    chosen, rejected = as_messages(better), as_messages(worse)
    if start := start_of_last_answer(chosen):  # Whole conversations, which repeat the prompt or stand in for it.
        if chosen[:start] != rejected[: start_of_last_answer(rejected)]:
            raise ValueError(f"{sides} are conversations that differ before the last answer")
        if prompt and any(message not in chosen[:start] for message in prompt):
            raise ValueError("`prompt` is not part of the conversation in `chosen`")
        prompt = chosen[:start]
    if prompt is None:
        raise ValueError(f"has {sides} but no `prompt`")
    return Content(prompt, (simplest(chosen[start:]), simplest(rejected[start:])), strength)


def start_of_last_answer(messages: list[Message]) -> int:
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(item, dict) for item in value)
