"""Training examples as tokens: tokenised once by all ranks and cores together, and then memory-mapped."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import Any, TypeVar

from ...core import ranks
from ...core.context import thread_pool
from ...core.errors import UserError
from ...core.progress import progress
from ...core.store import Lazy, stored, subset
from ...data.records import Group
from ...data.turns import as_messages
from ...models.chat.template import Encoder
from ...models.passes import TokenGroup
from .token_cache import TokenCache, unpacked

CHUNK_CHARACTERS = 2**20
ROW_CHARACTERS = 512  # What a row costs to tokenise beside its text.
MOST_THREADS = 16

T = TypeVar("T")


@dataclass(frozen=True)
class Tokenised:
    id: int | str
    index: int  # Of its group, among those that were tokenised.
    tokens: TokenGroup


def tokenise(key: str, groups: Sequence[Group], encode: Callable[[Group], TokenGroup]) -> Sequence[Tokenised]:
    """The tokens of all groups, on every rank. Every rank calls it, and tokenises a share.

    Those of a chat's `Encoder` are kept for later starts. A prompt's are stored once, however many groups have it.
    """
    ids = [group.id for group in groups]

    def halves() -> Iterator[tuple[Any, Any]]:
        index = 0
        with progress(f"tokenising {key}", len(groups)) as advance, closing(_packed_chunks(groups, encode)) as chunks:
            for chunk in chunks:
                first = index
                for prompt, rest in unpacked(chunk):
                    if rest.truncated and isinstance(encode, Encoder):
                        encode.chat.warn_of_shortening(ids[index])
                    yield prompt, (ids[index], index, rest)
                    index += 1
                advance(index - first)

    def whole(item: tuple[Any, Any]) -> Tokenised:
        prompt, (row_id, index, rest) = item
        return Tokenised(row_id, index, rest.after(prompt))

    return Lazy(whole, stored(halves()))


def _packed_chunks(groups: Sequence[Group], encode: Callable[[Group], TokenGroup]) -> Generator[bytes]:
    """Each chunk's tokens, in order. Ranks take chunks in turn and exchange them, so they need no shared disk.

    `ranks.share_out` would hold all results in memory at once, and these are a whole data set.
    """
    spans, cache = list(_chunk_spans(groups)), TokenCache(encode)

    def packed(span: range) -> bytes | UserError:
        try:
            return cache.packed(subset(groups, span))
        except UserError as error:
            return error  # For all ranks to raise.

    threads = _threads() if cache.allows_threads else 1
    with closing(_in_threads(packed, spans[ranks.index() :: ranks.count()], threads)) as rank_chunks:
        for _ in range(0, len(spans), ranks.count()):
            for chunk in ranks.gather(next(rank_chunks, b"")):
                if isinstance(chunk, UserError):
                    raise chunk
                yield chunk


def _chunk_spans(groups: Sequence[Group]) -> Iterator[range]:
    """Consecutive groups with about equal work. They depend on the groups alone, so any later start finds them."""
    start, size, previous_prompt = 0, 0, None
    for index, group in enumerate(groups):
        messages = [message for response in group.responses for message in as_messages(response)]
        messages += [] if group.prompt == previous_prompt else group.prompt
        characters = ROW_CHARACTERS + sum(len(message.get("content") or "") for message in messages)
        if size and size + characters > CHUNK_CHARACTERS:
            yield range(start, index)
            start, size = index, 0
        size, previous_prompt = size + characters, group.prompt
    if size:
        yield range(start, len(groups))


def _threads() -> int:
    """This rank's share of the cores that it may run on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    node_share = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(1, min(cores, node_share, MOST_THREADS))


def _in_threads(work: Callable[[range], T], spans: Sequence[range], threads: int) -> Generator[T]:
    """`work` of each span, in order. Only a few results are computed ahead, so memory stays flat."""
    if threads == 1 or len(spans) < 2:
        yield from map(work, spans)
        return
    pool, pending = thread_pool(threads), deque[Future[T]]()
    try:
        for span in spans:
            pending.append(pool.submit(work, span))
            if len(pending) == 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
