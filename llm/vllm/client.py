"""Requests to vLLM's own routes. Prompts and responses are token ids, so that nothing is tokenised twice."""

from collections.abc import Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import orjson
import torch
from pyreqwest.exceptions import PyreqwestError

from ...models.sampling.rollouts import Drawn
from ...models.sampling.sampler import SampleRequest
from ..background import in_background
from ..endpoint import NEUTRAL_SAMPLING
from ..server import client_builder

SECONDS_FOR_A_LOOK = 30


class EngineError(Exception):
    """A request has failed. `status` is None if there was no reply."""

    def __init__(self, url: str, cause: str, status: int | None = None) -> None:
        super().__init__(url, cause, status)
        self.url, self.cause, self.status = url, cause, status

    def __str__(self) -> str:
        return f"vLLM at {self.url} {self.cause}"


class VllmClient:
    def __init__(self, url: str, secret: str = "", timeout: float | None = None, seeded: bool = True) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self._secret, self._timeout, self._seeded = secret, timeout, seeded
        # vLLM closes a connection that has been idle for seconds, and a request that met this would look like a death.
        self._client = client_builder(url, secret).pool_max_idle_per_host(0).build()

    async def call(self, method: str, route: str, body: Any = None, timeout: float | None = None) -> Any:
        """The reply's JSON, or None if it has none."""
        request = self._client.request(method, self.url + route)
        if body is not None:
            request = request.body_bytes(orjson.dumps(body))
        if seconds := timeout or self._timeout:
            request = request.timeout(timedelta(seconds=seconds))
        try:
            response = await request.build().send()
            text = await response.text()
        except (PyreqwestError, TimeoutError) as error:
            raise EngineError(self.url, f"does not answer {route} ({type(error).__name__})") from error
        if response.status != 200:
            said = " ".join((text.replace(self._secret, "[key]") if self._secret else text).split())
            raise EngineError(self.url, f"answers {route} with HTTP {response.status}: {said:.300}", response.status)
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(text)

    def get(self, route: str) -> Any:
        return in_background(self.call("GET", route, timeout=SECONDS_FOR_A_LOOK)).result()

    def status_of(self, route: str) -> int | None:
        """The status of a GET. A route that takes only POST gives 405, and one that does not exist 404."""
        try:
            self.get(route)
        except EngineError as error:
            return error.status
        return 200

    def models(self) -> dict[str, dict[str, Any]]:
        """What it says of each model and adapter that it serves, by their names."""
        try:
            return {model["id"]: model for model in self.get("/v1/models")["data"]}
        except (LookupError, TypeError) as error:
            raise EngineError(self.url, "lists no models", 200) from error

    async def generate(
        self, model: str, request: SampleRequest, stop_ids: Collection[int], logprobs: bool = True
    ) -> list[Drawn]:
        """Sample one prompt. Each response goes through its stop token."""
        fields = NEUTRAL_SAMPLING["vllm"] | {
            "model": model,
            "prompt": request.prompt.tolist(),
            "n": request.n if request.temperature else 1,  # It refuses several greedy ones.
            "max_tokens": request.max_new_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "seed": request.seed if self._seeded else None,
            "stop_token_ids": sorted(stop_ids),
            "ignore_eos": True,  # Ours are the only stop tokens.
            "logprobs": 0 if logprobs else None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = await self.call("POST", "/v1/completions", fields)
        try:
            choices = sorted(reply["choices"], key=lambda choice: choice["index"])
            drawn = [self._drawn(choice, logprobs) for choice in choices]
        except (LookupError, TypeError, ValueError) as error:
            raise EngineError(self.url, "gives no token ids or no log-probabilities", 200) from error
        for response in drawn:
            if len(response.ids) < request.max_new_tokens and not set(response.ids[-1:].tolist()) & set(stop_ids):
                cause = f"has ended a response after {len(response.ids)} tokens, without a stop token"
                raise EngineError(self.url, cause, 200)
        if len(drawn) != fields["n"]:
            raise EngineError(self.url, f"gives {len(drawn)} responses in place of {fields['n']}", 200)
        return drawn if request.temperature else drawn * request.n

    def _drawn(self, choice: dict[str, Any], logprobs: bool) -> Drawn:
        # This is the thread of all requests. While ZeRO-3 loads a model, the default device is the GPU there too.
        ids = torch.tensor(choice["token_ids"], dtype=torch.long, device="cpu")
        values = choice["logprobs"]["token_logprobs"] if logprobs else []
        if logprobs and len(values) != len(ids):
            raise ValueError
        return Drawn(ids, torch.tensor(values, dtype=torch.float32, device="cpu"), self.url)
