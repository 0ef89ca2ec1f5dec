"""Formats whose rows say which responses are better: pairs and ranked lists."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..messages import ConversationField, ResponseField, TextField, ToolsField, from_cell, read_response, read_text
from ..records import label_key
from ..text.segmentation import words
from ..turns import as_messages
from .other_columns import is_in
from .schema import DECISIVE, Content, Schema, asked, is_texts, pair

TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
ASKING = {"question", "instruction", "query", "input"}


class HelpSteer3(Schema):
    needs = ({"response1", "response2", "overall_preference"},)

    context: ConversationField
    response1: ResponseField
    response2: ResponseField
    overall_preference: int = Field(ge=-3, le=3)

    def content(self) -> Content:
        both = (self.response1, self.response2)
        # A negative preference means that response 1 is better.
        return Content(self.context, both[::-1] if self.overall_preference > 0 else both, abs(self.overall_preference))

    def chosen_came_first(self) -> bool:
        return self.overall_preference <= 0

    def kept_columns(self) -> dict[str, Any]:
        """Keep the preference where other columns refer to response 1 and 2: its sign tells which was chosen."""
        filled = {name.strip().lower() for name, value in (self.model_extra or {}).items() if value}
        numbered = filled & {"individual_preference", "helpfulness1"}
        return {"overall_preference": self.overall_preference} if numbered else {}


class Preference(Schema):
    """`chosen` and `rejected`: TRL's data sets, Alpaca's pairs, M-RewardBench and our own pairs.jsonl."""

    needs = ({"chosen", "rejected"},)

    prompt: ConversationField | None = None
    chosen: ResponseField
    rejected: ResponseField
    strength: float | None = Field(default=None, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _find_prompt(cls, row: dict[str, Any]) -> dict[str, Any]:
        """Take the prompt from a column such as `question`, before a start that the responses share is taken for it."""
        if (prompt := row.get("prompt")) is not None:
            more = row.get("input")  # Alpaca's, where data.columns names `instruction` as the prompt.
            joins = isinstance(prompt, str) and isinstance(more, str) and not is_in(more, asked(prompt))
            return row | {"prompt": asked(prompt, more)} if joins else row
        if "user" in _roles(row.get("chosen")):  # A whole conversation, which holds the prompt.
            return row
        named = {label_key(name): name for name, value in row.items() if label_key(name) in ASKING and value}
        if not named and _roles(row.get("messages"))[-1] in ("user", "tool"):
            return row | {"prompt": row["messages"]}
        chosen, rejected = str(row.get("chosen")), str(row.get("rejected"))
        questions = [str(row[name]).strip() for name in named.values()]
        if all(question in chosen and question in rejected for question in questions):
            return row
        first, *others = named.values()
        if named.keys() == {"instruction", "input"} and not row.get("context"):
            prompt = asked(read_text(row[named["instruction"]]), read_text(row[named["input"]]))
        elif others or row.get("context"):
            raise ValueError(f"has no `prompt`. Say which column it is, as in data.columns.prompt={first}")
        else:
            prompt = row[first]
        return {name: value for name, value in row.items() if name not in named.values()} | {"prompt": prompt}

    def content(self) -> Content:
        strength = 1 if self.strength is None else self.strength
        if self.prompt is None and isinstance(self.chosen, str) and isinstance(self.rejected, str):
            return _after_common_start(self.chosen, self.rejected)._replace(strength=strength)
        return pair(self.prompt, self.chosen, self.rejected, strength, sides="`chosen` and `rejected`")


class ShareGptPair(Preference):
    """LLaMA-Factory's pairs in ShareGPT's form, whose `conversations` is the prompt."""

    needs = ({"conversations"}, {"chosen"})
    unless = DECISIVE - {"chosen", "rejected"}
    lowered = {"conversations"}
    renamed = {"conversations": "prompt"}


class MessagesPair(Schema):
    """Two whole conversations, as LLaMA-Factory's newer pairs have them."""

    needs = ({"chosen_messages", "rejected_messages"},)
    unless = DECISIVE

    chosen_messages: ConversationField
    rejected_messages: ConversationField

    def content(self) -> Content:
        sides = "`chosen_messages` and `rejected_messages`"
        return pair(None, self.chosen_messages, self.rejected_messages, 1, sides)


class _Request(BaseModel):
    messages: ConversationField
    tools: ToolsField = None


class OpenAiPair(Schema):
    """The rows of OpenAI's preference fine-tuning, whose `input` is a request to a chat model."""

    needs = ({"preferred_output", "non_preferred_output"},)
    unless = DECISIVE - {"input"}

    input: Annotated[_Request, BeforeValidator(from_cell)]
    preferred_output: ResponseField
    non_preferred_output: ResponseField

    @model_validator(mode="after")
    def _take_tools(self) -> "OpenAiPair":
        if self.tools and self.input.tools and self.tools != self.input.tools:
            raise ValueError("has some tools in `tools` and others in `input`")
        self.tools = self.tools or self.input.tools
        return self

    def content(self) -> Content:
        sides = "`preferred_output` and `non_preferred_output`"
        return pair(self.input.messages, self.preferred_output, self.non_preferred_output, 1, sides)


Texts = Annotated[
    list[TextField], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]


class ResponseLists(Schema):
    """RM-Bench and RewardBench 2, whose `chosen` and `rejected` are lists. They make a ranked list of two ranks."""

    prompt: ConversationField
    chosen: Texts
    rejected: Texts

    @classmethod
    def matches(cls, row: Mapping[str, Any]) -> bool:
        return is_texts(row.get("chosen")) or is_texts(row.get("rejected"))

    def content(self) -> Content:
        return Content(self.prompt, [*self.chosen, *self.rejected])

    def kept_columns(self) -> dict[str, Any]:
        return {"ranks": [1] * len(self.chosen) + [2] * len(self.rejected)}


class _Completion(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    response: ResponseField
    # The authors found overall_score to be faulty, and added the mean of the four ratings.
    score: float = Field(validation_alias=AliasChoices("fine-grained_score", "overall_score"))


class UltraFeedback(Schema):
    needs = ({"completions"},)
    unless = DECISIVE
    lowered = {"instruction", "completions"}

    instruction: ConversationField
    completions: list[_Completion] = Field(min_length=1)

    def content(self) -> Content:
        return Content(self.instruction, [completion.response for completion in self.completions])

    def kept_columns(self) -> dict[str, Any]:
        return {"scores": [completion.score for completion in self.completions]}


def _roles(value: Any) -> list[str]:
    """The roles of the messages in a column. Anything else counts as an assistant's text, and is checked later."""
    try:
        return [message["role"] for message in as_messages(read_response(value))]
    except ValueError:
        return ["assistant"]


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
