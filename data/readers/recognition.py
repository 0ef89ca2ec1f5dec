"""Which format a row has, by its columns, and the checks that make it a group."""

from collections.abc import Set
from typing import Any

from pydantic import ValidationError

from ...core.bad_rows import ColumnsError
from ...core.errors import explain
from ...core.files import json_line
from ..records import UNKNOWN_LANGUAGE, Group
from ..turns import as_messages
from .schemas import (
    Arena,
    Conversation,
    HelpSteer3,
    JudgeBench,
    LongBench,
    LongRewardPair,
    LongRewardPrompt,
    Preference,
    Prompt,
    ResponseLists,
    Schema,
    UltraFeedback,
    is_texts,
)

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
WINNERS = {"winner", "winner_model_a"}
# Columns that count only in a row of their format. In any other row they are the user's own, and go to `meta`.
CONDITIONAL_COLUMNS: dict[type[Schema], set[str]] = {
    Arena: {*Arena.model_fields, "conversation_a", "conversation_b", "question"},
    UltraFeedback: {"instruction", "completions"},
    Conversation: {"conversations"},
    JudgeBench: {"pair_id", "question", "response_a", "response_b", "label"},
}


def tidy_columns(row: dict[str, Any]) -> dict[str, Any]:
    """Put known columns in lower case without stray spaces. The others keep the names that their owner gave them."""
    names = {key.strip().lower() for key in row}
    conditional = _conditional_format(names)
    known = COLUMNS | (CONDITIONAL_COLUMNS[conditional] if conditional else set())
    tidy = {(name if (name := key.strip().lower()) in known else key): value for key, value in row.items()}
    if len(tidy) < len(row):
        raise ValueError("has two columns whose names differ only in letter case or spaces")
    if conditional is Conversation:  # ShareGPT, whose conversation is the prompt where the row has a pair.
        tidy["prompt" if "chosen" in names else "messages"] = tidy.pop("conversations")
    if conditional is Arena and "question" in tidy and "prompt" not in tidy:
        tidy["prompt"] = tidy.pop("question")
    # As in GSM8K. Any unknown column, such as `choices`, may be part of the question, so the user must then say.
    if "answer" in names and not names & TELLING and names - COLUMNS == {"question"}:
        tidy = {"prompt" if key.strip().lower() == "question" else key: value for key, value in tidy.items()}
    return tidy


def _conditional_format(names: Set[str]) -> type[Schema] | None:
    """The format of CONDITIONAL_COLUMNS that a row with these columns has, if any."""
    telling = TELLING & names
    if names & WINNERS and names & {"response_a", "conversation_a"} and telling <= {"prompt"}:
        return Arena
    if "conversations" in names and telling <= {"chosen", "rejected"}:
        return Conversation
    if not telling and (names & {"completions", "response_a", "response_b"}):
        return UltraFeedback if "completions" in names else JudgeBench
    return None


def recognise(row: dict[str, Any]) -> type[Schema]:
    if conditional := _conditional_format(row.keys()):
        return conditional
    for schema, telling in FORMATS:
        if telling & row.keys():
            has_texts = schema is Preference and any(is_texts(row.get(name)) for name in telling)
            return ResponseLists if has_texts else schema
    raise ColumnsError(
        f"the columns {', '.join(row):.300} match no known format, such as prompt, chosen, rejected. Say which is "
        "which, as in data.columns.prompt=NAME"
    )


def to_group(row: dict[str, Any], default_id: int) -> Group:
    """Check a row and make its group. Raises ValueError, with the column and the cause."""
    try:
        record = recognise(row).model_validate(row)
        prompt, responses, strength = record.content()
    except ValidationError as error:
        raise ValueError(explain(error).replace("\n", "; ")) from error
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
    ids = (record.id, record.idx, getattr(record, "own_id", None), default_id)
    extra = dict(record.model_extra or {})
    label, margin = extra.get("label"), extra.get("margin")
    liked = label if isinstance(label, bool) and len(responses) == 1 else None
    margin = float(margin) if isinstance(margin, int | float) and strength is not None else None
    if {"id", "prompt", "language", "meta"} <= row.keys():  # Our own record, whose `meta` is complete.
        for name, value in {"label": liked, "margin": margin}.items():
            if value is not None:
                del extra[name]
    group = Group(
        id=next(value for value in ids if value is not None),
        prompt=prompt,
        responses=tuple(responses),
        strength=strength,
        language=(record.language or "").strip() or UNKNOWN_LANGUAGE,
        tools=record.tools,
        meta=(record.meta or {}) | extra | record.kept_columns(),
        liked=liked,
        margin=margin,
        sampled_ids=tuple(record.sampled_ids or ()),
    )
    json_line(group.to_row()).encode()  # Refuses half of a surrogate pair in any column.
    return group
