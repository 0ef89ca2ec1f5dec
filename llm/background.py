"""Coroutines run from ordinary code, on one event loop in a thread of its own, since a notebook's thread has one."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count
from threading import Thread
from typing import Any, TypeVar

import uvloop

from ..core.saved_work import Chunk, in_item_order

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Progress:
    """An item's place among those of `as_completed`, and whether any of its calls has been answered."""

    place: int = 0
    answered: bool = False


_progress: ContextVar[_Progress] = ContextVar("Of the item of `as_completed` that is being worked on")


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
    """The results of `as_completed`, in the items' order. A slow item delays those after it, and not their work."""
    with closing(as_completed(work, items, window, size)) as chunks:
        yield from in_item_order(chunks)


def as_completed(
    work: Callable[[Item], Coroutine[Any, Any, Result]],
    items: Iterable[Item],
    window: int,
    size: Callable[[Item], int] = lambda _: 1,
) -> Generator[Chunk[Result]]:
    """Each item's result as soon as it is there, with items of `window` in total size at work at once."""

    async def on_one(batch: Sequence[Item]) -> list[Result]:
        return [await work(batch[0])]

    return batches_as_completed(on_one, ([item] for item in items), window, lambda batch: size(batch[0]))


def batches_as_completed(
    work: Callable[[Sequence[Item]], Coroutine[Any, Any, list[Result]]],
    batches: Iterable[Sequence[Item]],
    window: int,
    size: Callable[[Sequence[Item]], int],
) -> Generator[Chunk[Result]]:
    """`as_completed`, for work that takes several consecutive items and gives a result for each."""
    running: dict[Future[Chunk[Result]], int] = {}  # With its size, in the order of starting.

    def until_below(limit: int) -> Iterator[Chunk[Result]]:
        # Beside an item that fills the window alone there is room for one more, or it could hold up all others.
        while sum(running.values()) >= limit and (len(running) > 1 or limit == 1):
            done = wait(running, return_when=FIRST_COMPLETED).done
            ended = [future for future in running if future in done]
            for future in sorted(ended, key=lambda future: future.exception() is not None):  # An error comes last.
                chunk = future.result()
                del running[future]
                yield chunk

    async def placed(start: int, batch: Sequence[Item]) -> Chunk[Result]:
        _progress.set(_Progress(start))
        return Chunk(start, await work(batch))

    # A full collection would walk all that torch and transformers hold, and no request would go out for half a second.
    gc.freeze()
    try:
        start = 0
        for batch in batches:
            running[in_background(placed(start, batch))] = max(1, size(batch))
            start += len(batch)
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

    Calls of an item of `as_completed` that has had no answer yet come first, and then those of the earliest one. Items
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
