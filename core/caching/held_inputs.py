"""The files from which a run's identity was taken, so that one which is edited meanwhile is not read under it."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from ..context import changed_context, current_context
from ..errors import RunError

LOG_SUFFIXES = (".log", ".out", ".err")  # The job's own output may go there, as nohup's and Slurm's does.

HeldInputs = dict[str, str]
"""What each input was when the identity was taken, by its name."""


@contextmanager
def recording_inputs() -> Generator[HeldInputs]:
    """Yields the inputs that the block reads. Those of an enclosing run, such as a loop, stay held."""
    held = dict(current_context().held_inputs)
    with changed_context(held_inputs=held, records_inputs=True):
        yield held


def held_value(name: str) -> str | None:
    return current_context().held_inputs.get(name)


def hold_value(name: str, value: str) -> None:
    """Record what an input is, or stop if it was something else when the run began."""
    context = current_context()
    if context.records_inputs:
        context.held_inputs.setdefault(name, value)
    if context.held_inputs.get(name, value) != value:
        raise RunError(
            f"{name} has changed since this run began. Undo the change, and the same command goes on. "
            "With the change it is another run."
        )


def hold_file(file: Path) -> None:
    """`hold_value` for a file's size and time. A hash would read all of a file of which `limit` takes ten rows."""
    status = file.stat()
    hold_value(str(file.resolve()), f"{status.st_size} {status.st_mtime_ns}")


def hold_folder(folder: Path, pattern: str = "**/*") -> None:
    """Hold a folder's files, but for logs, hidden ones such as git's, and those of any run inside it."""
    runs = [record.parent for record in folder.glob("*/**/run.json")] if "**" in pattern else []
    for file in filter(Path.is_file, folder.glob(pattern)):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if not is_hidden and file.suffix not in LOG_SUFFIXES and not any(map(file.is_relative_to, runs)):
            hold_file(file)
