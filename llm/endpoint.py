"""Chat completions from an OpenAI-compatible server, each paid for once."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Self
from weakref import WeakValueDictionary

from pydantic import Field, model_validator

from ..core.caching.cache import ReplyCache, cache_key
from ..core.config import OPERATIONAL
from ..core.context import current_context
from ..core.errors import RunError, UserError
from ..core.run_folder import RunFolder
from .background import result_of, together
from .failures import RequestError, ServerError, may_pass
from .listing import KnownModel, Listing, WeightsWatch, other_weights
from .replies import ChatReply, read_reply, words_if_cut
from .server import Server, ServerConfig
from .spending import Meter, SpendingConfig, rough_tokens

log = logging.getLogger(__name__)

# What turns off the sampling defaults that a server takes from the model or has itself, by the owner that it lists.
# Hosted services refuse these fields.
NEUTRAL_SAMPLING = {
    "vllm": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "sglang": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
    "llamacpp": {"top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0},
}
NAME_PROBE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}
PROBE_MESSAGES = [{"role": "user", "content": "Reply with the one word OK."}]


class EndpointConfig(SpendingConfig, ServerConfig):
    patience: Annotated[int, OPERATIONAL] = Field(default=20, ge=1)
    """Stop, to be resumed, when this many prompts in a row get no result."""
    same_weights: Annotated[bool, OPERATIONAL] = False
    """The server has the weights that it last had under this name, although it lists another path."""
    allow_cut_prompts: Annotated[bool, OPERATIONAL] = False
    """Go on when the server counts too few tokens to have read the whole prompt."""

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


@dataclass(frozen=True)
class ServedCompletion(Completion):
    first_tokens: dict[str, float] = field(default_factory=dict)
    """As in `ChatReply`."""


def before_sampling(check: Callable[[bool], None]) -> None:
    """Have a check that costs a call run before a policy samples, so that no sampling is lost to what it finds.

    A job that samples nothing meets the same fault at its first request, and one that the cache answers never does.
    In training, `check` runs at once. It is told whether the samples repeat earlier ones, and so may need no server.
    """
    waiting = current_context().before_sampling
    if waiting is None:
        check(False)
    else:
        waiting.append(check)


def run_waiting_checks(is_repeat: bool = False) -> None:
    waiting = current_context().before_sampling
    while waiting:
        waiting.pop(0)(is_repeat)


class Endpoint:
    """One model at a server, with its cache and its meter. `key` is the recipe key of `config`, for messages."""

    def __init__(
        self,
        config: EndpointConfig,
        model: str,
        key: str,
        prepare: Callable[[], Awaitable[None]] | None = None,
        vet: Callable[[ChatReply], None] = lambda _: None,
        listing: Listing | None = None,
    ) -> None:
        """`prepare` is called before each request that the cache cannot answer, and may bring the server up.

        `vet` raises a `RequestError` for a reply that is not to be kept. `listing` is for a server that is not yet up.
        """
        self._config, self._model, self._key, self._prepare, self._vet = config, model, key, prepare, vet
        self._server = Server(config, model, key)
        self._cache = ReplyCache(config.cache)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._watch = WeightsWatch(self._server, model, key)
        self._listing, self._identifying = listing, asyncio.Lock()
        self._name_in_keys: str | list[str] = model
        self.meter = Meter(config, key)

    def check(self) -> None:
        """Stop now if the URL, the key or the model's name is wrong.

        In a job that the cache may answer whole, a server that is down is left to `probe` or to the first request.
        """
        try:
            listed = result_of(self._server.models())
        except ServerError as error:
            if current_context().before_sampling is None or self._cache.is_empty():
                raise
            log.warning("%s. Going on as far as the cache has its replies.", error)
            return
        if not listed or self._model in listed:
            return
        # It may be an alias, or the server may answer to any name.
        names = ", ".join(list(listed)[:10])
        try:
            result_of(self._server.post("/chat/completions", NAME_PROBE))
        except (RequestError, UserError) as error:
            raise ServerError(
                f"the server lists {names}, and no {self._model}. {error}", key=f"{self._key}.model"
            ) from error
        log.warning("%s.model: the server answers to %s, although it lists only %s.", self._key, self._model, names)

    def probe(self, request: dict[str, Any], may_be_down: bool) -> None:
        """Stop now if the server refuses this request's fields. It is sent once, and the cache remembers a success."""
        passed = cache_key("probe", self._config.url, self._model, request, self._config.extra)
        if self._cache.get(passed):
            if not may_be_down:
                result_of(self._server.models())
            return

        async def send() -> None:
            neutral = NEUTRAL_SAMPLING.get((await self._watch.listing()).owner, {})
            await self._server.post("/chat/completions", neutral | request, read_reply)

        try:
            result_of(send())
        except RequestError as error:
            if not may_pass(str(error)):
                raise ServerError(f"the server refuses even a short question: {error}", key=self._key) from error
            log.warning("%s: a short question has failed: %s", self._key, error)
        else:
            self._cache.put(passed, True)

    async def listing(self) -> Listing:
        """What the server says that it serves, or last said if it is down."""
        if self._listing is None:
            async with self._identifying:
                if self._listing is None:
                    known = KnownModel(self._cache, self._model, str(self._config.url))
                    listing = await known.identify(self._watch, self._config.same_weights)
                    self._name_in_keys = known.name_in_keys(listing)
                    self._watch.weights, self._listing = listing.weights, listing
        return self._listing

    def hold_run_to_weights(self, run: RunFolder) -> None:
        """Stop if the run has results from other weights under this name. Call it before saving any."""
        if self._listing and (now := self._listing.weights):
            before = run.served_weights(self._model, now)
            if before != now and not self._config.same_weights:
                raise other_weights(self._model, before, now, self._key)

    async def complete(self, requests: Sequence[dict[str, Any]], attempt: int = 0) -> list[ServedCompletion]:
        """A completion for each request's fields, in order. Each `attempt` at a request has a reply of its own."""
        calls = (partial(self._complete, request, attempt) for request in requests)
        return await together(map(self._server.workers.submit, calls))

    async def _complete(self, request: dict[str, Any], attempt: int) -> ServedCompletion:
        await self.listing()
        key = cache_key(self._name_in_keys, request, self._config.extra, attempt)
        turn = self._turns.setdefault(key, asyncio.Lock())  # An equal request that is in flight answers this one too.
        async with turn:
            if saved := self._cache.get(key):
                self.meter.cached += 1
                return ServedCompletion(**saved, key=key)
            return await self._fetch(key, request)

    async def _fetch(self, key: str, request: dict[str, Any]) -> ServedCompletion:
        if self._prepare:
            await self._prepare()
        neutral = NEUTRAL_SAMPLING.get((await self._watch.listing(self._config.same_weights)).owner, {})
        prompt_tokens = rough_tokens(request["messages"])

        def read(body: Any) -> ChatReply:
            reply = read_reply(body)
            written = reply.completion_tokens or rough_tokens(reply.reasoning + reply.text)
            self.meter.usage.add(reply.prompt_tokens or prompt_tokens, written)
            self._stop_if_cut(request, reply)
            self._vet(reply)
            return reply

        async with self.meter.reserving(prompt_tokens + request["max_tokens"]):
            try:
                reply = await self._server.post("/chat/completions", neutral | request, read)
            except RequestError as error:
                return ServedCompletion(error=str(error))
            await self._watch.listing(self._config.same_weights)  # A restarted server may have answered.
            saved: dict[str, Any] = {"text": reply.text, "finished": reply.finished}
            if reply.reasoning:
                saved["reasoning"] = reply.reasoning
            if request.get("logprobs"):
                saved["first_tokens"] = reply.first_tokens
            self._cache.put(key, saved)
            return ServedCompletion(**saved, key=key)

    def _stop_if_cut(self, request: dict[str, Any], reply: ChatReply) -> None:
        if self._config.allow_cut_prompts or self._config.extra.get("truncate_prompt_tokens"):
            return
        if words := words_if_cut(request["messages"], reply):
            raise RunError(
                f"the server has cut a prompt: it counts {reply.prompt_tokens:,} tokens for {words:,} words. Give it a "
                f"longer window (for Ollama, OLLAMA_CONTEXT_LENGTH), or set {self._key}.allow_cut_prompts=true",
                key=f"{self._key}.url",
            )
