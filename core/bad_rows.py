"""What becomes of a row that cannot be read: it stops the job, or with `on_bad_row=skip` is set aside."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypedDict

from .errors import UserError
from .files import json_line, replacing


class BadRow(TypedDict):
    """A line of bad_rows.jsonl."""

    where: str
    cause: str
    row: Any


Skipped = list[BadRow]

_skipped: ContextVar[Skipped | None] = ContextVar("skipped", default=None)


class ColumnsError(ValueError):
    """A fault in the names of the columns. The other rows will have it too, so its message does not advise skipping."""


@contextmanager
def handled(on_bad_row: str) -> Generator[None]:
    """Within the block, a bad row stops the job, or with "skip" is collected."""
    token = _skipped.set([] if on_bad_row == "skip" else None)
    try:
        yield
    finally:
        _skipped.reset(token)


def reject(where: str, error: ValueError, row: Any = None) -> None:
    """Raise a `UserError` for a bad row, or record it if bad rows are being skipped."""
    cause = error.args[0] if type(error) is ValueError else str(error)  # A reader may add the row's text.
    if (skipped := _skipped.get()) is None:
        advice = "" if isinstance(error, ColumnsError) else ". To leave such rows out, set on_bad_row=skip"
        raise UserError(f"{where}: {cause}{advice}")
    skipped.append({"where": where, "cause": cause, "row": row})


def write(skipped: Skipped, file: Path) -> None:
    """Write the rows as JSON Lines. Half of a surrogate pair, which makes a row bad, is written as its escape."""
    with replacing(file) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(map(json_line, skipped))


def so_far() -> Skipped:
    """The rows that have been skipped. Each is listed once, although a job reads its data several times."""
    return list({row["where"]: row for row in _skipped.get() or ()}.values())


def from_now() -> Callable[[], Skipped]:
    """A function that gives the rows which have been skipped since this call."""
    if (skipped := _skipped.get()) is None:
        return lambda: []
    start = len(skipped)
    return lambda: skipped[start:]
