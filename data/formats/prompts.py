"""Formats that hold a prompt or a conversation, and perhaps responses to it."""

from collections.abc import Mapping
from typing import Any

from ..messages import ConversationField, ResponseField, TextField
from ..thumbs import THUMB_COLUMNS
from ..turns import Response, simplest
from .schema import COLUMNS, DECISIVE, Content, Schema, asked, pair, start_of_last_answer


class Conversation(Schema):
    """`messages`, which ms-swift makes a pair by adding another last answer or a whole other conversation."""

    needs = ({"messages"},)
    also_meta = {"rejected_response", "rejected_messages"}

    messages: ConversationField
    rejected_response: ResponseField | None = None
    rejected_messages: ConversationField | None = None

    def content(self) -> Content:
        start = start_of_last_answer(self.messages)
        prompt, answer = self.messages[:start], self.messages[start:]
        is_answered = bool(answer) and answer[-1]["role"] != "tool"
        if self.rejected_response is None and self.rejected_messages is None:
            return Content(prompt, (simplest(answer),)) if is_answered else Content(self.messages)
        if not is_answered:
            raise ValueError("has a rejected response, so `messages` must end with the chosen one")
        if self.rejected_response is not None:
            return Content(prompt, (simplest(answer), self.rejected_response), 1)
        return pair(None, self.messages, self.rejected_messages or [], 1, sides="`messages` and `rejected_messages`")


class ShareGpt(Conversation):
    needs = ({"conversations"},)
    unless = DECISIVE - {"rejected"}
    lowered = {"conversations"}
    renamed = {"conversations": "messages"}


class _WithResponses(Schema):
    response: ResponseField | None = None
    responses: list[ResponseField] | None = None
    completion: ResponseField | None = None
    """TRL's name for a response."""

    def given_responses(self) -> list[Response]:
        given = [*([] if self.response is None else [self.response]), *(self.responses or [])]
        return given if given or self.completion is None else [self.completion]


class Prompt(_WithResponses):
    needs = ({"prompt"},)
    also_meta = {"completion"}

    prompt: ConversationField

    def content(self) -> Content:
        return Content(self.prompt, self.given_responses())


class Question(Prompt):
    """A `question` and its `answer`, as in GSM8K. The answer stays in `meta`, where rule rewards and `sft` find it."""

    needs = ({"question"}, {"answer", "response", "completion"})
    unless = DECISIVE
    renamed = {"question": "prompt"}

    @classmethod
    def matches(cls, row: Mapping[str, Any]) -> bool:
        """An unknown column, such as `choices`, may be part of the question, so the user must then name the prompt."""
        return super().matches(row) and row.keys() <= COLUMNS | {"question", "completion", *THUMB_COLUMNS}


class Alpaca(_WithResponses):
    """An `instruction`, an `input` or both, and an `output`."""

    needs = ({"instruction", "input"}, {"instruction", "output"})
    unless = DECISIVE - {"input"} | {"question"}
    also_meta = {"output"}

    instruction: TextField | None = None
    input: TextField | None = None
    output: ResponseField | None = None

    def content(self) -> Content:
        if self.output is not None and self.given_responses():
            raise ValueError("has both an `output` and a response. Rename one, as in data.columns.my_output=output")
        given = self.given_responses() if self.output is None else [self.output]
        return Content(asked(self.instruction, self.input), given)
