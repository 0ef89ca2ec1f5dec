"""The files that pairs are written to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...core.errors import UserError
from ...core.files import write_jsonl
from ...data.records import Group
from ...data.turns import Message, Turn, as_messages, as_text, without_reasoning


def write_pairs(folder: Path, pairs: Sequence[Group], longreward_format: bool, reasoning_field: str | None) -> None:
    """`reasoning_field` is where the policy's chat template takes reasoning, if not in the content."""
    write_jsonl(folder / "pairs.jsonl", (pair.to_row() for pair in pairs))
    write_jsonl(folder / "pairs.trl.jsonl", (_for_trl(pair, reasoning_field) for pair in pairs))
    if longreward_format:
        write_jsonl(folder / "pairs.longreward.jsonl", map(_for_longreward, pairs))


def check_longreward_format(prompts: Sequence[Group]) -> None:
    for group in prompts:
        if len(group.prompt) > 1 or group.tools or not group.document_and_query():
            raise UserError(
                f"holds a `context` and a `query` alone, and row {group.id} is not that", key="longreward_format"
            )


def _for_trl(pair: Group, reasoning_field: str | None) -> dict[str, Any]:
    """A row with both responses as messages. TRL cannot join a prompt in messages to a response in text."""
    chosen, rejected = (_with_field(as_messages(response), reasoning_field) for response in pair.responses)
    return {"prompt": pair.prompt, "chosen": chosen, "rejected": rejected} | (
        {"tools": pair.tools} if pair.tools else {}
    )


def _with_field(messages: list[Message], field: str | None) -> list[Message]:
    """The messages with their reasoning in this field. gpt-oss's template would take a think block for the answer."""
    moved = []
    for message in messages:
        if field and message["role"] == "assistant" and (reasoning := Turn.of(message).reasoning):
            message = as_messages(without_reasoning([message]))[0] | {field: reasoning}
        moved.append(message)
    return moved


def _for_longreward(pair: Group) -> dict[str, Any]:
    context, query = pair.document_and_query() or ("", "")
    chosen, rejected = (as_text(response, reasoning=True) for response in pair.responses)
    return {"idx": pair.id, "context": context, "query": query, "win_response": chosen, "lose_response": rejected}
