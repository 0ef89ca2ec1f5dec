"""Coroutines run from ordinary code, on one event loop in a thread of its own, since a notebook's thread has one."""

import asyncio
import gc
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count
from threading import Thread
from typing import Any, TypeVar

import uvloop

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Progress:
    """An item's place among those of `in_order`, and whether any of its calls has been answered."""

    place: int = 0
    answered: bool = False


_progress: ContextVar[_Progress] = ContextVar("Of the item of `in_order` that is being worked on")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """The event loop, whose thread starts at the first use."""
    loop = uvloop.new_event_loop()
    Thread(target=loop.run_forever, name="prefloop requests", daemon=True).start()
    return loop


def in_background(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Start a coroutine, and do not wait for it."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


def result_of(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine, and wait for its result."""
    (result,) = in_order(lambda _: coroutine, [None], 1)
    return result


async def together(awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
    """`asyncio.gather`, except that the first error also stops the others."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def in_order(
    work: Callable[[Item], Coroutine[Any, Any, Result]],
    items: Iterable[Item],
    window: int,
    size: Callable[[Item], int] = lambda _: 1,
) -> Generator[Result]:
    """Each item's result, with items of `window` in total size at work at once.

    An item starts as soon as any other ends, so a slow one delays the results after it and not their work.
    """
    started: deque[Future[Result]] = deque()
    running: dict[Future[Result], int] = {}

    def until_below(limit: int) -> Iterator[Result]:
        while sum(running.values()) >= limit:
            done = wait(running, return_when=FIRST_COMPLETED).done
            while started and started[0].done():
                yield started.popleft().result()
            for future in done:
                future.result()
                del running[future]

    async def placed(place: int, item: Item) -> Result:
        _progress.set(_Progress(place))
        return await work(item)

    # A full collection would walk all that torch and transformers hold, and no request would go out for half a second.
    gc.freeze()
    try:
        for place, item in enumerate(items):
            started.append(in_background(placed(place, item)))
            running[started[-1]] = max(1, size(item))
            yield from until_below(window)
        yield from until_below(1)
    finally:
        gc.unfreeze()
        if running:
            for future in running:
                future.cancel()
            # A model in this process may be in the middle of a batch, and must not be so when Python exits.
            in_background(asyncio.sleep(0)).result()


class Workers:
    """Runs at most `size` calls at once.

    Calls of an item of `in_order` that has had no answer yet come first, and then those of the earliest item. Items
    thus start and end one by one and not in waves, which spreads the work between calls and saves progress early.
    """

    def __init__(self, size: int) -> None:
        self._free, self._numbers = size, count()
        self._waiting: list[tuple[bool, int, int, Callable[[], Awaitable[Any]], asyncio.Future[Any]]] = []
        self._running: dict[asyncio.Future[Any], asyncio.Task[Any]] = {}

    def submit(self, call: Callable[[], Awaitable[Result]]) -> asyncio.Future[Result]:
        future, item = asyncio.get_running_loop().create_future(), _progress.get()
        future.add_done_callback(partial(self._call_ended, item))
        heappush(self._waiting, (item.answered, item.place, next(self._numbers), call, future))
        self._start_worker()
        return future

    def _start_worker(self) -> None:
        if self._free and self._waiting:
            self._free -= 1
            asyncio.ensure_future(self._work()).add_done_callback(self._worker_ended)

    def _worker_ended(self, _: object) -> None:
        self._free += 1
        self._start_worker()

    def _call_ended(self, item: _Progress, future: asyncio.Future[Any]) -> None:
        item.answered = True
        if worker := self._running.get(future):  # Its caller has cancelled it.
            worker.cancel()

    async def _work(self) -> None:
        """Run waiting calls, one straight after the other. A semaphore would wait two turns of the loop."""
        worker: Any = asyncio.current_task()
        while self._waiting:
            *_, call, future = heappop(self._waiting)
            if future.done():
                continue
            self._running[future] = worker
            try:
                result = await call()
                if not future.done():
                    future.set_result(result)
            except Exception as error:  # It stops the run, so nothing more is sent.
                for failed in [future, *(entry[-1] for entry in self._waiting)]:
                    if not failed.done():
                        failed.set_exception(error)
            finally:
                del self._running[future]
