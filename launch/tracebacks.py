"""The switch that shows the traceback behind a short message: `--traceback`, or PREFLOOP_TRACEBACK=1."""

import os
from collections.abc import Generator
from contextlib import contextmanager

FLAG = "--traceback"
VARIABLE = "PREFLOOP_TRACEBACK"


def are_shown() -> bool:
    return os.environ.get(VARIABLE, "").lower() not in ("", "0", "false")


@contextmanager
def switched_on(by_flag: bool) -> Generator[None]:
    """Let the flag set the variable in this block, so that the processes which a job starts inherit it."""
    if not by_flag or are_shown():
        yield
        return
    os.environ[VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[VARIABLE]
