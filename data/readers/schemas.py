"""The row formats: the columns of each, and the prompt and responses that they hold."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    model_validator,
)

from ..messages import ConversationField, IdListsField, ResponseField, TextField, ToolsField
from ..records import label_key
from ..text.segmentation import words
from ..turns import Message, Response, as_messages, simplest

# For the tasks of LongBench whose `input` is empty.
SUMMARY_REQUESTS = {
    "gov_report": "Summarise this government report in about one page.",
    "multi_news": "Summarise these news articles together in about one page.",
    "vcsum": "请为这份会议记录写一段总结。",
}
TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
WINNER = re.compile(r"(?:(?:model|response|answer)[ _]?)?([ab])|tie.*|draw|both[ _]?bad")
ASKING = {"question", "instruction", "query", "input"}
_RESPONSE = TypeAdapter(ResponseField)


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
    sampled_ids: IdListsField = None

    def content(self) -> Content:
        raise NotImplementedError

    def kept_columns(self) -> dict[str, Any]:
        """What the format adds to `meta` from the columns that it names."""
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
        """Keep the preference where other columns refer to response 1 and 2: its sign tells which was chosen."""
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

    @model_validator(mode="before")
    @classmethod
    def _find_prompt(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Take the prompt from a column such as `question`, before a start that the responses share is taken for it."""
        if row.get("prompt") is not None or not isinstance(chosen := row.get("chosen"), str):
            return row
        named = [name for name, value in row.items() if label_key(name) in ASKING and value]
        questions, rejected = [str(row[name]).strip() for name in named], str(row.get("rejected"))
        if all(question in chosen and question in rejected for question in questions):
            return row
        if len(named) > 1 or row.get("context"):
            raise ValueError(f"has no `prompt`. Say which column it is, as in data.columns.prompt={named[0]}")
        return {name: value for name, value in row.items() if name not in named} | {"prompt": row[named[0]]}

    def content(self) -> Content:
        strength = 1 if self.strength is None else self.strength
        if self.prompt is None and isinstance(self.chosen, str) and isinstance(self.rejected, str):
            return _after_common_start(self.chosen, self.rejected)._replace(strength=strength)
        return _pair(self.prompt, self.chosen, self.rejected, strength, sides="`chosen` and `rejected`")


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


class Arena(Schema):
    """Two answers and a `winner`, or a column for each outcome."""

    prompt: ConversationField | None = None
    response_a: ResponseField = Field(validation_alias=AliasChoices("response_a", "conversation_a"))
    response_b: ResponseField = Field(validation_alias=AliasChoices("response_b", "conversation_b"))
    winner: TextField | None = None
    winner_model_a: bool = False
    winner_model_b: bool = False
    winner_tie: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_turns(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Make conversations of the arena's Kaggle files, whose three columns each list a text for every turn."""
        questions, *sides = (_listed(row.get(name)) for name in ("prompt", "response_a", "response_b"))
        if not is_texts(questions) or any(len(answers) != len(questions) for answers in sides):
            return row
        a, b = (_conversation(questions, answers) for answers in sides)
        return row | {"prompt": None, "response_a": a, "response_b": b}

    def content(self) -> Content:
        side = self._side()
        chosen, rejected = (self.response_b, self.response_a) if side == "b" else (self.response_a, self.response_b)
        if self.prompt is None and isinstance(chosen, str):
            raise ValueError("has two responses but no `prompt`")
        return _pair(self.prompt, chosen, rejected, float(side != "tie"), sides="the two sides")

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


class _Completion(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    response: ResponseField
    # The authors found overall_score to be faulty, and added the mean of the four ratings.
    score: float = Field(validation_alias=AliasChoices("fine-grained_score", "overall_score"))


class UltraFeedback(Schema):
    instruction: ConversationField
    completions: list[_Completion] = Field(min_length=1)

    def content(self) -> Content:
        return Content(self.instruction, [completion.response for completion in self.completions])

    def kept_columns(self) -> dict[str, Any]:
        return {"scores": [completion.score for completion in self.completions]}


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
        given = [*([] if self.response is None else [self.response]), *(self.responses or [])]
        # TRL's name for a response. Its unpaired preferences label those that are not to be learnt as false.
        extra = {name.strip().lower(): value for name, value in (self.model_extra or {}).items()}
        if given or extra.get("completion") is None or str(extra.get("label")).strip().lower() in ("false", "0"):
            return Content(self.prompt, given)
        return Content(self.prompt, [_RESPONSE.validate_python(extra["completion"])])


def _pair(prompt: list[Message] | None, better: Response, worse: Response, strength: float, sides: str) -> Content:
    """Make a pair of two responses, which may be whole conversations. `sides` names the two in messages."""
    chosen, rejected = as_messages(better), as_messages(worse)
    if start := _start_of_last_answer(chosen):  # Whole conversations, which repeat the prompt or stand in for it.
        if chosen[:start] != rejected[: _start_of_last_answer(rejected)]:
            raise ValueError(f"{sides} are conversations that differ before the last answer")
        if prompt and any(message not in chosen[:start] for message in prompt):
            raise ValueError("`prompt` is not part of the conversation in `chosen`")
        prompt = chosen[:start]
    if prompt is None:
        raise ValueError(f"has {sides} but no `prompt`")
    return Content(prompt, (simplest(chosen[start:]), simplest(rejected[start:])), strength)


def _conversation(questions: list[Any], answers: list[Any]) -> list[Message]:
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def _after_common_start(chosen: str, rejected: str) -> Content:
    """Split two texts that each hold the prompt: transcripts as in Anthropic's HH, or TRL's implicit prompts."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    if turns := TURN.match(common) and list(TURN.finditer(common)):
        parts, last = TURN.split(common[: turns[-1].start()])[1:], turns[-1]
        if last[1] != "Assistant":
            raise ValueError("`chosen` and `rejected` are transcripts that differ before the last answer")
        roles = ["user" if name == "Human" else "assistant" for name in parts[::2]]
        prompt = [{"role": role, "content": text} for role, text in zip(roles, parts[1::2], strict=True)]
        return Content(prompt, [text[last.end() :].removeprefix(" ") for text in (chosen, rejected)])
    # A word that they start alike belongs to the responses, as does the space before it.
    end = len(re.sub(r"\s+[a-zA-Z0-9]{0,40}\Z", "", common[-80:])) + max(0, len(common) - 80)
    if not common[:end].strip() or (len(words(common[:end])) < 2):
        raise ValueError("has `chosen` and `rejected` but no `prompt`, nor a start in common that could be it")
    return Content([{"role": "user", "content": common[:end]}], [chosen[end:], rejected[end:]])


def _listed(value: Any) -> list[Any]:
    """The value as a list, which it may hold as JSON. Anything else gives an empty one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, list) else []


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(item, dict) for item in value)


def _start_of_last_answer(messages: list[Message]) -> int:
    return max((index + 1 for index, message in enumerate(messages) if message["role"] == "user"), default=0)
