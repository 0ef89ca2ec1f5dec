"""Field types that check chat messages and bring them to one form."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from .turns import Message, Response, simplest

SHAREGPT = {"from": "role", "value": "content", "human": "user", "gpt": "assistant", "observation": "tool"}
ROLES = ("system", "developer", "user", "assistant", "tool")


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise ValueError("must be text")
    text = str(value)
    text.encode()  # Refuses half of a surrogate pair, which JSON can hold and no tokenizer can.
    return text


def _content(value: Any) -> str:
    if not isinstance(value, list):
        return _text(value)
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise ValueError("may hold text parts only")
    return "".join(_text(part.get("text")) for part in value)


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call with no function name")
    arguments = function.get("arguments") or {}
    # OpenAI's format holds the arguments as a JSON string, which chat templates would quote a second time.
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(value: Any) -> Message:
    if not isinstance(value, dict):
        raise ValueError("must be text, or a list of messages with `role` and `content`")
    # Parquet gives every message every key, with None where it had no value.
    message: Any = {key.strip().lower(): item for key, item in value.items() if item is not None}
    if "role" not in message:
        message = {SHAREGPT.get(key, key): item for key, item in message.items()}
    message["role"] = SHAREGPT.get(role := str(message.get("role")).strip().lower(), role)
    if message["role"] not in ROLES:
        raise ValueError(f"has a message whose `role` is not one of {', '.join(ROLES)}")
    if calls := message.pop("tool_calls", None):
        calls = calls if isinstance(calls, list) else [calls]
        message = {"content": ""} | message | {"tool_calls": [_tool_call(call) for call in calls]}
    if "content" not in message:
        raise ValueError("has a message with no `content`")
    return message | {"content": _content(message["content"])}


def _conversation(value: Any) -> list[Message]:
    if not isinstance(value, list):
        return [{"role": "user", "content": _text(value)}]
    if not value:
        raise ValueError("holds no message")
    return [_message(item) for item in value]


def _response(value: Any) -> Response:
    if isinstance(value, dict):
        value = [value]
    return simplest(_conversation(value)) if isinstance(value, list) else _text(value)


def _tools(value: Any) -> list[dict[str, Any]] | None:
    tools = json.loads(value) if value and isinstance(value, str) else value
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("must be a list of JSON schemas")
    return tools or None


def _from_json(value: Any) -> Any:
    """The list that a table's cell holds as text. An empty cell holds nothing."""
    return json.loads(value.strip() or "null") if isinstance(value, str) else value


def openai_messages(messages: list[Message]) -> list[Message]:
    """The messages as a server takes them, with each tool call's arguments as a JSON string again."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    return [
        message | {"tool_calls": list(map(quoted, message["tool_calls"]))} if "tool_calls" in message else message
        for message in messages
    ]


TextField = Annotated[str, PlainValidator(_text)]
ConversationField = Annotated[list[Message], PlainValidator(_conversation)]
ResponseField = Annotated[Response, PlainValidator(_response)]
ToolsField = Annotated[list[dict[str, Any]] | None, PlainValidator(_tools)]
TokenIds = list[Annotated[int, Field(ge=0)]]
IdsField = Annotated[TokenIds | None, BeforeValidator(_from_json)]
IdListsField = Annotated[list[TokenIds] | None, BeforeValidator(_from_json)]
