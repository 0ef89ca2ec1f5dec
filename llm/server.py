"""Requests to an OpenAI-compatible server: how many at once, which faults pass, and which stop the run."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, NoReturn
from urllib.parse import urlsplit

import orjson
from pydantic import AfterValidator, Field, field_validator
from pyreqwest.client import ClientBuilder
from pyreqwest.exceptions import ConnectError, ConnectTimeoutError, PyreqwestError
from pyreqwest.response import Response

from ..core import ranks
from ..core.config import OPERATIONAL, Config
from ..core.errors import RunError, UserError
from .background import Workers
from .failures import BROKEN, NO_ANSWER, PASSING_STATUSES, BadReply, RequestError, ServerError

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 120  # Seconds between the tries of a request.
CONNECT_SECONDS = 15
GIVEN_UP_IN_A_ROW = 32  # Requests that used up their retries, with no reply between them.
LARGEST_REPLY = 64 * 2**20  # Bytes.
VARIABLE_NAME = r"^[A-Z_][A-Z0-9_]*$"
WRONG_KEY = re.compile("api key (is )?not valid|(invalid|incorrect) api key", re.IGNORECASE)


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a base URL such as http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no password or query, since it is saved. Put the key in the `api_key_env` variable")
    return url


Url = Annotated[str, AfterValidator(_check_url)]


class ConnectionConfig(Config):
    url: Annotated[Url | None, OPERATIONAL] = None
    """The base URL of an OpenAI-compatible server. Without one, the model runs in this process."""
    api_key_env: Annotated[str, OPERATIONAL] = Field(default="OPENAI_API_KEY", pattern=VARIABLE_NAME)
    """The environment variable that holds the server's key, if it needs one."""
    concurrency: Annotated[int, OPERATIONAL] = Field(default=16, ge=1)
    """Requests in flight at once."""
    timeout: Annotated[float, OPERATIONAL] = Field(default=600, gt=0)
    """Seconds to wait for one reply."""
    retries: Annotated[int, OPERATIONAL] = Field(default=6, ge=0)
    """Further tries, with back-off, after a time-out, a 429 or a 5xx."""
    extra: dict[str, Any] = {}
    """More fields for each request, such as extra.reasoning_effort=low. A field set to null is left out."""

    @field_validator("extra")
    @classmethod
    def _leaves_the_request_whole(cls, extra: dict[str, Any], info: Any) -> dict[str, Any]:
        if reserved := sorted(extra.keys() & {"model", "messages", "input", "stream", "n"}):
            raise ValueError(f"cannot set `{reserved[0]}`")
        if extra and not info.data.get("url") and info.data.get("engine") != "vllm":
            raise ValueError("is sent to a server, and needs `url`")
        return extra


class ServerConfig(ConnectionConfig):
    cache: Annotated[bool, OPERATIONAL] = True
    """Keep results on disk, and reuse those of earlier runs."""


def secret_in(variable: str, key: str) -> str:
    """A server's key from the environment, or nothing. `key` is the recipe key of what has `api_key_env`."""
    secret = os.environ.get(variable, "").strip()
    if not (secret.isascii() and secret.isprintable()):
        raise UserError(f"{variable} holds characters that no key has", key=f"{key}.api_key_env")
    return secret


def client_builder(url: str, secret: str) -> ClientBuilder:
    authorization = {"Authorization": f"Bearer {secret}"} if secret else {}
    builder = ClientBuilder().default_headers({"Content-Type": "application/json"} | authorization)
    builder = builder.connect_timeout(timedelta(seconds=CONNECT_SECONDS)).follow_redirects(False)
    return builder.no_proxy() if urlsplit(url).hostname == "127.0.0.1" else builder  # Clusters often set a proxy.


class Server:
    """An HTTP client for one model at a server. `key` is the recipe key of `config`, for messages."""

    def __init__(
        self, config: ConnectionConfig, model: str, key: str, on_reply: Callable[[Response], None] = lambda _: None
    ) -> None:
        """`on_reply` sees each successful reply to a `post`, and may stop the run."""
        self._config, self._model, self._key, self._on_reply = config, model, key, on_reply
        self._url = str(config.url).rstrip("/")
        self._secret = secret_in(config.api_key_env, key)
        self._client = client_builder(self._url, self._secret).timeout(timedelta(seconds=config.timeout)).build()
        self.workers = Workers(ranks.share_of(config.concurrency))
        self.faults = 0
        """How many tries have failed in a way that a restart of the server could explain."""
        self._answered = False
        self._given_up = 0
        self._limit_field = "max_tokens"

    async def models(self, route: str = "/models") -> dict[str, dict[str, Any]]:
        """The entry of each model that the server lists, which it need not do. A wrong URL or key stops the run."""
        try:
            status, body, _ = await self._send("GET", self._url + route)
        except (ConnectError, ConnectTimeoutError) as error:
            self._unreachable(error)
        except (PyreqwestError, TimeoutError, RequestError):
            return {}
        if status == 401:
            self._stop_if_lasting(status, body, {})
        if status == 404 and not urlsplit(self._url).path:
            with suppress(PyreqwestError, TimeoutError, RequestError):
                if (await self._send("GET", f"{self._url}/v1/models"))[0] in (200, 401):
                    raise ServerError(f"should be {self._url}/v1", key=f"{self._key}.url")
        with suppress(ValueError, TypeError, KeyError):
            return {str(model["id"]): model for model in json.loads(body)["data"]}
        return {}

    async def settings(self) -> dict[str, Any]:
        """What llama.cpp's server says of itself, or nothing."""
        with suppress(PyreqwestError, TimeoutError, RequestError, ValueError, TypeError):
            return dict(json.loads((await self._send("GET", f"{self._url.removesuffix('/v1')}/props"))[1]))
        return {}

    async def get(self, route: str) -> Any:
        """The reply's JSON, or None if it has none."""
        try:
            with suppress(ValueError):
                return json.loads((await self._send("GET", self._url + route))[1])
        except (ConnectError, ConnectTimeoutError) as error:
            self._unreachable(error)
        except (PyreqwestError, TimeoutError, RequestError) as error:
            raise ServerError(f"{self._url} does not answer", key=f"{self._key}.url") from error

    async def post(self, route: str, fields: dict[str, Any], read: Callable[[Any], Any] = lambda body: body) -> Any:
        """Send a request, with retries, and return what `read` makes of the reply's JSON. A `BadReply` is retried.

        Call it from one of `workers`: a worker that waits in a back-off sends nothing else, which eases a rate limit.
        """
        fields = {name: value for name, value in (fields | self._config.extra).items() if value is not None}
        tries = 0
        while True:
            request = {self._limit_field if name == "max_tokens" else name: value for name, value in fields.items()}
            pause = FIRST_PAUSE * 2 ** min(tries, 10) * random.uniform(0.75, 1.25)
            try:
                status, body, response = await self._send(
                    "POST", self._url + route, ({"model": self._model} if self._model else {}) | request
                )
                if status == 200:
                    self._on_reply(response)
                    reply = read(self._parsed(body, route))
                    self._answered, self._given_up = True, 0
                    return reply
                if status == 400 and "max_tokens" in request and re.search("Use .max_completion_tokens", body):
                    self._limit_field = "max_completion_tokens"  # OpenAI's reasoning models.
                    continue
                self._stop_if_lasting(status, body, request)
                cause = f"HTTP {status}: {self._quoted(body)}"
                if status not in PASSING_STATUSES:
                    raise RequestError(cause)
                pause = _retry_after(response) or pause
            except (ConnectError, ConnectTimeoutError) as error:
                if not self._answered or tries == self._config.retries:
                    self._unreachable(error)
                cause = "no connection"
            except TimeoutError:
                cause = NO_ANSWER
            except PyreqwestError as error:
                cause = f"{BROKEN} ({type(error).__name__})"
            except BadReply as error:
                cause = str(error)
            self.faults += 1
            if tries == self._config.retries:
                self._give_up(cause)
            await asyncio.sleep(min(pause, LONGEST_PAUSE))
            tries += 1

    async def _send(self, method: str, url: str, body: Any = None) -> tuple[int, str, Response]:
        request, start = self._client.request(method, url), time.monotonic()
        if body:
            request = request.body_bytes(orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS))
        try:
            async with request.build_streamed() as response:
                return response.status, await _text_of(response), response
        except ConnectTimeoutError as error:  # Also raised for a server that was reached, and is slow to reply.
            if time.monotonic() - start >= self._config.timeout:
                raise TimeoutError from error
            raise

    def _parsed(self, body: str, route: str) -> Any:
        """The JSON of a reply with status 200. A gateway that has already sent that status puts its error inside."""
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError) as error:
            if not self._answered and "<html" in body.lower():
                raise ServerError(f"{self._url}{route} is a web page, and no API", key=f"{self._key}.url") from error
            raise BadReply("is not JSON") from error
        if isinstance(reply, dict) and (reply.get("error") or reply.get("object") == "error"):
            raise BadReply(f"is an error: {self._quoted(body)}")
        return reply

    def _stop_if_lasting(self, status: int, body: str, request: dict[str, Any]) -> None:
        """Stop the run at a fault that every further request would meet too."""
        key, variable, said = self._key, self._config.api_key_env, self._quoted(body)
        if status == 402 or (status == 429 and "insufficient_quota" in body):
            raise RunError(f"the account is out of credit. Add some, and run the command again: {said}", key=key)
        if status == 401 or (status == 400 and WRONG_KEY.search(body)):
            raise ServerError(
                f"the server refused the key in {variable}{'' if self._secret else ' (unset)'}", key=f"{key}.url"
            )
        if self._answered or status >= 500 or status in (408, 409, 429):
            return
        if status == 403:
            raise ServerError(f"the key in {variable} may not use {self._model}: {said}", key=key)
        if status < 400 or status in (404, 405):
            raise ServerError(
                f"{self._url} has no such route, or no model {self._model} (HTTP {status}): {said}", key=key
            )
        if re.search("unsupported|unexpected|unrecogni[sz]ed|unknown|not permitted", body, re.IGNORECASE) and (
            name := next((name for name in request if name != "messages" and re.search(rf"\b{name}\b", body)), None)
        ):
            raise ServerError(
                f"the server refuses `{name}`. Leave it out with {key}.extra.{name}=null: {said}", key=key
            )
        if re.search(r"(invalid|unknown|valid) model|model.{0,80}not (exist|found)", body, re.IGNORECASE):
            raise ServerError(f"{self._url} has no model {self._model}: {said}", key=f"{key}.model")

    def _unreachable(self, error: ConnectError | ConnectTimeoutError) -> NoReturn:
        if self._answered:
            raise RunError(f"{self._url} has stopped answering. Run the command again to go on") from error
        cause = (error.details["causes"] or [{"message": error.message}])[-1]["message"]
        raise ServerError(f"cannot connect to {self._url}: {cause}", key=f"{self._key}.url") from error

    def _give_up(self, cause: str) -> NoReturn:
        """Fail this request, or the run if too many in a row have failed."""
        self._given_up += 1
        if self._given_up >= GIVEN_UP_IN_A_ROW:
            raise RunError(f"{self._url} fails every request. Run the command again to go on. The last: {cause}")
        raise RequestError(cause)

    def _quoted(self, body: str) -> str:
        """The start of a reply's body on one line, without the API key."""
        return " ".join((body.replace(self._secret, "[key]") if self._secret else body).split())[:300]


async def _text_of(response: Response) -> str:
    """A reply's body, of which no more than LARGEST_REPLY is ever held."""
    body, reader = bytearray(), response.body_reader
    while (piece := await reader.read_chunk()) is not None:
        body += memoryview(piece)
        if len(body) > LARGEST_REPLY:
            raise RequestError(f"the server sent over {LARGEST_REPLY // 2**20} MiB in one reply")
    return body.decode(errors="replace")


def _retry_after(response: Response) -> float:
    """The seconds that the server asks for, or 0."""
    milliseconds, seconds = (response.get_header(name) or 0 for name in ("retry-after-ms", "retry-after"))
    with suppress(ValueError):
        return max(0, float(milliseconds) / 1000 or float(seconds))
    return 0
