"""The routes, and what they refuse."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from ...core.errors import RunError, UserError
from ...data.readers.recognition import tidy_columns, to_group
from ...data.records import Group
from ..interface import join_by_prompt, scores_row
from . import openrlhf
from .batcher import Batcher

log = logging.getLogger(__name__)

SECONDS_TO_DISCARD = 2


@dataclass
class Service:
    """The state of a running `serve`, and its routes."""

    batcher: Batcher
    fingerprint: str
    token: str
    max_request_bytes: int
    max_responses: int
    max_requests: int
    template: openrlhf.Template | None
    strict_template: bool
    answered: int = 0
    at_work: int = 0

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._health),
            Route("/score", self._guarded(self._score), methods=["POST"]),
            Route("/get_reward", self._guarded(self._get_reward), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def _health(self, request: Request) -> JSONResponse:
        counts = {"requests": self.answered, "batches": self.batcher.batches}
        known = {"status": "ok", "reward": self.fingerprint, "authorised": self._authorised(request)}
        return JSONResponse(known | counts)

    async def _score(self, body: Any) -> Any:
        rows = body if isinstance(body, list) else [body]
        self._check_count(len(rows))
        groups = await run_in_threadpool(lambda: [_group(row, index) for index, row in enumerate(rows)])
        self._check_count(sum(len(group.responses) for group in groups))
        results = list(map(scores_row, groups, await self.batcher.score(groups)))
        return results if isinstance(body, list) else results[0]

    async def _get_reward(self, body: Any) -> Any:
        if isinstance(body, dict) and isinstance(body.get("query"), list):
            self._check_count(len(body["query"]))
        singles = await run_in_threadpool(openrlhf.groups_of, body, self.template, self.strict_template)
        groups, in_input_order = join_by_prompt(singles)
        scores = in_input_order(await self.batcher.score(groups))
        # The protocol has no way to say that a reward is missing, and any number would be trained on.
        if errors := [f"query.{index}: {score.error}" for index, score in enumerate(scores) if score.value is None]:
            raise HTTPException(502, errors[0])
        values = [score.value for score in scores]
        return {"rewards": values, "scores": values, "extra_logs": {"truncated": [int(s.truncated) for s in scores]}}

    def _guarded(self, answer: Callable[[Any], Awaitable[Any]]) -> Callable[[Request], Awaitable[JSONResponse]]:
        """Make an endpoint of `answer`: check the token and the limits first, and turn errors into statuses."""

        async def endpoint(request: Request) -> JSONResponse:
            if not self._authorised(request):
                raise HTTPException(401, "send the key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})
            if "origin" in request.headers:  # Any page that its user opens can reach a server on loopback.
                raise HTTPException(403, "requests from web pages are refused")
            if self.at_work >= self.max_requests:
                raise HTTPException(429, f"{self.at_work} requests are at work (`max_requests`)", {"Retry-After": "1"})
            self.at_work += 1
            try:
                reply = await answer(await self._body(request))
            except UserError as error:
                raise HTTPException(422, str(error)) from error
            except RunError as error:
                log.error("%s", error)
                raise HTTPException(503, str(error)) from error
            finally:
                self.at_work -= 1
            self.answered += 1
            return JSONResponse(reply)

        return endpoint

    def _authorised(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), self.token.encode())
        return not self.token or (scheme.lower() == "bearer" and matches)

    async def _body(self, request: Request) -> Any:
        too_large = HTTPException(413, f"the request is over {self.max_request_bytes:,} bytes (`max_request_bytes`)")
        if int(request.headers.get("content-length", 0)) > self.max_request_bytes:
            raise too_large
        body = bytearray()
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > self.max_request_bytes:
                    raise too_large
            return orjson.loads(body)
        except (orjson.JSONDecodeError, ClientDisconnect) as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from error

    def _check_count(self, responses: int) -> None:
        if responses > self.max_responses:
            raise HTTPException(413, f"the request has over {self.max_responses:,} responses (`max_responses`)")
        if not responses:
            raise UserError("the request holds nothing to score")


def _group(row: Any, index: int) -> Group:
    try:
        if not isinstance(row, dict):
            raise ValueError('must be an object, such as {"prompt": …, "responses": […]}')
        group = to_group(tidy_columns(row), index)
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"row {index}: {error}") from error
    if not group.responses:
        raise UserError(f"row {index}: has no response to score")
    return group


async def _refusal(request: Request, error: Any) -> JSONResponse:
    """Reply with the error, after reading the body: a client that is still sending would see a broken connection."""
    with suppress(TimeoutError, ClientDisconnect, RuntimeError):  # The last is for a body that has been read.
        async with asyncio.timeout(SECONDS_TO_DISCARD):
            async for _ in request.stream():
                pass
    routes = ". The routes are POST /score, POST /get_reward and GET /health" if error.status_code in (404, 405) else ""
    return JSONResponse({"error": error.detail + routes}, error.status_code, error.headers)
