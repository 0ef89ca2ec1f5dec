"""Receiving request bodies within a limit on the bytes that all of them hold, and a time limit on each."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.exceptions import HTTPException
from starlette.requests import Request

SMALL_BODY_BYTES = 64 * 2**10  # uvicorn reads this much of any body without being asked.
PAUSED_UPLOAD_BYTES = 640 * 2**10  # The start of a body that we hold, and the next part, which uvicorn holds.
CONNECTION_BYTES = 32 * 2**10  # An allowance for a request's headers, tasks and protocol state.


class ByteBudget:
    """A number of bytes, which are handed out in the order of asking. Whoever asks for more than all gets all."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()

    def has_room_for(self, size: int) -> bool:
        return min(size, self._size) <= self._free

    @asynccontextmanager
    async def reserved(self, size: int) -> AsyncGenerator[None]:
        """Wait until these bytes are free, and hold them for the block."""
        size = min(size, self._size)
        async with self._first_in_line:
            while size > self._free:
                self._freed.clear()
                await self._freed.wait()
            self._free -= size
        try:
            yield
        finally:
            self._free += size
            self._freed.set()


class Admission:
    """Lets bodies in. Half of `max_held_bytes` is for whole large ones, and half for small ones and paused uploads.

    A large upload is paused until there is room for all of it, so uploads cannot block each other half way. It asks
    for that room only once its start has come, so one that stalls early takes none.
    """

    def __init__(self, max_request_bytes: int, max_held_bytes: int, body_timeout: float) -> None:
        self._max_request_bytes, self._body_timeout = max_request_bytes, body_timeout
        self._starts, self._large_bodies = ByteBudget(max_held_bytes // 2), ByteBudget(max_held_bytes // 2)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncGenerator[bytearray]:
        """Receive a request's body, whose bytes count as held until the block ends."""
        is_chunked = "transfer-encoding" in request.headers
        length = self._max_request_bytes if is_chunked else int(request.headers.get("content-length", 0))
        self._check_length(length)
        start_bytes = CONNECTION_BYTES + min(length, PAUSED_UPLOAD_BYTES)
        if not self._starts.has_room_for(start_bytes):
            raise HTTPException(429, "too many requests are waiting (`max_held_bytes`)", {"Retry-After": "1"})
        body, chunks = bytearray(), request.stream()
        async with AsyncExitStack() as held:
            await held.enter_async_context(self._starts.reserved(start_bytes))
            await self._receive(chunks, body, until=SMALL_BODY_BYTES)
            if len(body) > SMALL_BODY_BYTES:
                await held.enter_async_context(self._large_bodies.reserved(length))
                await self._receive(chunks, body, until=self._max_request_bytes)
            yield body

    async def _receive(self, chunks: AsyncIterator[bytes], body: bytearray, until: int) -> None:
        """Add to `body` until it ends or has more than `until` bytes."""
        try:
            async with asyncio.timeout(self._body_timeout):
                async for chunk in chunks:
                    body += chunk
                    self._check_length(len(body))
                    if len(body) > until:
                        return
        except TimeoutError as error:
            message = f"the body did not arrive within {self._body_timeout:g} s (`body_timeout`)"
            raise HTTPException(408, message, {"Connection": "close"}) from error

    def _check_length(self, length: int) -> None:
        if length > self._max_request_bytes:
            raise HTTPException(413, f"the request is over {self._max_request_bytes:,} bytes (`max_request_bytes`)")
