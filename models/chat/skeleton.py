"""A conversation with a mark in place of each text. A mark that its rendering lacks is a part that was left out."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...data.turns import Message, Turn

Tools = list[dict[str, Any]] | None


class Part(NamedTuple):
    mark: str
    name: str
    """For a message to the user."""
    message: int
    """The index of the message that it is in, and -1 for a tool."""
    is_aside: bool = False
    """Whether it is an assistant's text beside a tool call."""


@dataclass(frozen=True)
class Skeleton:
    messages: list[Message]
    tools: Tools
    parts: list[Part]

    @classmethod
    def of(cls, messages: list[Message], tools: Tools, last_reasoning: bool = False) -> "Skeleton":
        """With `last_reasoning`, the last message keeps its reasoning. Earlier reasoning is the template's to drop."""
        parts: list[Part] = []

        def mark(name: str, message: int, is_aside: bool = False) -> str:
            parts.append(Part(f"PART{len(parts)}TEXT", name, message, is_aside))
            return parts[-1].mark

        marked = []
        for index, message in enumerate(messages):
            turn = Turn.of(message) if message["role"] == "assistant" else Turn(message["content"])
            bare: Message = {key: message[key] for key in ("role", "name", "tool_call_id") if key in message}
            bare["content"] = ""
            if turn.answer.strip():
                bare["content"] = mark(f"message {index + 1} ({message['role']})", index, bool(turn.tool_calls))
            if turn.reasoning and last_reasoning and index == len(messages) - 1:
                bare["content"] = Turn(bare["content"], mark("the response's reasoning", index)).inline()
            for number, call in enumerate(turn.tool_calls, 1):
                name = f"tool call {number} of message {index + 1}"
                function = {"name": mark(name, index), "arguments": {}}
                if call["function"]["arguments"]:
                    function["arguments"] = {"key": mark(f"the arguments of {name}", index)}
                bare.setdefault("tool_calls", []).append(call | {"function": function})
            marked.append(bare)
        renamed = [_renamed(tool, mark(f"tool {number} of `tools`", -1)) for number, tool in enumerate(tools or (), 1)]
        return cls(marked, renamed or None, parts)

    @property
    def shape(self) -> int:
        """A hash that rows with the same roles, calls and tools share, so that one check serves them all."""
        return hash(repr((self.messages, self.tools)))

    def missing_from(self, text: str) -> list[Part]:
        return [part for part in self.parts if part.mark not in text]


def _renamed(tool: dict[str, Any], name: str) -> dict[str, Any]:
    if isinstance(function := tool.get("function"), dict):
        return tool | {"function": function | {"name": name}}
    return tool | {"name": name}
