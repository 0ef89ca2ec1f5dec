"""SIGTERM, with which a scheduler announces that it wants the machine back."""

import signal
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager


@contextmanager
def on_sigterm(action: Callable[[], object]) -> Generator[None]:
    """Call `action` if SIGTERM arrives during the block.

    Python handles signals in its main thread only. In any other, the program's own handler stays.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def interruptible() -> Generator[None]:
    """Treat the first SIGTERM during the block as Ctrl-C.

    Schedulers and launchers each send one, and the second must not cut short the saving that the first began.
    """
    errors = [KeyboardInterrupt()]

    def interrupt() -> None:
        if errors:
            raise errors.pop()

    with on_sigterm(interrupt):
        yield
