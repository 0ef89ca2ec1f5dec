"""The row formats that are recognised, and how each becomes a group."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from .errors import explain
from .files import json_line
from .messages import ConversationField, ResponseField, TextField, ToolsField, simplest
from .records import UNKNOWN_LANGUAGE, Group, Message, Response, as_messages

# For the tasks of LongBench whose `input` is empty.
SUMMARY_REQUESTS = {
    "gov_report": "Summarise this government report in about one page.",
    "multi_news": "Summarise these news articles together in about one page.",
    "vcsum": "请为这份会议记录写一段总结。",
}


class Content(NamedTuple):
    prompt: list[Message]
    responses: Sequence[Response] = ()
    strength: float | None = None


class Schema(BaseModel):
    """The columns that every format may have. Columns that a format does not name become `meta`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    id: int | str | None = None
    idx: int | str | None = None
    language: str | None = None
    system: TextField | None = None
    tools: ToolsField = None
    meta: dict[str, Any] | None = None

    def content(self) -> Content:
        raise NotImplementedError

    def kept_columns(self) -> dict[str, Any]:
        return {}


class HelpSteer3(Schema):
    context: ConversationField
    response1: ResponseField
    response2: ResponseField
    overall_preference: int = Field(ge=-3, le=3)

    def content(self) -> Content:
        pair = (self.response1, self.response2)
        # A negative preference means that response 1 is better.
        return Content(self.context, pair[::-1] if self.overall_preference > 0 else pair, abs(self.overall_preference))

    def kept_columns(self) -> dict[str, Any]:
        """Its sign tells which response was the first, where other columns speak of that."""
        filled = {name.strip().lower() for name, value in (self.model_extra or {}).items() if value}
        numbered = filled & {"individual_preference", "helpfulness1"}
        return {"overall_preference": self.overall_preference} if numbered else {}


class LongRewardPrompt(Schema):
    context: TextField
    query: TextField
    answer: ResponseField | None = None

    def content(self) -> Content:
        prompt = [{"role": "user", "content": f"{self.context}\n\n{self.query}"}]
        return Content(prompt, () if self.answer is None else (self.answer,))

    def kept_columns(self) -> dict[str, Any]:
        return {"query": self.query} | ({} if self.answer is None else {"answer": self.answer})


class LongRewardPair(LongRewardPrompt):
    win_response: ResponseField
    lose_response: ResponseField

    def content(self) -> Content:
        if self.win_response == self.lose_response == "none":  # The `sft` split of LongReward-10k.
            return super().content()
        return Content(super().content().prompt, (self.win_response, self.lose_response), 1)


class LongBench(Schema):
    context: TextField
    input: TextField
    answers: list[TextField] | TextField | None = None
    dataset: TextField = ""
    own_id: int | str | None = Field(default=None, alias="_id")

    def content(self) -> Content:
        return Content([{"role": "user", "content": "\n\n".join(filter(None, (self.context, self._query())))}])

    def kept_columns(self) -> dict[str, Any]:
        return {"query": self._query(), "answers": self.answers, "dataset": self.dataset}

    def _query(self) -> str:
        return self.input if self.input.strip() else SUMMARY_REQUESTS.get(self.dataset.strip().lower(), "")


class Preference(Schema):
    """`prompt`, `chosen` and `rejected`: M-RewardBench, TRL's data sets and our own pairs.jsonl."""

    prompt: ConversationField | None = None
    chosen: ResponseField
    rejected: ResponseField
    strength: float | None = Field(default=None, ge=0)

    def content(self) -> Content:
        chosen, rejected = as_messages(self.chosen), as_messages(self.rejected)
        prompt, start = self.prompt, _start_of_last_answer(chosen)
        if start:  # Whole conversations, which repeat the prompt or stand in for it.
            if chosen[:start] != rejected[: _start_of_last_answer(rejected)]:
                raise ValueError("`chosen` and `rejected` are conversations that differ before the last answer")
            if prompt and any(message not in chosen[:start] for message in prompt):
                raise ValueError("`prompt` is not part of the conversation in `chosen`")
            prompt = chosen[:start]
        if prompt is None:
            raise ValueError("has `chosen` and `rejected` but no `prompt`")
        pair = (simplest(chosen[start:]), simplest(rejected[start:]))
        return Content(prompt, pair, 1 if self.strength is None else self.strength)


Texts = Annotated[
    list[TextField], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]


class ResponseLists(Schema):
    """RM-Bench and RewardBench 2, whose `chosen` and `rejected` are lists. They make a ranked list of two ranks."""

    prompt: ConversationField
    chosen: Texts
    rejected: Texts

    def content(self) -> Content:
        return Content(self.prompt, [*self.chosen, *self.rejected])

    def kept_columns(self) -> dict[str, Any]:
        return {"ranks": [1] * len(self.chosen) + [2] * len(self.rejected)}


class JudgeBench(Schema):
    question: ConversationField
    response_a: ResponseField
    response_b: ResponseField
    label: Annotated[Literal["A>B", "B>A"], BeforeValidator(lambda value: "".join(str(value).upper().split()))]
    own_id: int | str | None = Field(default=None, alias="pair_id")

    def content(self) -> Content:
        pair = (self.response_a, self.response_b)
        return Content(self.question, pair if self.label == "A>B" else pair[::-1], 1)

    def kept_columns(self) -> dict[str, Any]:
        return {"pair_id": self.own_id, "label": self.label}


class Conversation(Schema):
    messages: ConversationField

    def content(self) -> Content:
        start = _start_of_last_answer(self.messages)
        answer = self.messages[start:]
        if not answer or answer[-1]["role"] == "tool":
            return Content(self.messages)
        return Content(self.messages[:start], (simplest(answer),))


class Prompt(Schema):
    prompt: ConversationField
    response: ResponseField | None = None
    responses: list[ResponseField] | None = None

    def content(self) -> Content:
        return Content(self.prompt, [*([] if self.response is None else [self.response]), *(self.responses or [])])


# A row has the first format whose telling columns it has, so that a pair with a column missing is an error and never
# passes as a bare prompt.
FORMATS: list[tuple[type[Schema], set[str]]] = [
    (HelpSteer3, {"response1", "response2", "overall_preference"}),
    (LongRewardPair, {"win_response", "lose_response"}),
    (Preference, {"chosen", "rejected"}),
    (Conversation, {"messages"}),
    (Prompt, {"prompt"}),
    (LongRewardPrompt, {"query"}),
    (LongBench, {"input"}),
    (LongRewardPrompt, {"context"}),
]
COLUMNS = {name for schema, _ in FORMATS for name in schema.model_fields} | {"category", "source", "subset", "domain"}
TELLING = {name for _, telling in FORMATS for name in telling}
# In a row of another format, these are the owner's own columns.
JUDGEBENCH_COLUMNS = {"pair_id", "question", "response_a", "response_b", "label"}


def tidy_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Known columns in lower case without stray spaces. The others keep the names that their owner gave them."""
    known = COLUMNS if TELLING & {key.strip().lower() for key in row} else COLUMNS | JUDGEBENCH_COLUMNS
    tidy = {(name if (name := key.strip().lower()) in known else key): value for key, value in row.items()}
    if len(tidy) < len(row):
        raise ValueError("has two columns whose names differ only in letter case or spaces")
    return tidy


def recognise(row: dict[str, Any]) -> type[Schema]:
    for schema, telling in [*FORMATS, (JudgeBench, {"response_a", "response_b"})]:
        if telling & row.keys():
            has_texts = schema is Preference and any(_is_texts(row.get(name)) for name in telling)
            return ResponseLists if has_texts else schema
    raise ValueError(
        f"the columns {', '.join(row)} match no known format. Expected prompt, chosen, rejected; "
        "context, response1, response2, overall_preference; context, query; context, input; messages; prompt; or "
        "question, response_A, response_B, label"
    )


def to_group(row: dict[str, Any], default_id: int) -> Group:
    """Raises ValueError, with the column and the cause."""
    try:
        record = recognise(row).model_validate(row)
    except ValidationError as error:
        raise ValueError(explain(error).replace("\n", "; ")) from error
    prompt, responses, strength = record.content()
    if not prompt or prompt[-1]["role"] not in ("user", "tool"):
        raise ValueError("the prompt must end with a user message or a tool result")
    if not any(message["content"].strip() for message in prompt):
        raise ValueError("the prompt is empty")
    if record.system and {"role": "system", "content": record.system} not in prompt:
        if prompt[0]["role"] == "system":
            raise ValueError("has one system prompt in `system` and another among its messages")
        prompt = [{"role": "system", "content": record.system}, *prompt]
    context = (record.model_extra or {}).get("context")
    if context and not any(str(context).strip() in message["content"] for message in prompt):
        raise ValueError("`context` would not reach the model. Name the question `query`, or rename `context`")
    if any(not messages or messages[0]["role"] != "assistant" for messages in map(as_messages, responses)):
        raise ValueError("a response must start with an assistant message")
    group = Group(
        id=next(
            value for value in (record.id, record.idx, getattr(record, "own_id", None), default_id) if value is not None
        ),
        prompt=prompt,
        responses=tuple(responses),
        strength=strength,
        language=(record.language or "").strip() or UNKNOWN_LANGUAGE,
        tools=record.tools,
        meta=(record.meta or {}) | (record.model_extra or {}) | record.kept_columns(),
    )
    json_line(group.to_row()).encode()  # Refuses half of a surrogate pair in any column.
    return group


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(item, dict) for item in value)


def _start_of_last_answer(messages: list[Message]) -> int:
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
