"""The ways in which a job stops with a message instead of a traceback."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from pydantic import ValidationError


class JobError(Exception):
    """An error that is shown as a message. Its text is "KEY: MESSAGE" where a recipe's key is at fault."""

    def __init__(self, message: str = "", key: str | None = None) -> None:
        super().__init__(message)
        self.message, self.key = message, key

    def __str__(self) -> str:
        return f"{self.key}: {self.message}" if self.key else self.message


class UserError(JobError):
    """A mistake in a recipe or an input. The command exits with status 2."""


class RunError(JobError):
    """A run that cannot go on and stay right, such as one with a NaN gradient. The command exits with status 1."""


class BudgetError(RunError):
    """A run that has spent what it was allowed to, and can be resumed. The command exits with status 3."""


@contextmanager
def under_key(parent: str) -> Generator[None]:
    """Name the user's mistakes in this block as those of the key `parent`, or of its sub-keys."""
    try:
        yield
    except UserError as error:
        error.key = f"{parent}.{error.key}" if error.key else parent
        raise


def exit_status(error: BaseException) -> int:
    statuses = {KeyboardInterrupt: 130, UserError: 2, BudgetError: 3}
    return next((status for kind, status in statuses.items() if isinstance(error, kind)), 1)


def message_of(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "interrupted. The same command goes on from the last saved point."
    return str(error)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def explain(error: ValidationError, prefix: str = "") -> str:
    """One line for each wrong key. Values are left out, since one may be a secret or a whole document."""
    wording = {"missing": "is required", "extra_forbidden": "is not a known key"}
    lines = []
    for problem in error.errors():
        key = prefix + ".".join(map(str, problem["loc"]))
        cause = wording.get(problem["type"], problem["msg"].removeprefix("Value error, "))
        if problem["type"] == "union_tag_not_found":
            cause = f"is required before its keys, as in {key}=model"
        lines.append(f"{key}: {cause}" if key else cause)
    return "\n".join(lines)
