"""A spreadsheet of pairs for people to vote on, and reading it back with the very texts that were written.

A spreadsheet program runs a cell that starts with = as a formula, and turns `3-4` into a date. So such cells start with
an apostrophe. The column `check` holds the format's version and a hash of the texts, by which a row is recognised, its
apostrophes are removed, and any other change is noticed.
"""

import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...core.files import digest, read_jsonl, replacing, write_jsonl
from ..cases import shortened
from ..cleaning.similarity import folded
from ..messages import read_conversation, read_response
from ..records import Group, column_key
from ..turns import Message, Response, as_text
from .rows import SHEET_FILE, Row

ROWS_FILE = "selected.jsonl"
CHECK = re.compile(r"v1:[0-9a-f]{16}")
COLUMNS = (
    "id",
    "language",
    "domain",
    "tools",
    "history",
    "prompt",
    "response_a",
    "response_b",
    "winner",
    "rater",
    "check",
)
OPTIONAL = ("domain", "tools", "history")
ESCAPED = ("id", "language", "domain", "prompt", "response_a", "response_b")
LONGEST_CELL = 16_000  # Characters. Excel cuts a cell at 32,767 halves of a surrogate pair.
LONGEST_DATE = 40


def write_sheet(folder: Path, pairs: Sequence[Group]) -> None:
    """Write pairs without a verdict, whole as JSON Lines, and as a spreadsheet with empty `winner` and `rater`."""
    write_jsonl(folder / ROWS_FILE, map(_whole_row, pairs))
    used = {name for pair in pairs for name, cell in _cells(pair).items() if cell}
    columns = [name for name in COLUMNS if name in used or name not in OPTIONAL]
    with replacing(folder / SHEET_FILE) as file, file.open("w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.DictWriter(stream, columns, extrasaction="ignore", quoting=csv.QUOTE_ALL)
        writer.writeheader()
        writer.writerows(map(_cells, pairs))


def is_shortened(pair: Group) -> bool:
    """Whether a rater sees less than a whole text of the pair."""
    parts = (pair.prompt[:-1], pair.prompt[-1:], *pair.responses)
    return any(len(as_text(part, reasoning=True)) > LONGEST_CELL for part in parts)


def _whole_row(pair: Group) -> dict[str, Any]:
    a, b = pair.responses
    row = {"id": pair.id, "prompt": pair.prompt, "response_a": a, "response_b": b, "language": pair.language}
    return row | ({"tools": pair.tools} if pair.tools else {}) | {"meta": pair.meta, "check": _check(pair.prompt, a, b)}


def _cells(pair: Group) -> dict[str, str]:
    *history, last = pair.prompt
    is_plain = last.keys() == {"role", "content"} and last["role"] == "user"
    a, b = pair.responses
    return {
        "id": str(pair.id) if isinstance(pair.id, int) else _cell(pair.id),
        "language": _cell(pair.language),
        "domain": _cell(str(pair.meta.get("domain") or "")),
        "tools": json.dumps(pair.tools, ensure_ascii=False) if pair.tools else "",
        "history": _cell(history) if history and is_plain else "",
        "prompt": _cell(last["content"] if is_plain else pair.prompt),
        "response_a": _cell(a),
        "response_b": _cell(b),
        "check": _check(pair.prompt, a, b),
    }


def _cell(value: Response) -> str:
    """A text, or messages as JSON. Of one that is too long for a cell, the start and the end."""
    if not isinstance(value, str):
        as_json = json.dumps([{"role": message["role"]} | message for message in value], ensure_ascii=False, indent=0)
        return as_json if len(as_json) <= LONGEST_CELL else _cell(as_text(value, reasoning=True))
    may_be_a_value = len(value) <= LONGEST_DATE and re.search(r"\d|^(true|false)\s*$", value, re.IGNORECASE)
    return ("'" if value and (may_be_a_value or not value[0].isalpha()) else "") + shortened(value, LONGEST_CELL)


def _check(prompt: list[Message], a: Response, b: Response) -> str:
    return "v1:" + digest([folded(as_text(part, reasoning=True)) for part in (prompt, a, b)])[:16]


class SheetReader:
    """Gives the rows of a sheet their texts as they were written. Other rows pass unchanged."""

    def __init__(self) -> None:
        self._whole_rows: dict[Path, dict[str, Any]] = {}

    def restored(self, row: Row) -> Row:
        """Raises ValueError for a row whose texts have changed, unless selected.jsonl lies beside its file."""
        name = next((name for name in row.columns if column_key(name) == "check"), "check")
        if not CHECK.fullmatch(check := str(row.columns.get(name)).strip().lower()):
            return row
        columns = {column_key(key) if column_key(key) in COLUMNS else key: cell for key, cell in row.columns.items()}
        del columns["check"]
        unescaped = columns | {
            key: cell.removeprefix("'") for key in ESCAPED if isinstance(cell := columns.get(key), str)
        }
        if row.file and "meta" not in columns and (whole := self._beside(row.file).get(check)):
            texts = {key: whole[key] for key in ("prompt", "response_a", "response_b", "meta")}
            return row._replace(columns=_without_history(unescaped) | texts)
        for candidate in (columns, unescaped) if "meta" in columns else (unescaped, columns):
            with suppress(ValueError, KeyError):
                texts = _texts(candidate)
                if _check(*texts.values()) == check:
                    return row._replace(columns=_without_history(candidate) | texts)
        raise ValueError(
            "its texts are not those that `select` wrote: a cell was edited, or was too long for a spreadsheet. "
            f"Put that run's {ROWS_FILE} in the same folder, or empty the row's `check` to take it as it is"
        )

    def _beside(self, file: Path) -> dict[str, Any]:
        if file.parent not in self._whole_rows:
            self._whole_rows[file.parent] = {row.get("check"): row for row in read_jsonl(file.with_name(ROWS_FILE))}
        return self._whole_rows[file.parent]


def _texts(columns: dict[str, Any]) -> dict[str, Any]:
    history = read_conversation(columns["history"]) if columns.get("history") else []
    responses = {name: read_response(columns[name]) for name in ("response_a", "response_b")}
    return {"prompt": history + read_conversation(columns["prompt"])} | responses


def _without_history(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if name != "history"}
