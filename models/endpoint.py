"""Chat completions from an OpenAI-compatible server."""

import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from ..data.config import OPERATIONAL, Config
from ..data.errors import RunError, UserError


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("must be a base URL such as http://localhost:8000/v1")
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no password or query, since it is saved. Put the key in the `api_key_env` variable")
    return url


class EndpointConfig(Config):
    url: Annotated[Annotated[str, AfterValidator(_check_url)] | None, OPERATIONAL] = None
    """The base URL of an OpenAI-compatible server. Without one, the model runs in this process."""
    api_key_env: Annotated[str, OPERATIONAL] = Field(default="OPENAI_API_KEY", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds the server's key, if it needs one."""
    concurrency: Annotated[int, OPERATIONAL] = Field(default=16, ge=1)
    """Requests in flight at once."""
    timeout: Annotated[float, OPERATIONAL] = Field(default=600, gt=0)
    """Seconds to wait for one reply."""
    retries: Annotated[int, OPERATIONAL] = Field(default=4, ge=0)
    """Further tries, with back-off, after a time-out, a 429 or a 5xx."""


@dataclass(frozen=True)
class Completion:
    """A model's text, or the reason why there is none."""

    text: str = ""
    finished: bool = False
    error: str | None = None


class Endpoint:
    def __init__(self, config: EndpointConfig, model: str, key: str) -> None:
        """`key` is the recipe key of `config`, for messages."""
        import openai

        self._config, self._model, self._key = config, model, key
        self._secret = os.environ.get(config.api_key_env, "").strip()
        self._answered = False
        self._client = openai.OpenAI(
            base_url=config.url, api_key=self._secret or "none", timeout=config.timeout, max_retries=config.retries
        )

    def check(self) -> None:
        """Stop now if nothing listens at the URL, or the key is refused. A server need not list its models."""
        import openai

        with suppress(openai.APIError, ValueError), self._stopping_for_good():
            self._client.with_options(max_retries=1).get("/models", cast_to=object)

    def complete(self, requests: Sequence[dict[str, Any]]) -> list[Completion]:
        """A completion for each request's fields, in order. A wrong URL, key or model name stops the run."""
        pool = ThreadPoolExecutor(self._config.concurrency)
        try:
            return list(pool.map(self._complete, requests))
        finally:
            pool.shutdown(cancel_futures=True)

    def _complete(self, request: dict[str, Any]) -> Completion:
        import openai

        try:
            with self._stopping_for_good():
                reply = self._client.chat.completions.create(model=self._model, **request)
        except openai.PermissionDeniedError as error:
            raise UserError(f"{self._key}: the key in {self._config.api_key_env} may not use {self._model}") from error
        except openai.NotFoundError as error:
            raise UserError(f"{self._key}: {self._config.url} has no chat route, or no model {self._model}") from error
        except openai.APITimeoutError:
            return Completion(error="the server did not answer in time")
        except openai.APIError as error:
            message = error.message.replace(self._secret, "[key]") if self._secret else error.message
            return Completion(error=message[:300])
        except ValueError:
            return Completion(error="the server's reply is not JSON")
        self._answered = True
        choice = next(iter(getattr(reply, "choices", None) or ()), None)
        if choice is None or choice.message is None:
            return Completion(error="the server's reply holds no message")
        return Completion(choice.message.content or "", choice.finish_reason not in ("length", "content_filter"))

    @contextmanager
    def _stopping_for_good(self) -> Generator[None]:
        """Faults that every further request would meet too."""
        import openai

        try:
            yield
        except openai.AuthenticationError as error:
            raise UserError(f"{self._key}.url: the server refused the key in {self._config.api_key_env}") from error
        except openai.APITimeoutError:
            raise
        except openai.APIConnectionError as error:
            if self._answered:
                raise RunError(f"{self._config.url} has stopped answering. Run the command again to go on") from error
            raise UserError(f"{self._key}.url: cannot connect to {self._config.url}") from error
