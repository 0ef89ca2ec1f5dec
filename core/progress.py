"""Progress bars on standard error. Where that is no terminal, as in a batch job, a line is logged now and then."""

import logging
import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from threading import Event, Thread

import psutil
from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from . import ranks
from .context import current_context

SECONDS_BETWEEN_LINES = 30

console = Console(stderr=True)
log = logging.getLogger(__name__)


class _Work:
    """How far one piece of work has come."""

    def __init__(self, label: str, total: int, done: int) -> None:
        self.label, self.total, self.done, self.note = label, total, done, ""
        self._done_before, self._started, self._seconds_spent = done, time.monotonic(), 0.0
        self._spending = current_context().activity.spending

    def advance(self, count: int, note: str) -> None:
        self.done, self.note, self._seconds_spent = self.done + count, note, time.monotonic() - self._started

    def notes(self) -> list[str]:
        """The work's own note, and what any judge or server has been asked so far."""
        return list(filter(None, [self.note, *(spent() for spent in list(self._spending))]))

    def line(self) -> str:
        return ", ".join([f"{self.label}: {self.done}/{self.total}", *self._pace(), *self.notes(), memory_in_use()])

    def _pace(self) -> list[str]:
        if self.done == self._done_before:
            return []
        each = self._seconds_spent / (self.done - self._done_before)
        pace = f"{duration(each)} each" if each >= 1 else f"{1 / max(each, 1e-6):,.1f} a second"
        return [pace, f"about {duration(each * (self.total - self.done))} left"]


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Generator[Callable[..., None]]:
    """Show progress towards `total` during the block, which reports it by calling `advance(count, note="")`."""
    shown, work = console.is_terminal and ranks.is_first(), _Work(label, total, done)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.fields[note]}")
    activity, last_line = current_context().activity, time.monotonic()
    with Progress(*columns, console=console, disable=not shown, transient=True) as bar:
        task = bar.add_task(escape(label), total=total, completed=done, note="")

        def show() -> None:
            nonlocal last_line
            if shown:
                bar.update(task, completed=work.done, note=escape(", ".join([*work.notes(), memory_in_use()])))
            elif time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                log.info("%s", work.line())

        def advance(count: int, note: str = "") -> None:
            work.advance(count, note)
            show()

        activity.under_way.append(work.line)
        try:
            with repeating(show, 1):  # One item may take a judge many minutes.
                yield advance
        finally:
            activity.under_way.remove(work.line)


@contextmanager
def repeating(action: Callable[[], float | None], seconds: float) -> Generator[None]:
    """Call `action` in a thread during the block, after each pause. It may return the length of the next pause."""
    ended = Event()

    def repeat() -> None:
        pause = seconds
        while not ended.wait(pause):
            pause = action() or seconds

    thread = Thread(target=repeat, name="prefloop progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def memory_in_use() -> str:
    """This process's peak on its GPU, or else its main memory now."""
    with suppress(KeyError, AttributeError):  # Not every job imports torch, and another thread may be importing it.
        cuda = sys.modules["torch"].cuda
        if cuda.is_initialized():
            peak = max(map(cuda.max_memory_allocated, range(cuda.device_count())))
            return f"{peak / 2**30:.1f} GiB of GPU memory at most"
    return f"{psutil.Process().memory_info().rss / 2**30:.1f} GiB of memory"
