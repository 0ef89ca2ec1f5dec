"""An assistant's turn as reasoning, answer and tool calls, whether these come inline or in a message's fields."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]
Response = str | list[Message]  # Messages where it calls tools, or has its reasoning in a field.

# Each family of models has its own name for the field.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Turn:
    answer: str
    reasoning: str = ""
    tool_calls: Sequence[dict[str, Any]] = ()

    @classmethod
    def of(cls, message: Message) -> "Turn":
        """Read an assistant's message. Without a field of reasoning, a think block that opens its content is that."""
        if reasoning := reasoning_field(message):
            return cls(message["content"], reasoning, message.get("tool_calls", ()))
        reasoning, answer = _split_think_block(message["content"])
        return cls(answer, reasoning, message.get("tool_calls", ()))

    def inline(self) -> str:
        """The reasoning in a think block, and then the answer."""
        return f"{THINK}\n{self.reasoning}\n{END_THINK}\n\n{self.answer}" if self.reasoning else self.answer

    def as_response(self, finished: bool = True) -> Response:
        """The turn as text, or as a message if it calls tools or could not be read back from its text."""
        if not self.tool_calls and END_THINK not in self.reasoning:
            is_still_thinking = self.reasoning and not (finished or self.answer)
            return f"{THINK}\n{self.reasoning}" if is_still_thinking else self.inline()
        fields = {"reasoning_content": self.reasoning, "tool_calls": list(self.tool_calls)}
        return [{"role": "assistant", "content": self.answer} | {key: value for key, value in fields.items() if value}]


def is_learnt(message: Message) -> bool:
    """Whether a message of a response is trained on: it is the assistant's, and does not have a `weight` of 0."""
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_field(message: Message) -> str:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def _split_think_block(text: str) -> tuple[str, str]:
    """The reasoning and the answer. A template may have written the opening tag, and a cut-off text lacks the end."""
    thoughts, closed, answer = text.partition(END_THINK)
    is_quoted = thoughts.endswith(tuple(" `'\"(")) and not answer.startswith("\n")  # As in "close it with </think>".
    if thoughts.lstrip().startswith(THINK) or (closed and THINK not in thoughts and not is_quoted):
        return thoughts.strip().removeprefix(THINK).strip(), answer.strip()
    return "", text


def as_messages(response: Response) -> list[Message]:
    return [{"role": "assistant", "content": response}] if isinstance(response, str) else response


def simplest(messages: list[Message]) -> Response:
    """The messages as a response: just the text, if they are one plain assistant turn."""
    plain = len(messages) == 1 and messages[0].keys() == {"role", "content"} and messages[0]["role"] == "assistant"
    return messages[0]["content"] if plain else messages


def without_reasoning(response: Response) -> Response:
    """The response with the answer and the tool calls of each of its turns."""
    messages = []
    for message in as_messages(response):
        if message["role"] == "assistant":
            others = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
            messages.append(others | {"content": Turn.of(message).answer})
        else:
            messages.append(message)
    return simplest(messages)


def as_text(response: Response, reasoning: bool = False) -> str:
    """What a reader of the response sees, with each tool call as a line of JSON. `reasoning` adds its think blocks."""
    lines = []
    for message in as_messages(response if reasoning else without_reasoning(response)):
        text = Turn.of(message).inline() if reasoning_field(message) else message["content"]
        lines += [text] if text else []
        lines += [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(lines)
