"""Coroutines run from ordinary code, on one event loop in a thread of its own, since a notebook's thread has one."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cache
from threading import Thread
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, name="prefloop requests", daemon=True).start()
    return loop


def result_of(coroutine: Coroutine[Any, Any, Result]) -> Result:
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
) -> Iterator[Result]:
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

    try:
        for item in items:
            started.append(asyncio.run_coroutine_threadsafe(work(item), _loop()))
            running[started[-1]] = max(1, size(item))
            yield from until_below(window)
        yield from until_below(1)
    finally:
        if running:
            for future in running:
                future.cancel()
            # A model in this process may be in the middle of a batch, and must not be so when Python exits.
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0), _loop()).result()
