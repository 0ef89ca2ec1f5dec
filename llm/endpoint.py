"""Chat completions from an OpenAI-compatible server, each paid for once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import Field, model_validator

from ..core.caching.cache import ReplyCache, cache_key
from ..core.config import OPERATIONAL
from ..core.errors import UserError
from ..data.turns import reasoning_field
from .background import result_of, together
from .server import RequestError, Server, ServerConfig
from .spending import Meter, SpendingConfig, rough_tokens

log = logging.getLogger(__name__)

# What turns off the sampling defaults that a server takes from the model or has itself, by the owner that it lists.
# Hosted services refuse these fields.
NEUTRAL_SAMPLING = {
    "vllm": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "sglang": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "llamacpp": {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0},
}
ENDED_EARLY = ("length", "content_filter", "model_length")
PROBE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}


class EndpointConfig(SpendingConfig, ServerConfig):
    patience: Annotated[int, OPERATIONAL] = Field(default=20, ge=1)
    """Stop, to be resumed, when this many prompts in a row get no result."""

    @model_validator(mode="after")
    def _a_pause_loses_nothing(self) -> Self:
        if self.token_budget and not self.cache:
            raise ValueError("`token_budget` needs `cache`, which keeps what was paid for before a pause")
        return self


@dataclass(frozen=True)
class Completion:
    """A model's text, or the reason why there is none."""

    text: str = ""
    finished: bool = False
    error: str | None = None
    key: str = ""
    """Its place in the cache."""
    reasoning: str = ""
    """What a server sent in a field of its own. Other reasoning is in the text."""


class Endpoint:
    """One model at a server, with its cache and its meter. `key` is the recipe key of `config`, for messages."""

    def __init__(
        self, config: EndpointConfig, model: str, key: str, start: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """`start` brings the server up. It is called for each request that the cache cannot answer."""
        self._config, self._model, self._key, self._start = config, model, key, start
        self._server = Server(config, model, key)
        self._cache = ReplyCache(config.cache)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._neutral: dict[str, Any] | None = None
        self._listing = asyncio.Lock()
        self.meter = Meter(config, key)

    def check(self) -> None:
        """Stop now if the URL, the key or the model's name is wrong."""
        listed = result_of(self._server.models())
        if not listed or self._model in listed:
            return
        # It may be an alias, or the server may answer to any name.
        names = ", ".join(list(listed)[:10])
        try:
            result_of(self._server.post("/chat/completions", PROBE))
        except (RequestError, UserError) as error:
            raise UserError(
                f"the server lists {names}, and no {self._model}. {error}", key=f"{self._key}.model"
            ) from error
        log.warning("%s.model: the server answers to %s, although it lists only %s.", self._key, self._model, names)

    async def complete(self, requests: Sequence[dict[str, Any]], attempt: int = 0) -> list[Completion]:
        """A completion for each request's fields, in order. Each `attempt` at a request has a reply of its own."""
        calls = (partial(self._complete, request, attempt) for request in requests)
        return await together(map(self._server.workers.submit, calls))

    async def _complete(self, request: dict[str, Any], attempt: int) -> Completion:
        key = cache_key(self._model, request, self._config.extra, attempt)
        turn = self._turns.setdefault(key, asyncio.Lock())  # An equal request that is in flight answers this one too.
        async with turn:
            if saved := self._cache.get(key):
                self.meter.cached += 1
                return Completion(**saved, key=key)
            return await self._fetch(key, request)

    async def _fetch(self, key: str, request: dict[str, Any]) -> Completion:
        if self._start:
            await self._start()
        neutral, prompt_tokens = await self._neutral_sampling(), rough_tokens(request["messages"])
        async with self.meter.reserving(prompt_tokens + request["max_tokens"]):
            try:
                reply = await self._server.post("/chat/completions", neutral | request)
                completion = _completion(reply)
            except RequestError as error:
                return Completion(error=str(error))
            usage = reply.get("usage") or {}
            self.meter.usage.add(
                usage.get("prompt_tokens") or prompt_tokens,
                usage.get("completion_tokens") or rough_tokens(completion.reasoning + completion.text),
            )
            reasoning = {"reasoning": completion.reasoning} if completion.reasoning else {}
            self._cache.put(key, {"text": completion.text, "finished": completion.finished} | reasoning)
            return replace(completion, key=key)

    async def _neutral_sampling(self) -> dict[str, Any]:
        """The fields of NEUTRAL_SAMPLING for this server, which is asked once what it is."""
        if self._neutral is None:
            async with self._listing:
                if self._neutral is None:
                    owners = await self._server.models()
                    self._neutral = NEUTRAL_SAMPLING.get(owners.get(self._model) or next(iter(owners.values()), ""), {})
        return self._neutral


def _text_in(content: str | list[dict[str, Any]], kind: str = "text") -> str:
    """The text in a content's parts of one kind. Mistral's `thinking` parts hold parts of their own."""
    if isinstance(content, str):
        return content if kind == "text" else ""
    return "".join(_text_in(part.get(kind) or "") for part in content if part["type"] == kind)


def _completion(reply: Any) -> Completion:
    """Read a server's reply, whose reasoning may be in a field or among the parts of its content."""
    try:
        choice = reply["choices"][0]
        content, reason = choice["message"].get("content") or "", choice.get("finish_reason")
        thoughts = reasoning_field(choice["message"]) or _text_in(content, "thinking")
        # JSON can hold half of a surrogate pair, which no file can.
        text, reasoning = (value.encode(errors="replace").decode() for value in (_text_in(content), thoughts))
    except (LookupError, TypeError, AttributeError) as error:
        raise RequestError("the server's reply holds no message") from error
    if reason in ("abort", "error"):
        raise RequestError(f"the server ended the reply with `{reason}`")
    return Completion(text, reason not in ENDED_EARLY, reasoning=reasoning)
