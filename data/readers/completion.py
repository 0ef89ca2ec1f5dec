"""Columns that some data sets leave out of their rows: a document in another file, a domain in the file's name."""

import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from ...core import bad_rows
from ...core.store import stored
from ..formats.preferences import ResponseLists
from .recognition import recognise
from .rows import Row, read_rows
from .samples import prompt_id_of
from .vote_sheets import SheetReader

RM_BENCH_FILE = re.compile(r"(chat|code|math|safety-refuse|safety-response)(_filtered)?\b", re.IGNORECASE)


def completed(rows: Iterator[Row]) -> Iterator[Row]:
    """The rows, with the columns that their data set keeps elsewhere."""
    documents: dict[Path, _Documents] = {}
    sheets = SheetReader()
    for row in rows:
        try:
            whole = sheets.restored(_with_domain(_with_document(row, documents)))
        except ValueError as error:
            bad_rows.reject(row.where, error, row.columns)
        else:
            yield whole


class _Documents:
    """The contexts of an sft.jsonl, by `idx`."""

    def __init__(self, file: Path) -> None:
        rows = read_rows(str(file)) if file.is_file() else ()
        self._rows = stored((row.columns.get("context"), str(row.columns.get("idx"))) for row in rows)
        self._places = {idx: place for place, (_, idx) in enumerate(self._rows)}

    def get(self, idx: str) -> Any:
        return self._rows[self._places[idx]][0] if idx in self._places else None


def _with_domain(row: Row) -> Row:
    """Fill in the `domain` of a row of RM-Bench, whose files of one domain give it in their names alone."""
    found = row.file and "chosen" in row.columns and "domain" not in row.columns and RM_BENCH_FILE.match(row.file.name)
    if not found or recognise(row.columns) is not ResponseLists:
        return row
    return row._replace(columns=row.columns | {"domain": found[1].lower()})


def _with_document(row: Row, documents: dict[Path, _Documents]) -> Row:
    """Fill in the `context` of a row that only points to its document."""
    columns = row.columns
    if "query" not in columns or columns.keys() & {"context", "prompt", "messages"}:
        return row
    if "pydoc_topic" in columns:
        context = topics.get(str(columns["pydoc_topic"]))
        missing = "this Python's documentation has no such `pydoc_topic`"
    elif "-" in str(columns.get("idx")) and row.file:  # LongReward's sampled_responses.jsonl.
        sft = row.file.with_name("sft.jsonl")
        if sft not in documents:
            documents[sft] = _Documents(sft)
        context = documents[sft].get(prompt_id_of(columns["idx"]))
        missing = f"this sample has no `context`, and none was found for idx {prompt_id_of(columns['idx'])} in {sft}"
    else:
        return row
    if context is None:
        raise ValueError(missing)
    return row._replace(columns=columns | {"context": context})
