"""Concurrent requests scored together, one batch at a time."""

import asyncio
from collections import deque
from collections.abc import Sequence

from ...core.context import thread_pool
from ...data.records import Group
from ..interface import GROUPS_PER_CHUNK, Reward, Score

Scores = list[list[Score]]


class Batcher:
    """Scores requests in a thread. Those that arrive during one batch make up the next, so none waits for company."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._thread = thread_pool(1, "prefloop scoring")
        self._waiting: deque[tuple[Sequence[Group], asyncio.Future[Scores]]] = deque()
        self._worker: asyncio.Task[None] | None = None
        self.batches = 0

    async def score(self, groups: Sequence[Group]) -> Scores:
        future = asyncio.get_running_loop().create_future()
        self._waiting.append((groups, future))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            while self._waiting and sum(len(groups) for groups, _ in batch) < GROUPS_PER_CHUNK:
                batch.append(self._waiting.popleft())
            await self._answer([request for request in batch if not request[1].cancelled()])

    async def _answer(self, batch: list[tuple[Sequence[Group], asyncio.Future[Scores]]]) -> None:
        groups = [group for request_groups, _ in batch for group in request_groups]
        self.batches += 1
        try:
            results = iter(await asyncio.wrap_future(self._thread.submit(self._reward.score, groups)))
        except Exception as error:
            for request in batch:  # One client's mistake is not the others'.
                if len(batch) > 1:
                    await self._answer([request])
                elif not request[1].cancelled():
                    request[1].set_exception(error)
            return
        for request_groups, future in batch:
            scores = [next(results) for _ in request_groups]
            if not future.cancelled():
                future.set_result(scores)
