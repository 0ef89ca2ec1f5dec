"""Long documents from short passages: each row's `context` is joined with those of the rows beside it."""

import logging
from collections.abc import Iterable, Iterator
from itertools import groupby

from ...core import bad_rows
from ...core.errors import UserError
from ..text.segmentation import words
from .rows import Row

log = logging.getLogger(__name__)


def lengthened(rows: Iterable[Row], min_words: int) -> Iterator[Row]:
    """The rows in their order, each with a `context` of at least `min_words` that holds its own.

    Languages are not joined, so a run of rows in one language that has fewer words in all stays shorter.
    """
    seen = []
    for language, alike in groupby(_with_context(rows), lambda row: row.columns.get("language")):
        if language in seen:
            raise UserError(f"{next(alike).where}: `join_to_words` needs each language's rows together. Sort them")
        seen.append(language)
        for block in _blocks(alike, min_words):
            document = "\n\n".join(dict.fromkeys(row.columns["context"] for row in block))
            yield from (row._replace(columns=row.columns | {"context": document}) for row in block)


def _with_context(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        if isinstance(row.columns.get("context"), str):
            yield row
        else:
            bad_rows.reject(row.where, ValueError("has no text in `context` for `join_to_words` to join"), row.columns)


def _blocks(rows: Iterable[Row], min_words: int) -> Iterator[list[Row]]:
    """Runs of rows whose distinct contexts have enough words. A rest that has too few joins the run before it."""
    full: list[Row] = []
    growing: list[Row] = []
    lengths: dict[str, int] = {}
    for context, on_it in groupby(rows, lambda row: row.columns["context"]):
        growing += on_it
        lengths[context] = len(words(context))
        if sum(lengths.values()) >= min_words:
            yield full
            full, growing, lengths = growing, [], {}
    if not full:
        log.warning("%s: the contexts from here on have only %d words.", growing[0].where, sum(lengths.values()))
    yield full + growing
