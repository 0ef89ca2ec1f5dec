"""The ways in which a job stops with a message instead of a traceback."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, Union, get_args, get_origin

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


class IncompleteRecipeError(UserError):
    """A recipe whose only fault is that it lacks required keys."""


class UserCodeError(UserError):
    """An exception of a user's own code. Its text may hold a secret, so it is written to no page."""


class DamagedFileError(UserError, ValueError):
    """A stored file that is no longer as it was written."""

    def __init__(self, file: object, advice: str = "Restore it, or start again with a new `out`") -> None:
        super().__init__(f"{file} is missing or damaged. {advice}")


class RunError(JobError):
    """A run that cannot go on and stay right, such as one with a NaN gradient. The command exits with status 1."""


class BudgetError(RunError):
    """A run that has spent what it was allowed to, and can be resumed. The command exits with status 3."""


class InvalidKeyError(JobError, ValueError):
    """What a config's validator raises to name one of that config's keys. pydantic collects it, as a `ValueError`."""


class MissingKeyError(InvalidKeyError):
    """The same for a key that the other keys make necessary."""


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


class Problem(NamedTuple):
    """One of the mistakes that pydantic has found. The value is left out: it may be a secret or a whole document."""

    key: str
    """Empty if the mistake is in how several keys go together."""
    cause: str
    is_missing: bool
    is_unknown: bool

    def __str__(self) -> str:
        return f"{self.key}: {self.cause}" if self.key else self.cause


def problems(error: ValidationError, prefix: str = "", validated_type: Any = Any) -> list[Problem]:
    """Each mistake with its dotted key. Given the type that was validated, a key is as the user would write it."""
    found = []
    for details in error.errors():
        names, raised = _key_names(details["loc"], validated_type), details.get("ctx", {}).get("error")
        if isinstance(raised, InvalidKeyError) and raised.key:
            names.append(raised.key)
        key = (prefix + ".".join(names)).removesuffix(".")
        wording = {
            "missing": "is required",
            "union_tag_not_found": f"is required before its keys, as in {key}=model",
            "extra_forbidden": "is not a known key",
        }
        if isinstance(raised, InvalidKeyError):
            cause = raised.message
        elif details["type"] == "value_error":
            cause = str(raised)
        else:
            cause = wording.get(details["type"], details["msg"])
        is_missing = details["type"] in ("missing", "union_tag_not_found") or isinstance(raised, MissingKeyError)
        found.append(Problem(key, cause, is_missing, is_unknown=details["type"] == "extra_forbidden"))
    return found


def as_user_error(found: Sequence[Problem]) -> UserError:
    """One error with a line for each problem, and the key of the first."""
    kind = IncompleteRecipeError if all(problem.is_missing for problem in found) else UserError
    return kind("\n".join([found[0].cause, *map(str, found[1:])]), key=found[0].key or None)


def explain(error: ValidationError, prefix: str = "") -> str:
    """One line for each of the `problems`."""
    return "\n".join(map(str, problems(error, prefix)))


def _key_names(location: Sequence[int | str], annotation: Any) -> list[str]:
    """Follow pydantic's location through the types, and leave out the steps that only choose a member of a union."""
    names = []
    for step in location:
        members = _members(annotation)
        if len(members) > 1:
            annotation = next((member for member in members if _kind_of(member) == step), Any)
        else:
            names.append(str(step))
            annotation = _type_at(members[0], step)
    return names


def _members(annotation: Any) -> list[Any]:
    """The types that a value may have, other than None."""
    if get_origin(annotation) is Annotated:
        return _members(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [member for option in get_args(annotation) if option is not NoneType for member in _members(option)]
    return [annotation]


def _kind_of(annotation: Any) -> str | None:
    """The tag by which a union knows this config."""
    field = getattr(annotation, "model_fields", {}).get("kind")
    return field and field.default


def _type_at(annotation: Any, step: int | str) -> Any:
    """The type of a list's or a dictionary's items, or of a config's key."""
    if get_origin(annotation) in (list, dict):
        return get_args(annotation)[-1]
    field = getattr(annotation, "model_fields", {}).get(step)
    return field.annotation if field else Any
