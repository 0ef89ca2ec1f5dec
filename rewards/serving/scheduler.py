"""The order in which requests are worked on, such that a large one does not hold up the small ones."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import asynccontextmanager

from ...core.context import thread_pool
from ...data.records import Group
from ..interface import GROUPS_PER_CHUNK, Reward
from .batcher import Batcher, Scores

LARGE_REQUEST_BYTES = 2**20
PIECE_CHARACTERS = 2**20
READING_THREADS = 2

Piece = list[Group]


class Scheduler:
    """Small and large requests each have a queue, and are scored in pieces that take turns.

    A row cannot be split, and tokenising a very long one takes seconds. So a second thread scores those.
    """

    def __init__(self, reward: Reward, max_requests: int, long_row_characters: int | None) -> None:
        self._long_row_characters = long_row_characters
        self._usual_rows, self._long_rows = Batcher(reward), Batcher(reward)
        self._small_requests, self._large_requests = (
            (asyncio.Semaphore(max_requests), thread_pool(READING_THREADS, "prefloop reading")) for _ in range(2)
        )

    @property
    def batches(self) -> int:
        return self._usual_rows.batches + self._long_rows.batches

    @asynccontextmanager
    async def turn(self, body_bytes: int) -> AsyncGenerator[Executor]:
        """Wait for a place among the requests at work. Yields the threads in which to read the body into groups."""
        places, threads = self._large_requests if body_bytes > LARGE_REQUEST_BYTES else self._small_requests
        async with places:
            yield threads

    def _pieces(self, groups: Sequence[Group]) -> Iterator[tuple[Batcher, Piece]]:
        """Split a request's groups, in their order, and give each piece the batcher that is to score it."""
        piece: Piece = []
        piece_characters = 0
        for group in groups:
            characters = len(str((group.prompt, group.responses, group.tools)))
            is_long = self._long_row_characters is not None and characters > self._long_row_characters
            if piece and (is_long or len(piece) == GROUPS_PER_CHUNK or piece_characters >= PIECE_CHARACTERS):
                yield self._usual_rows, piece
                piece, piece_characters = [], 0
            if is_long:
                yield self._long_rows, [group]
            else:
                piece.append(group)
                piece_characters += characters
        if piece:
            yield self._usual_rows, piece

    async def score(self, groups: Sequence[Group], threads: Executor) -> Scores:
        """Score one piece after another, so that the requests which arrive during one go before the next."""
        pieces = await asyncio.wrap_future(threads.submit(lambda: list(self._pieces(groups))))
        return [scores for batcher, piece in pieces for scores in await batcher.score(piece)]
