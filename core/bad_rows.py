"""What becomes of a row that cannot be read: it stops the job, or with `on_bad_row=skip` is set aside."""

from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import json_line, replacing

Skipped = list[dict[str, Any]]

_skipped: ContextVar[Skipped | None] = ContextVar("skipped", default=None)


class ColumnsError(ValueError):
    """The names of the columns are at fault, so the other rows will be as bad, and skipping is no advice."""


@contextmanager
def handled(on_bad_row: str) -> Generator[None]:
    token = _skipped.set([] if on_bad_row == "skip" else None)
    try:
        yield
    finally:
        _skipped.reset(token)


def reject(where: str, error: ValueError, row: Any = None) -> None:
    """Returns only if the row is to be skipped."""
    cause = error.args[0] if type(error) is ValueError else str(error)  # A reader may add the row's text.
    if (skipped := _skipped.get()) is None:
        advice = "" if isinstance(error, ColumnsError) else ". To leave such rows out, set on_bad_row=skip"
        raise UserError(f"{where}: {cause}{advice}")
    skipped.append({"where": where, "cause": cause, "row": row})


def write(skipped: Skipped, file: Path) -> None:
    """Half of a surrogate pair, which makes a row bad, is written as its escape."""
    with replacing(file) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(map(json_line, skipped))


def so_far() -> Skipped:
    """Each once, although a job reads its data several times."""
    return list({row["where"]: row for row in _skipped.get() or ()}.values())


def from_now() -> Callable[[], Skipped]:
    """A function that gives the rows which have been skipped since this call."""
    skipped = [] if (own := _skipped.get()) is None else own
    start = len(skipped)
    return lambda: skipped[start:]
