"""Concurrent requests scored together, one batch at a time."""

import asyncio
from collections import OrderedDict
from collections.abc import Sequence

from ...core.context import thread_pool
from ...core.errors import JobError, UserError
from ...data.records import Group
from ..interface import GROUPS_PER_CHUNK, Reward, Score

Scores = list[list[Score]]
Batch = dict[asyncio.Future[Scores], Sequence[Group]]

# A reward's `UserError` at one of these keys is about the server's recipe or code. Any other is about a row.
KEYS_OF_FAULTS = (".target", ".label", ".url")


class RewardFault(Exception):
    """The reward raised an error or tried to exit, through no mistake in the request."""


class Batcher:
    """Scores requests in a thread. Those that arrive during one batch make up the next, so none waits for company."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._thread = thread_pool(1, "prefloop scoring")
        self._waiting: OrderedDict[asyncio.Future[Scores], Sequence[Group]] = OrderedDict()
        self._worker: asyncio.Task[None] | None = None
        self.batches = 0

    async def score(self, groups: Sequence[Group]) -> Scores:
        """Wait for the groups' scores. If the caller is cancelled before their batch starts, they are not scored."""
        future = asyncio.get_running_loop().create_future()
        self._waiting[future] = groups
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await future
        finally:
            self._waiting.pop(future, None)

    async def _work(self) -> None:
        while self._waiting:
            batch: Batch = {}
            while self._waiting and sum(map(len, batch.values())) < GROUPS_PER_CHUNK:
                future, groups = self._waiting.popitem(last=False)
                batch[future] = groups
            await self._answer(batch)

    async def _answer(self, batch: Batch) -> None:
        batch = {future: groups for future, groups in batch.items() if not future.cancelled()}
        if not batch:
            return
        self.batches += 1
        all_groups = [group for groups in batch.values() for group in groups]
        try:
            results = iter(await asyncio.wrap_future(self._thread.submit(self._call_reward, all_groups)))
        except Exception as error:
            for future, groups in batch.items():  # One client's mistake is not the others'.
                if len(batch) > 1:
                    await self._answer({future: groups})
                elif not future.cancelled():
                    future.set_exception(error)
            return
        for future, groups in batch.items():
            scores = [next(results) for _ in groups]
            if not future.cancelled():
                future.set_result(scores)

    def _call_reward(self, groups: Sequence[Group]) -> Scores:
        try:
            return self._reward.score(groups)
        except JobError as error:
            if isinstance(error, UserError) and (error.key or "").endswith(KEYS_OF_FAULTS):
                raise RewardFault(str(error)) from error
            raise
        except BaseException as error:  # In the event loop, SystemExit or KeyboardInterrupt would end the server.
            raise RewardFault(f"the reward raised {type(error).__name__}: {error}") from error
