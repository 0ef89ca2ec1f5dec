"""Columns beside a format's own that are meant for the model. Each is added to the prompt, or the row is refused."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..messages import MEDIA, exchanges, from_cell, is_empty, read_conversation, read_text, read_tools
from ..records import column_key
from ..turns import Message

INTO_PROMPT = "Put it into the prompt"
# What would bring each column to the model. One whose text is already in the prompt loses nothing.
TEXT_COLUMNS = {
    "context": "Name the question `query`",
    "input": "It is joined to a prompt that is named `instruction`, as by data.columns.instruction=prompt",
    "instruction": "It can be the system prompt, by data.columns.system=instruction",
    "history": "Give it as messages or as [question, answer] lists, before a prompt of one message",
    "documents": INTO_PROMPT,
    "document": INTO_PROMPT,
}
PER_JOB = "Give it for all rows with the job's key `chat_template_kwargs`"
REFUSED_COLUMNS = dict.fromkeys(MEDIA, "Only text is supported")
REFUSED_COLUMNS |= {"chat_template_kwargs": PER_JOB, "enable_thinking": PER_JOB}


def whole_prompt(
    prompt: list[Message], system: str | None, columns: Mapping[str, Any], has_document: bool
) -> list[Message]:
    """The prompt with the row's history and system prompt. Raises ValueError for a column that would be lost.

    In a row that `has_document` as its context, the column `document` is its name, as `questions` writes it.
    """
    values = {column_key(name): value for name, value in columns.items()}
    if not is_empty(values.get("history")):
        prompt = _with_history(prompt, values["history"])
    if system:
        prompt = _with_system(prompt, system, "system")
    if not is_in(values.get("system_prompt"), prompt):
        prompt = _with_system(prompt, _text_of(values["system_prompt"], "system_prompt"), "system_prompt")
    for name, value in columns.items():
        if (key := column_key(name)) == "document" and has_document:
            continue
        if (key in TEXT_COLUMNS and not is_in(value, prompt)) or (key in REFUSED_COLUMNS and not is_empty(value)):
            remedy = TEXT_COLUMNS.get(key) or REFUSED_COLUMNS[key]
            raise ValueError(f"`{name}` would not reach the model. {remedy}. {renaming_advice(name)}")
    return prompt


def legacy_tools(columns: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """The tools in `functions`, as OpenAI used to call the column. Anything but schemas there is the user's own."""
    try:
        tools = read_tools(columns.get("functions"))
    except ValueError:
        return None
    return tools if tools and all("parameters" in tool.get("function", ()) for tool in tools) else None


def renaming_advice(name: str) -> str:
    return f"To keep it as `meta` alone, rename it: data.columns.my_{column_key(name)}={name}"


def is_in(value: Any, prompt: list[Message]) -> bool:
    """Whether the prompt has all the text of a column's value, apart from spacing."""
    if is_empty(value):
        return True
    whole = " ".join(word for message in prompt for word in message["content"].split())

    def has_all(texts: Any) -> bool:
        return all(" ".join(text.split()) in whole for text in _texts(texts))

    return has_all(value) or has_all(from_cell(value))


def _texts(value: Any) -> Iterator[str]:
    """The texts in a value. Of a message or a document, that is its body without its role or its id."""
    if isinstance(value, dict):
        bodies = [value[key] for key in ("content", "value", "text") if value.get(key) is not None]
        yield from _texts(bodies or list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _text_of(value: Any, column: str) -> str:
    try:
        return read_text(value)
    except ValueError as error:
        raise ValueError(f"{column}: {error}") from error


def _with_system(prompt: list[Message], text: str, column: str) -> list[Message]:
    message = {"role": "system", "content": text}
    if message in prompt:
        return prompt
    if prompt[0]["role"] == "system":
        raise ValueError(f"has one system prompt in `{column}` and another among its messages")
    return [message, *prompt]


def _with_history(prompt: list[Message], value: Any) -> list[Message]:
    """The prompt with the earlier turns before its one message. It stays as it is if they do not fit there."""
    *system, question = prompt
    history = from_cell(value)
    if not isinstance(history, list) or any(message["role"] != "system" for message in system):
        return prompt
    if all(isinstance(exchange, list) and len(exchange) == 2 for exchange in history):
        history = exchanges(history)
    try:
        return [*system, *read_conversation(history), question]
    except ValueError:
        return prompt
