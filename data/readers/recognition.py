"""Which format a row has, by its columns, and the checks that make it a group."""

from collections.abc import Set
from typing import Any

from pydantic import ValidationError

from ...core.bad_rows import ColumnsError
from ...core.errors import explain
from ...core.files import json_line
from ..formats import documents, preferences, prompts, votes
from ..formats.other_columns import legacy_tools, whole_prompt
from ..formats.schema import COLUMNS, Schema
from ..labels import margin_of
from ..records import UNKNOWN_LANGUAGE, Group
from ..thumbs import thumb_of
from ..turns import as_messages

# A row has the first format that matches it. One column of a pair is enough to match, so that a pair with the other
# missing is an error and never passes as a bare prompt.
FORMATS: list[type[Schema]] = [
    votes.Arena,
    preferences.ShareGptPair,
    prompts.ShareGpt,
    preferences.UltraFeedback,
    votes.JudgeBench,
    preferences.HelpSteer3,
    documents.LongRewardPair,
    preferences.ResponseLists,
    preferences.Preference,
    preferences.MessagesPair,
    preferences.OpenAiPair,
    prompts.Conversation,
    votes.TwoResponses,
    prompts.Prompt,
    prompts.Question,
    prompts.Alpaca,
    documents.LongBench,
    documents.LongRewardPrompt,
]
FIELDS = {schema: set(schema.model_fields) - {"own_id"} for schema in FORMATS}
KNOWN_COLUMNS = COLUMNS.union(*FIELDS.values(), *(schema.lowered for schema in FORMATS))


def recognise(row: dict[str, Any]) -> type[Schema]:
    if schema := _format_of(row):
        return schema
    guess = next((name for name in row if name.strip().lower() in ("question", "problem")), "NAME")
    raise ColumnsError(
        f"the columns {', '.join(row):.300} match no known format, such as prompt, chosen, rejected. Say which is "
        f"which, as in data.columns.prompt={guess}"
    )


def family(row: dict[str, Any]) -> set[object]:
    """What a row must have some of in common with the others of its source: usually just its format.

    A sheet of votes may have rows that still wait for theirs, and the records that jobs write may be of any kind.
    """
    schema = recognise(row)
    kind = votes.Arena if schema is votes.TwoResponses else schema
    return {kind, "record"} if _is_our_record(row) else {kind}


def tidy_columns(row: dict[str, Any]) -> dict[str, Any]:
    """The row as a run's identity hashes it: with the usual columns in lower case, and the others as they were."""
    schema = _format_of(row) or Schema
    return _respelt(row, schema, COLUMNS | schema.lowered)


def to_group(row: dict[str, Any], default_id: int) -> Group:
    """Check a row and make its group. Raises ValueError, with the column and the cause."""
    schema = recognise(row)
    try:
        record = schema.model_validate(_respelt(row, schema, FIELDS[schema]))
        prompt, responses, strength = record.content()
    except ValidationError as error:
        raise ValueError(explain(error).replace("\n", "; ")) from error
    if not prompt or prompt[-1]["role"] not in ("user", "tool"):
        raise ValueError("the prompt must end with a user message or a tool result")
    if not any(message["content"].strip() for message in prompt):
        raise ValueError("the prompt is empty")
    if any(not messages or messages[0]["role"] != "assistant" for messages in map(as_messages, responses)):
        raise ValueError("a response must start with an assistant message")

    others = dict(record.model_extra or {})
    others |= {name: value for name, value in row.items() if name.strip().lower() in schema.also_meta}
    # A margin in `meta` may be that of an earlier pair with this prompt.
    margin = None if strength is None else margin_of(others)
    liked = thumb_of((record.meta or {}) | others) if len(responses) == 1 else None
    if _is_our_record(row):  # `to_row` wrote these two from the group's fields, and not from its `meta`.
        written = {"label": liked, "margin": margin}
        others = {name: value for name, value in others.items() if written.get(name) is None}
    ids = (record.id, record.idx, getattr(record, "own_id", None), default_id)
    group = Group(
        id=next(value for value in ids if value is not None),
        prompt=whole_prompt(prompt, record.system, others, has_document="query" in record.kept_columns()),
        responses=tuple(responses),
        strength=strength,
        language=(record.language or "").strip() or UNKNOWN_LANGUAGE,
        tools=record.tools or legacy_tools(others),
        meta=(record.meta or {}) | others | record.kept_columns(),
        liked=liked,
        margin=margin,
        sampled_ids=tuple(record.sampled_ids or ()),
        chosen_came_first=record.chosen_came_first(),
    )
    json_line(group.to_row()).encode()  # Refuses half of a surrogate pair in any column.
    return group


def _format_of(row: dict[str, Any]) -> type[Schema] | None:
    lower_case = {name.strip().lower(): value for name, value in row.items()}
    return next((schema for schema in FORMATS if schema.matches(lower_case)), None)


def _respelt(row: dict[str, Any], schema: type[Schema], known: Set[str]) -> dict[str, Any]:
    """The row with the `known` columns in lower case without stray spaces, and with the format's renaming done."""
    present = {name.strip().lower() for name in row}
    spelling = {name: name for name in known} | {old: new for old, new in schema.renamed.items() if new not in present}
    respelt = {spelling.get(name.strip().lower(), name): value for name, value in row.items()}
    if len(respelt) < len(row):
        raise ValueError("has two columns whose names differ only in letter case or spaces")
    return respelt


def _is_our_record(row: dict[str, Any]) -> bool:
    return row.keys() >= {"id", "prompt", "language", "meta"} and bool(row.keys() & {"responses", "strength"})
