"""Progress bars on standard error. Where that is no terminal, as in a batch job, a line is logged now and then."""

import logging
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from . import ranks

SECONDS_BETWEEN_LINES = 30

console = Console(stderr=True)
log = logging.getLogger(__name__)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Generator[Callable[..., None]]:
    """Show progress towards `total` during the block, which reports it by calling `advance(count, note="")`."""
    shown = console.is_terminal and ranks.is_first()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.fields[note]}")
    last_line = time.monotonic()
    with Progress(*columns, console=console, disable=not shown, transient=True) as bar:
        task = bar.add_task(escape(label), total=total, completed=done, note="")

        def advance(count: int, note: str = "") -> None:
            nonlocal done, last_line
            done += count
            bar.update(task, completed=done, note=escape(note))
            if not shown and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s: %d/%d %s", label, done, total, note)

        yield advance
