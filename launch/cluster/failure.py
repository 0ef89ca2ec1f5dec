"""An error on its way from one process to another: from rank to rank, and from a rank to the command."""

import traceback
from dataclasses import dataclass
from typing import Self

from ...core.errors import BudgetError, JobError, RunError, UserCodeError, UserError

# The errors that end a job with a message. A subclass comes before its base.
KINDS = (BudgetError, UserCodeError, UserError, RunError, KeyboardInterrupt)


class RemoteTraceback(Exception):
    """The cause of an error that another process raised. Its text is that process's traceback."""


@dataclass(frozen=True)
class Failure:
    """An error as plain text, since neither pickle nor JSON can carry a traceback or a chain of causes."""

    kind: str
    message: str
    key: str | None
    traceback: str

    @classmethod
    def of(cls, error: BaseException, rank: int) -> Self:
        """An error of none of the `KINDS` is a bug, and becomes a `RunError` whose message is its traceback."""
        trace = "".join(traceback.format_exception(error)).rstrip()
        kind = next((kind for kind in KINDS if isinstance(error, kind)), None)
        if kind is None:
            return cls(RunError.__name__, f"Rank {rank} failed:\n{trace}", None, "")
        if isinstance(error, JobError):
            return cls(kind.__name__, error.message, error.key, trace)
        return cls(kind.__name__, "", None, trace)

    def as_error(self) -> BaseException:
        kind = next(kind for kind in KINDS if kind.__name__ == self.kind)
        error = kind(self.message, self.key) if issubclass(kind, JobError) else kind()
        if self.traceback:
            error.__cause__ = RemoteTraceback(f"in one of the job's ranks:\n{self.traceback}")
        return error
