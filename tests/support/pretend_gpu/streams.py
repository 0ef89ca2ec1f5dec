"""Streams and events. Every kernel has ended when it returns, so all that they do is count the waits."""

import threading
import time
from contextlib import contextmanager

import torch

from . import activity
from .devices import index_of

_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0, **_):
        self.device = torch.device("cuda", index_of(device))

    def synchronize(self):
        activity.sync()

    def query(self):
        return True

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


class DefaultStream(Stream):
    def __eq__(self, other):
        return isinstance(other, DefaultStream) and other.device == self.device

    def __hash__(self):
        return hash(self.device)


class Event:
    def __init__(self, *_, **__):
        self._seconds = None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event):
        return 1000 * (end_event._seconds - self._seconds)

    def synchronize(self):
        activity.sync(seen_by_debug_mode=False)

    def query(self):
        return True

    def wait(self, stream=None):
        pass


def current_stream(device=None):
    return getattr(_thread, "stream", None) or DefaultStream(device)


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def stream(stream):
    previous = getattr(_thread, "stream", None)
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def synchronize(device=None):
    activity.sync()
