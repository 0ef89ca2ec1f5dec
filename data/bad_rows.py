"""What becomes of a row that cannot be read: it stops the job, or with `on_bad_row=skip` is set aside."""

from collections.abc import Generator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from .errors import UserError
from .files import json_line, replacing

Skipped = dict[str, dict[str, Any]]  # By each row's place, since a job reads its data more than once.

_skipped: ContextVar[Skipped | None] = ContextVar("skipped", default=None)


@contextmanager
def handled(on_bad_row: str) -> Generator[Skipped]:
    """Yields the rows that reading sets aside in this block."""
    skipped: Skipped = {}
    token = _skipped.set(skipped if on_bad_row == "skip" else None)
    try:
        yield skipped
    finally:
        _skipped.reset(token)


def reject(where: str, cause: str, row: Any = None) -> None:
    """Returns only if the row is to be skipped."""
    if (skipped := _skipped.get()) is None:
        raise UserError(f"{where}: {cause}. To leave such rows out, set on_bad_row=skip")
    skipped[where] = {"where": where, "cause": cause, "row": row}


def write(skipped: Skipped, file: Path) -> None:
    """Half of a surrogate pair, which makes a row bad, is written as its escape."""
    with replacing(file) as partial, partial.open("w", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(map(json_line, skipped.values()))


def so_far() -> Skipped:
    return _skipped.get() or {}
