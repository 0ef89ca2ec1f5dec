"""Keeping a run's report.html current while it runs, and after it has stopped."""

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from ..core.context import Activity
from ..core.errors import JobError, UserCodeError, first_line
from ..core.files import read_json, write_json
from ..core.progress import repeating
from ..core.run_folder import ACTIVITY_FILE, RunFolder
from ..eval.pages.page import write_page
from ..eval.unfinished import SECONDS_OF_SILENCE

log = logging.getLogger(__name__)

SECONDS_BETWEEN_PAGES, SECONDS_TO_FIRST_PAGE = 30, 10
LARGEST_SHARE_OF_TIME = 0.02  # Drawing holds Python's lock, and so slows the job.


@contextmanager
def kept_current(run: RunFolder, job: str, activity: Activity) -> Generator[None]:
    """Write the page at intervals during the block. Only the first rank enters it."""

    def refresh() -> float:
        started = time.thread_time()
        try_to_write(run, job, {"doing": [line() for line in list(activity.under_way)], "at": _now()})
        pause = max(SECONDS_BETWEEN_PAGES, (time.thread_time() - started) / LARGEST_SHARE_OF_TIME)
        return min(pause, SECONDS_OF_SILENCE / 2)  # A longer one would pass for a kill.

    (run.path / ACTIVITY_FILE).unlink(missing_ok=True)
    with repeating(refresh, min(SECONDS_TO_FIRST_PAGE, SECONDS_BETWEEN_PAGES)):
        yield


def write_after_stop(run: RunFolder, job: str, error: BaseException) -> None:
    """Call this when the run's record says that it has stopped."""
    state: dict[str, Any] = {"at": _now()}
    with suppress(OSError, ValueError):
        state = read_json(run.path / ACTIVITY_FILE)
    if not isinstance(error, KeyboardInterrupt):
        state["error"] = _without_secrets(error)
    try_to_write(run, job, state)


def _without_secrets(error: BaseException) -> str:
    """One of our own messages. The text of any other error, such as a user's function's, might hold a secret."""
    if isinstance(error, UserCodeError):
        return f"{error.key}: failed. See the log."
    return first_line(error) if isinstance(error, JobError) else "See the log."


def try_to_write(run: RunFolder, job: str, state: dict[str, Any] | None = None) -> None:
    """A page that cannot be written must neither stop the job nor hide its error."""
    try:
        if state:
            write_json(run.path / ACTIVITY_FILE, state)
        write_page(run, job)
    except Exception as error:
        log.warning("The report could not be brought up to date: %s", first_line(error))


def _now() -> str:
    return datetime.now().astimezone().strftime("%H:%M %Z on %d %B")
