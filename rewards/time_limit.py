"""A time limit for calls of a user's function, which runs in this process so that it keeps its state and its GPU."""

import ctypes
import signal
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")

# A call that goes on after an interruption gets another after this long, which leaves its `finally` blocks time.
SECONDS_TO_CLEAN_UP = 1.0
SECONDS_BETWEEN_CHECKS = 0.1


class TimeLimitExceeded(Exception):
    """A call took longer than its limit."""


class _Interruption(SystemExit):
    """Raised inside a late call. `except Exception` and asyncio let a SystemExit pass, and it ends a thread quietly."""


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._caller = threading.local()  # Holds the `worker` of each calling thread.

    def run(self, call: Callable[[], T]) -> T:
        """Return `call()`, or interrupt it and raise TimeLimitExceeded."""
        if self._seconds is None:
            return call()
        if threading.current_thread() is threading.main_thread():
            return _run_with_signal(call, self._seconds)
        return self._run_in_worker(call, self._seconds)

    def _run_in_worker(self, call: Callable[[], T], seconds: float) -> T:
        """No signal can end a wait outside the main thread. So the call runs in a thread that can be left behind."""
        worker = self._caller.worker = getattr(self._caller, "worker", None) or _Worker()
        outcome = worker.submit(call)
        if wait([outcome], seconds).done:
            return outcome.result()
        self._caller.worker = None
        worker.stop()
        raise TimeLimitExceeded


def _run_with_signal(call: Callable[[], T], seconds: float) -> T:
    """Run the call in the main thread, where it may use signals too. SIGALRM is left to it: math-verify needs that.

    The signal comes from two sources. A thread sends it by the clock, which ends a sleep or a wait for a socket. The
    kernel sends it by processor time, which ends a runaway match of `re`, during which no other thread can run.
    """
    deadline = next_interruption = monotonic() + seconds
    is_running, finished, main_thread = False, threading.Event(), threading.get_ident()

    def interrupt_if_late(*_: Any) -> None:
        nonlocal next_interruption
        if is_running and monotonic() >= next_interruption:
            next_interruption = monotonic() + SECONDS_TO_CLEAN_UP
            raise _Interruption

    def send_signals() -> None:
        while not finished.wait(max(next_interruption - monotonic(), SECONDS_BETWEEN_CHECKS)):
            signal.pthread_kill(main_thread, signal.SIGVTALRM)

    sender = threading.Thread(target=send_signals, daemon=True)
    previous_handler = signal.signal(signal.SIGVTALRM, interrupt_if_late)
    sender.start()
    try:
        try:
            is_running = True
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, SECONDS_BETWEEN_CHECKS)
            result = call()
        finally:
            is_running = False
        if monotonic() < deadline:
            return result
    except (_Interruption, Exception):  # The call may have made another error of the interruption.
        if monotonic() < deadline:
            raise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        sender.join()
        signal.signal(signal.SIGVTALRM, previous_handler or signal.SIG_DFL)
    raise TimeLimitExceeded


class _Worker:
    """A thread that runs calls in turn. Unlike an executor's, it does not keep the process alive when it is stuck."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=_run_calls, args=(self._calls,), daemon=True)
        self._thread.start()
        self._take_no_more = weakref.finalize(self, self._calls.put, None)

    def submit(self, call: Callable[[], T]) -> Future[T]:
        outcome: Future[T] = Future()
        self._calls.put((call, outcome))
        return outcome

    def stop(self) -> None:
        """End the thread at its next line of Python, and give it a moment to clean up before the next call starts."""
        self._take_no_more()
        threading.Thread(target=_interrupt_until_ended, args=(self._thread,), daemon=True).start()
        self._thread.join(SECONDS_TO_CLEAN_UP)


def _run_calls(calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]) -> None:
    for call, outcome in iter(calls.get, None):
        try:
            outcome.set_result(call())
        except _Interruption:
            return
        except BaseException as error:
            outcome.set_exception(error)


def _interrupt_until_ended(thread: threading.Thread) -> None:
    while thread.is_alive():
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(_Interruption))
        thread.join(SECONDS_TO_CLEAN_UP)
