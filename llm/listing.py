"""What a server tells of the model behind a name: which program serves it, and from which weights."""

import asyncio
import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..core.caching.cache import ReplyCache, cache_key
from ..core.errors import RunError
from .failures import ServerError
from .server import Server

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 60


@dataclass(frozen=True)
class Listing:
    owner: str = ""
    """`owned_by`, in which vLLM, SGLang and llama.cpp name themselves. It is empty if the server lists nothing."""
    weights: str = ""
    """What tells the weights from others, such as their path. Most hosted services tell nothing."""


async def read_listing(server: Server, model: str, route: str = "/models") -> Listing:
    entries = await server.models(route)
    entry = entries.get(model) or next(iter(entries.values()), {})
    owner = str(entry.get("owned_by")) if entry else ""
    weights: list[Any] = []
    if owner == "llamacpp":  # It answers to any name.
        meta, settings = entry.get("meta"), await server.settings()
        size = meta.get("size") if isinstance(meta, dict) else None
        weights = [settings.get("model_path"), size and f"{size} bytes"]
    elif owner == "library" and model in entries:  # Ollama, whose `created` is when the model was last changed.
        weights = [entry.get("created") and f"the version of time {entry['created']}"]
    elif model in entries:  # An adapter's parent has a root of its own.
        weights = [entry.get("root"), entries.get(str(entry.get("parent")), {}).get("root")]
    return Listing(owner, ", ".join(map(str, filter(None, weights))))


class WeightsWatch:
    """Stops the run if a server comes back with other weights. `key` is the recipe key of the server's settings."""

    def __init__(self, server: Server, model: str, key: str, route: str = "/models") -> None:
        self._server, self._model, self._key, self._route = server, model, key, route
        self.weights = ""
        """Those that the run has worked with so far."""
        self._listing: Listing | None = None
        self._looked, self._faults = 0.0, 0
        self._turn = asyncio.Lock()

    async def listing(self, any_weights: bool = False) -> Listing:
        """What the server lists. It is asked again after a request has met a fault, and once a minute."""
        if self._is_stale():
            async with self._turn:
                if self._is_stale():
                    await self._look()
        assert self._listing is not None
        self.weights = self.weights or self._listing.weights
        if self._listing.weights not in ("", self.weights) and not any_weights:
            raise other_weights(self._model, self.weights, self._listing.weights, self._key)
        return self._listing

    def _is_stale(self) -> bool:
        if self._listing is None:
            return True
        is_old = time.monotonic() - self._looked > SECONDS_BETWEEN_LOOKS
        return bool(self.weights) and (is_old or self._faults != self._server.faults)

    async def _look(self) -> None:
        faults = self._server.faults
        try:
            listing = await read_listing(self._server, self._model, self._route)
        except RunError:  # It has gone for now. The requests wait for it, and their faults bring another look.
            if self._listing is None:
                raise
            listing = self._listing
        self._listing = listing if listing.owner or self._listing is None else self._listing
        self._looked, self._faults = time.monotonic(), faults


def other_weights(model: str, before: str, now: str, key: str) -> RunError:
    advice = f"Serve the earlier ones, or choose a new `out`. If they have only moved, set {key}.same_weights=true"
    return RunError(f"this run began with {before} as {model}, and the server now has {now}. {advice}", key=key)


class KnownModel:
    """The listings that the cache has seen under a model's name, by which it keeps the replies of other weights apart.

    The weights that it saw first have the replies that are stored by the name alone.
    """

    def __init__(self, cache: ReplyCache, model: str, url: str) -> None:
        self._cache, self._model = cache, model
        self._first = cache_key("first weights", model)
        self._latest_here, self._latest = cache_key("latest listing", model, url), cache_key("latest listing", model)

    async def identify(self, watch: WeightsWatch, same_weights: bool) -> Listing:
        """The server's listing, or the one that was last seen if it gives none."""
        here = Listing(**self._cache.get(self._latest_here) or {})
        latest = here if here.owner else Listing(**self._cache.get(self._latest) or {})
        try:
            listing = await watch.listing()
        except ServerError:  # The first request that the cache cannot answer will meet it again.
            return latest
        if not listing.owner:
            return here
        if same_weights:
            listing = replace(listing, weights=latest.weights or listing.weights)
        if latest.weights and listing.weights not in ("", latest.weights):
            advice = "If they have only moved, set same_weights=true beside `url`"
            message = "%s was %s, and is now %s, whose replies are cached apart. %s."
            log.warning(message, self._model, latest.weights, listing.weights, advice)
        if listing.weights:
            self._cache.put(self._first, listing.weights)
        for key in (self._latest_here, self._latest):
            self._cache.replace(key, asdict(listing))
        return listing

    def name_in_keys(self, listing: Listing) -> str | list[str]:
        is_first = not listing.weights or self._cache.get(self._first) == listing.weights
        return self._model if is_first else [self._model, listing.weights]
