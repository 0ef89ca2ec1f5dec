"""Requests to an OpenAI-compatible server: how many at once, which faults pass, and which stop the run."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Annotated, Any, NoReturn, TypeVar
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

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 120  # Seconds between the tries of a request.
CONNECT_SECONDS = 15
GIVEN_UP_IN_A_ROW = 32  # Requests that used up their retries, with no reply between them.
VARIABLE_NAME = r"^[A-Z_][A-Z0-9_]*$"
WRONG_KEY = re.compile("api key (is )?not valid|(invalid|incorrect) api key", re.IGNORECASE)

Result = TypeVar("Result")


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
    """Keep results on disk, and reuse those of earlier runs. A served model is known by its name alone."""


class RequestError(Exception):
    """One request failed, and others may not."""


class OutOfPatience(RunError):
    """Too many prompts in a row got no result. The advice follows `key`, which a caller may still change."""

    def __str__(self) -> str:
        advice = f"Run the command again once that is mended, or raise {self.key}.patience to go past them."
        return f"{super().__str__()}\n{advice}"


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

    def __init__(self, config: ConnectionConfig, model: str, key: str) -> None:
        self._config, self._model, self._key = config, model, key
        self._url = str(config.url).rstrip("/")
        self._secret = secret_in(config.api_key_env, key)
        self._client = client_builder(self._url, self._secret).timeout(timedelta(seconds=config.timeout)).build()
        self.workers = Workers(ranks.share_of(config.concurrency))
        self._answered = False
        self._given_up = 0
        self._limit_field = "max_tokens"

    async def models(self) -> dict[str, str]:
        """Who owns each model that the server lists, which it need not do. A wrong URL or key stops the run."""
        try:
            status, body, _ = await self._send("GET", "/models")
        except (ConnectError, ConnectTimeoutError) as error:
            self._unreachable(error)
        except (PyreqwestError, TimeoutError):
            return {}
        if status == 401:
            self._stop_if_lasting(status, body, {})
        if status == 404 and not urlsplit(self._url).path:
            with suppress(PyreqwestError, TimeoutError):
                if (await self._send("GET", "/v1/models"))[0] in (200, 401):
                    raise UserError(f"should be {self._url}/v1", key=f"{self._key}.url")
        with suppress(ValueError, TypeError, KeyError):
            return {str(model["id"]): str(model.get("owned_by")) for model in json.loads(body)["data"]}
        return {}

    async def get(self, route: str) -> Any:
        """The reply's JSON, or None if it has none."""
        try:
            with suppress(ValueError):
                return json.loads((await self._send("GET", route))[1])
        except (ConnectError, ConnectTimeoutError) as error:
            self._unreachable(error)
        except (PyreqwestError, TimeoutError) as error:
            raise UserError(f"{self._url} does not answer", key=f"{self._key}.url") from error

    async def post(self, route: str, fields: dict[str, Any]) -> Any:
        """Send a request, with retries, and return the reply's JSON.

        Call it from one of `workers`: a worker that waits in a back-off sends nothing else, which eases a rate limit.
        """
        fields = {name: value for name, value in (fields | self._config.extra).items() if value is not None}
        tries = 0
        while True:
            request = {self._limit_field if name == "max_tokens" else name: value for name, value in fields.items()}
            pause = FIRST_PAUSE * 2 ** min(tries, 10) * random.uniform(0.75, 1.25)
            try:
                status, body, response = await self._send(
                    "POST", route, ({"model": self._model} if self._model else {}) | request
                )
                if status == 200:
                    reply = json.loads(body)
                    self._answered, self._given_up = True, 0
                    return reply
                if status == 400 and "max_tokens" in request and re.search("Use .max_completion_tokens", body):
                    self._limit_field = "max_completion_tokens"  # OpenAI's reasoning models.
                    continue
                self._stop_if_lasting(status, body, request)
                cause = f"HTTP {status}: {self._quoted(body)}"
                if status < 500 and status not in (408, 409, 429):
                    raise RequestError(cause)
                pause = _retry_after(response) or pause
            except (ConnectError, ConnectTimeoutError) as error:
                if not self._answered or tries == self._config.retries:
                    self._unreachable(error)
                cause = "no connection"
            except TimeoutError:
                cause = "the server did not answer in time"
            except PyreqwestError as error:
                cause = f"the connection broke ({type(error).__name__})"
            except json.JSONDecodeError as error:
                if not self._answered and "<html" in error.doc.lower():
                    raise UserError(f"{self._url}{route} is a web page, and no API", key=f"{self._key}.url") from error
                cause = "the server's reply is not JSON"
            if tries == self._config.retries:
                self._give_up(cause)
            await asyncio.sleep(min(pause, LONGEST_PAUSE))
            tries += 1

    async def _send(self, method: str, route: str, body: Any = None) -> tuple[int, str, Response]:
        request, start = self._client.request(method, self._url + route), time.monotonic()
        if body:
            request = request.body_bytes(orjson.dumps(body, option=orjson.OPT_NON_STR_KEYS))
        try:
            response = await request.build().send()
        except ConnectTimeoutError as error:  # Also raised for a server that was reached, and is slow to reply.
            if time.monotonic() - start >= self._config.timeout:
                raise TimeoutError from error
            raise
        return response.status, await response.text(), response

    def _stop_if_lasting(self, status: int, body: str, request: dict[str, Any]) -> None:
        """Stop the run at a fault that every further request would meet too."""
        key, variable, said = self._key, self._config.api_key_env, self._quoted(body)
        if status == 402 or (status == 429 and "insufficient_quota" in body):
            raise RunError(f"the account is out of credit. Add some, and run the command again: {said}", key=key)
        if status == 401 or (status == 400 and WRONG_KEY.search(body)):
            raise UserError(
                f"the server refused the key in {variable}{'' if self._secret else ' (unset)'}", key=f"{key}.url"
            )
        if self._answered or status >= 500 or status in (408, 409, 429):
            return
        if status == 403:
            raise UserError(f"the key in {variable} may not use {self._model}: {said}", key=key)
        if status < 400 or status in (404, 405):
            raise UserError(
                f"{self._url} has no such route, or no model {self._model} (HTTP {status}): {said}", key=key
            )
        if re.search("unsupported|unexpected|unrecogni[sz]ed|unknown|not permitted", body, re.IGNORECASE) and (
            name := next((name for name in request if name != "messages" and re.search(rf"\b{name}\b", body)), None)
        ):
            raise UserError(f"the server refuses `{name}`. Leave it out with {key}.extra.{name}=null: {said}", key=key)
        if re.search(r"(invalid|unknown|valid) model|model.{0,80}not (exist|found)", body, re.IGNORECASE):
            raise UserError(f"{self._url} has no model {self._model}: {said}", key=f"{key}.model")

    def _unreachable(self, error: ConnectError | ConnectTimeoutError) -> NoReturn:
        if self._answered:
            raise RunError(f"{self._url} has stopped answering. Run the command again to go on") from error
        cause = (error.details["causes"] or [{"message": error.message}])[-1]["message"]
        raise UserError(f"cannot connect to {self._url}: {cause}", key=f"{self._key}.url") from error

    def _give_up(self, cause: str) -> NoReturn:
        """Fail this request, or the run if too many in a row have failed."""
        self._given_up += 1
        if self._given_up >= GIVEN_UP_IN_A_ROW:
            raise RunError(f"{self._url} fails every request. Run the command again to go on. The last: {cause}")
        raise RequestError(cause)

    def _quoted(self, body: str) -> str:
        """The start of a reply's body on one line, without the API key."""
        return " ".join((body.replace(self._secret, "[key]") if self._secret else body).split())[:300]


def unless_failing(
    results: Generator[Result],
    errors_of: Callable[[Result], Sequence[str | None]],
    patience: int,
    key: str,
    forget: Callable[[], None] = lambda: None,
) -> Iterator[Result]:
    """Each prompt's result. One whose parts have all failed is held back until a later one shows that work goes on.

    When `patience` in a row have, the run stops without saving them, and a rerun tries them again. `forget` is called
    then, and also if no prompt had a result.
    """
    held: list[Result] = []
    went_on = False
    for result in results:
        held.append(result)
        if not ((errors := errors_of(result)) and all(errors)):
            yield from held
            held, went_on = [], True
        elif len(held) >= patience:
            results.close()  # Or the prompts at work would go on being paid for.
            forget()
            raise OutOfPatience(f"{patience} prompts in a row got no result. The last: {errors[0]}", key=key)
    if not went_on:
        forget()
    yield from held


def _retry_after(response: Response) -> float:
    """The seconds that the server asks for, or 0."""
    milliseconds, seconds = (response.get_header(name) or 0 for name in ("retry-after-ms", "retry-after"))
    with suppress(ValueError):
        return max(0, float(milliseconds) / 1000 or float(seconds))
    return 0
