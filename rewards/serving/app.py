"""The routes, and what they refuse."""

import asyncio
import logging
import secrets
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

import orjson
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ...core.errors import RunError, UserError
from ...data.readers.recognition import tidy_columns, to_group
from ...data.records import Group
from ..interface import join_by_prompt, scores_row
from ..kinds.remote import REWARD_HEADER
from . import openrlhf
from .admission import Admission
from .batcher import RewardFault, Scores
from .metrics import CLIENT_LEFT, Metrics
from .scheduler import Scheduler

log = logging.getLogger(__name__)

SECONDS_TO_DISCARD = 2
ROUTES = "The routes are POST /score, POST /get_reward, GET /health and GET /metrics"

T = TypeVar("T")
Endpoint = Callable[[Request], Awaitable[Response]]
Answer = Callable[[Any, Executor], Awaitable[Any]]
"""From a request's JSON, and the threads in which to read it, to the reply's."""


@dataclass
class Service:
    """The state of a running `serve`, and its routes."""

    admission: Admission
    scheduler: Scheduler
    metrics: Metrics
    fingerprint: str
    token: str
    max_responses: int
    template: openrlhf.Template | None
    strict_template: bool
    answered: int = 0

    def app(self) -> Starlette:
        routes = [
            Route("/health", self._counted(self._health)),
            Route("/metrics", self._counted(self._metrics)),
            Route("/score", self._counted(self._guarded(self._score)), methods=["POST"]),
            Route("/get_reward", self._counted(self._guarded(self._get_reward)), methods=["POST"]),
        ]
        return Starlette(routes=routes, exception_handlers={HTTPException: self._no_such_route})

    async def _health(self, request: Request) -> Response:
        counts = {"requests": self.answered, "batches": self.scheduler.batches}
        known = {"status": "ok", "reward": self.fingerprint, "authorised": self._authorised(request)}
        return JSONResponse(known | counts)

    async def _metrics(self, request: Request) -> Response:
        return self.metrics.page()

    async def _no_such_route(self, request: Request, error: Any) -> Response:
        self.metrics.count_request("other", error.status_code, seconds=0)
        return await _refusal(request, HTTPException(error.status_code, f"{error.detail}. {ROUTES}", error.headers))

    async def _score(self, body: Any, threads: Executor) -> Any:
        rows = body if isinstance(body, list) else [body]
        if not rows:
            raise UserError("the request holds nothing to score")
        self._check_count(len(rows))
        groups = await _in_thread(threads, lambda: [_group(row, index) for index, row in enumerate(rows)])
        self._check_count(sum(len(group.responses) for group in groups))
        results = list(map(scores_row, groups, await self._scores(groups, threads)))
        return results if isinstance(body, list) else results[0]

    async def _get_reward(self, body: Any, threads: Executor) -> Any:
        if isinstance(body, dict) and isinstance(body.get("query"), list):
            self._check_count(len(body["query"]))
        groups, in_input_order = await _in_thread(
            threads, lambda: join_by_prompt(openrlhf.groups_of(body, self.template, self.strict_template))
        )
        scores = in_input_order(await self._scores(groups, threads))
        # The protocol has no way to say that a reward is missing, and any number would be trained on.
        if errors := [f"query.{index}: {score.error}" for index, score in enumerate(scores) if score.value is None]:
            raise HTTPException(502, errors[0])
        values = [score.value for score in scores]
        return {"rewards": values, "scores": values, "extra_logs": {"truncated": [int(s.truncated) for s in scores]}}

    async def _scores(self, groups: Sequence[Group], threads: Executor) -> Scores:
        results = await self.scheduler.score(groups, threads)
        self.metrics.count_scores(results)
        return results

    def _counted(self, endpoint: Endpoint) -> Endpoint:
        """Make an endpoint reply to its errors with a status, and count its requests."""

        async def counted(request: Request) -> Response:
            start = monotonic()
            try:
                response = await endpoint(request)
            except Exception as error:
                response = await _refusal(request, self._as_status(error))
            self.metrics.count_request(request.scope["path"], response.status_code, monotonic() - start)
            return response

        return counted

    def _guarded(self, answer: Answer) -> Endpoint:
        """Make an endpoint of `answer`, which checks the token, receives the body, and waits for its turn."""

        async def endpoint(request: Request) -> Response:
            if not self._authorised(request):
                raise HTTPException(401, "send the key as `Authorization: Bearer KEY`", {"WWW-Authenticate": "Bearer"})
            if "origin" in request.headers:  # Any page that its user opens can reach a server on loopback.
                raise HTTPException(403, "requests from web pages are refused")
            with ExitStack() as waiting:
                waiting.enter_context(self.metrics.waiting.track_inprogress())
                async with self.admission.body(request) as body:
                    reply = await _while_connected(request, self._in_turn(answer, body, on_start=waiting.close))
            response = JSONResponse(reply, headers={REWARD_HEADER: self.fingerprint})
            self.answered += 1
            return response

        return endpoint

    async def _in_turn(self, answer: Answer, body: bytearray, on_start: Callable[[], None]) -> Any:
        async with self.scheduler.turn(len(body)) as threads:
            on_start()
            with self.metrics.at_work.track_inprogress():
                return await answer(_parsed(body), threads)

    def _as_status(self, error: Exception) -> HTTPException:
        """The reply to an error. One that is no fault of the client's is also logged."""
        if isinstance(error, HTTPException):
            return error
        if isinstance(error, ClientDisconnect):
            return HTTPException(CLIENT_LEFT, "the client has left")
        if isinstance(error, UserError):
            return HTTPException(422, str(error))
        message = self._without_token(str(error))
        if isinstance(error, RunError):
            log.error("%s", message)
            return HTTPException(503, message)
        is_described = isinstance(error.__cause__, UserError)  # With the file and line of the user's function.
        log.error("%s", message if is_described else self._without_token("".join(traceback.format_exception(error))))
        if not isinstance(error, RewardFault):
            message = f"the server raised {type(error).__name__}, and has logged it"
        # Without the header, `reward=http` would back off for half a minute over a row that always fails.
        return HTTPException(500, message, {"Retry-After": "1"})

    def _without_token(self, text: str) -> str:
        return text.replace(self.token, "[key]") if self.token else text

    def _authorised(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), self.token.encode())
        return not self.token or (scheme.lower() == "bearer" and matches)

    def _check_count(self, responses: int) -> None:
        if responses > self.max_responses:
            raise HTTPException(413, f"the request has over {self.max_responses:,} responses (`max_responses`)")


def _parsed(body: bytearray) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from error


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


async def _in_thread(threads: Executor, call: Callable[[], T]) -> T:
    return await asyncio.wrap_future(threads.submit(call))


async def _while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await the work for a request whose body has been read. If the client leaves, cancel it."""

    async def until_client_leaves() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.create_task(work), asyncio.create_task(until_client_leaves())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


async def _refusal(request: Request, error: HTTPException) -> Response:
    """Reply with the error, after reading the body: a client that is still sending would see a broken connection."""
    if error.status_code not in (408, CLIENT_LEFT):
        with suppress(TimeoutError, ClientDisconnect, RuntimeError):  # The last is for a body that has been read.
            async with asyncio.timeout(SECONDS_TO_DISCARD):
                async for _ in request.stream():
                    pass
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)
