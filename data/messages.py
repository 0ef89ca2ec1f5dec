"""Field types that check chat messages and bring them to one form."""

import ast
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainValidator

from .records import label_key
from .turns import REASONING_FIELDS, Message, Response, Turn, simplest

SHAREGPT_KEYS = {"from": "role", "value": "content"}
ROLES = ("system", "developer", "user", "assistant", "tool")
OTHER_ROLE_NAMES = {"human": "user", "gpt": "assistant"}
OTHER_ROLE_NAMES |= dict.fromkeys(["observation", "function", "tool_response"], "tool")
# In ShareGPT and ms-swift, the content of a message with such a role is an assistant's call in JSON.
CALL_ROLES = ("function_call", "tool_call")
WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train")
WEIGHTS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
TEXT_PARTS, REASONING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
MEDIA = {kind + ending for kind in ("image", "video", "audio") for ending in ("", "s", "_url", "_path")}
MEDIA |= {"input_image", "input_audio"}


def read_text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise ValueError("must be text")
    text = str(value)
    text.encode()  # Refuses half of a surrogate pair, which JSON can hold and no tokenizer can.
    return text


def read_conversation(value: Any) -> list[Message]:
    if not isinstance(value, list):
        return [{"role": "user", "content": read_text(value)}]
    if not value:
        raise ValueError("holds no message")
    messages: list[Message] = []
    for item in value:
        keys = _message_keys(item)
        message = _message(keys)
        if keys["role"] in CALL_ROLES and messages and _continues(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
        else:
            messages.append(message)
    return messages


def read_response(value: Any) -> Response:
    if isinstance(value, dict):
        value = [value]
    return simplest(read_conversation(value)) if isinstance(value, list) else read_text(value)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    if not (tools := from_cell(value)):
        return None
    if not (isinstance(tools, list) and all(isinstance(from_cell(tool), dict) for tool in tools)):
        raise ValueError("must be a list of JSON schemas")
    return [_tool(from_cell(tool)) for tool in tools]


def exchanges(questions_and_answers: Iterable[Sequence[Any]]) -> list[Message]:
    messages = []
    for question, answer in questions_and_answers:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def from_cell(value: Any) -> Any:
    """The list or object that a text holds, in JSON or as pandas writes it. An empty text holds None."""
    if not isinstance(value, str):
        return value
    if (text := value.strip()) in ("", "null"):
        return None
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(text)))  # Only what JSON can hold.
    return value


def is_empty(value: Any) -> bool:
    """Whether a value holds nothing, as None, NaN, a blank text and a list or object of those do."""
    value = from_cell(value)
    if isinstance(value, dict | list):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or value != value


def openai_messages(messages: list[Message]) -> list[Message]:
    """The messages as a server takes them: without weights, and with each call's arguments as a JSON string again."""

    def quoted(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}

    sent = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    for message in sent:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(quoted, message["tool_calls"]))
    return sent


def _message_keys(value: Any) -> Message:
    """The message with our names for its keys and its role."""
    if not isinstance(value, dict):
        raise ValueError("must be text, or a list of messages with `role` and `content`")
    # Parquet gives every message every key, with None where it had no value.
    message = {str(key).strip().lower(): item for key, item in value.items() if item is not None}
    if "role" not in message:
        message = {SHAREGPT_KEYS.get(key, key): item for key, item in message.items()}
    role = str(message.get("role")).strip().lower()
    return message | {"role": OTHER_ROLE_NAMES.get(role, role)}


def _message(keys: Message) -> Message:
    message = _from_call_role(keys) if keys["role"] in CALL_ROLES else dict(keys)
    if message["role"] not in ROLES:
        raise ValueError(f"has a message whose `role` is not one of {', '.join(ROLES)}")
    if media := [key for key in message if key in MEDIA and not is_empty(message[key])]:
        raise ValueError(f"has a message with `{media[0]}`, and only text is supported")
    if message["role"] == "tool" and _is_json_result(message.get("content")):
        message["content"] = json.dumps(message["content"], ensure_ascii=False, default=str)
    if isinstance(message.get("content"), list):
        message |= _from_parts(message)
    calls, legacy_call = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := calls or legacy_call:
        message["tool_calls"] = _tool_calls(calls)
    if not (_has_reasoning(message) or calls or "content" in message):
        raise ValueError("has a message with no `content`")
    return _with_weight(message | {"content": read_text(message.get("content", ""))})


def _from_call_role(keys: Message) -> Message:
    """The assistant's message for one whose content is calls in JSON, perhaps after a think block."""
    calls, message = keys.get("content"), keys | {"role": "assistant", "content": ""}
    if isinstance(calls, str) and not calls.lstrip().startswith(("[", "{")):
        turn = Turn.of({"content": calls})
        calls = turn.answer
        message |= {"reasoning_content": turn.reasoning} if turn.reasoning else {}
    return message | {"tool_calls": _tool_calls(calls)}


def _continues(earlier: Message, calls: Message) -> bool:
    """Whether a message of calls belongs to the turn before it, since ms-swift gives each call its own message."""
    only_calls = calls.keys() <= {"role", "content", "tool_calls", "weight"}
    return only_calls and earlier["role"] == "assistant" and earlier.get("weight") == calls.get("weight")


def _is_json_result(content: Any) -> bool:
    if isinstance(content, list):
        kinds = list(map(_part_type, content))
        return not kinds or not all(kind in (*TEXT_PARTS, *MEDIA) for kind in kinds)
    return isinstance(content, dict | bool)


def _part_type(part: Any) -> str:
    return label_key(str(part.get("type") if isinstance(part, dict) else None))


def _from_parts(message: Message) -> Message:
    """The content, reasoning and tool calls that a message's list of parts holds."""
    texts, thoughts, calls = [], [], []
    for part in message["content"]:
        kind = _part_type(part)
        if kind not in (*TEXT_PARTS, *REASONING_PARTS, "tool_call"):
            raise ValueError(f"has a part of type {kind}, and may hold only text, reasoning and tool calls")
        body = next((part[key] for key in ("text", "value", "content", kind) if part.get(key) is not None), None)
        if kind == "tool_call":
            calls += _tool_calls(body)
        else:
            (texts if kind in TEXT_PARTS else thoughts).append(read_text(body))
    found: Message = {"content": "".join(texts)}
    for key, value in {"reasoning_content": "".join(thoughts), "tool_calls": calls}.items():
        if value and message.get(key):
            raise ValueError(f"has a message with `{key}` both in that field and among its parts")
        if value:
            found[key] = value
    return found


def _has_reasoning(message: Message) -> bool:
    """Whether the message has a field of reasoning. Raises ValueError for one that would not reach the model."""
    fields = {name: message[name] for name in REASONING_FIELDS if name in message}
    for name, value in fields.items():
        if not isinstance(value, str):
            raise ValueError(f"has a message whose `{name}` is not text")
        if value.strip() and message["role"] != "assistant":
            raise ValueError(f"has `{name}` in a {message['role']} message, and only the assistant reasons")
    if len({text.strip() for text in fields.values()} - {""}) > 1:
        raise ValueError(f"has a message with different texts in {' and '.join(fields)}")
    return any(fields.values())


def _with_weight(message: Message) -> Message:
    """The message with a `weight` only where that is not the usual one: 1 for the assistant, and 0 for any other."""
    weights = {
        key: WEIGHTS.get(str(message[key]).strip().lower(), message[key]) for key in WEIGHT_KEYS if key in message
    }
    if len(set(map(str, weights.values()))) > 1:
        raise ValueError(f"has a message whose {' and '.join(weights)} disagree")
    rest, usual = {key: value for key, value in message.items() if key not in weights}, message["role"] == "assistant"
    weight = next(iter(weights.values()), usual)
    return rest if weight == usual else rest | {"weight": weight}


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = from_cell(value)
    return [_tool_call(call) for call in (calls if calls and isinstance(calls, list) else [calls])]


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("has a tool call with no function name")
    arguments = function.get("arguments") or function.get("parameters") or {}
    try:  # OpenAI's format holds the arguments as a JSON string, which chat templates would quote a second time.
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"has a call of {function['name']} whose `arguments` are not JSON: {error}") from error
    identifier = {"id": call["id"]} if call.get("id") else {}
    return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool as chat templates take it. LLaMA-Factory gives the function's schema with nothing around it."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    return {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}


TextField = Annotated[str, PlainValidator(read_text)]
ConversationField = Annotated[list[Message], PlainValidator(read_conversation)]
ResponseField = Annotated[Response, PlainValidator(read_response)]
ToolsField = Annotated[list[dict[str, Any]] | None, PlainValidator(read_tools)]
TokenIds = list[Annotated[int, Field(ge=0)]]
IdsField = Annotated[TokenIds | None, BeforeValidator(from_cell)]
IdListsField = Annotated[list[TokenIds] | None, BeforeValidator(from_cell)]
