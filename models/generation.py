"""Sampling text for prompts, in this process or from a server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import Field, model_validator
from torch import Tensor

from ..data.config import OPERATIONAL, Config
from ..data.errors import RunError
from ..data.messages import openai_messages
from ..data.records import Group, digest
from .chat import Chat
from .endpoint import Endpoint, EndpointConfig
from .loading import load_policy
from .sampler import Sampler, SampleRequest


class SamplingConfig(Config):
    n: int = Field(default=1, ge=1)
    """Responses for each prompt."""
    temperature: float = Field(default=1.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that together have this probability."""
    max_new_tokens: int = Field(default=1024, ge=1)
    """A response is cut off after this many tokens."""
    cache_tokens: Annotated[int, OPERATIONAL] = Field(default=16_384, ge=1)
    """Prompts are decoded side by side until they and their longest possible responses have this many tokens."""

    def request(self, prompt: Tensor, seed: int) -> SampleRequest:
        return SampleRequest(prompt, self.n, self.max_new_tokens, self.temperature, self.top_p, seed)


class ServedSamplingConfig(EndpointConfig, SamplingConfig):
    model: str | None = None
    """The name by which the server at `url` knows the policy."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("`url` and `model` go together")
        return self


@dataclass(frozen=True)
class Sample:
    text: str
    finished: bool
    truncated: bool = False  # Whether its prompt was.


def derived_seed(*parts: Any) -> int:
    """A seed that depends on these values alone. It fits the 32 bits that servers allow."""
    return int(digest(parts), 16) % 2**31


def cache_batches(sizes: Sequence[int], budget: int) -> Iterator[slice]:
    """Runs of consecutive requests whose tokens fit the cache together."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > budget:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


def sample_in_batches(sampler: Sampler, requests: Sequence[SampleRequest], budget: int) -> list[list[Tensor]]:
    sizes = [len(request.prompt) + request.n * request.max_new_tokens for request in requests]
    return [responses for batch in cache_batches(sizes, budget) for responses in sampler.sample(requests[batch])]


class LocalPolicy:
    """Its weights load when it first samples, which a resumed run may never need."""

    def __init__(self, chat: Chat, sampling: SamplingConfig, seed: int) -> None:
        self._chat, self._sampling, self._seed = chat, sampling, seed

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(load_policy(self._chat.name), self._chat.stop_ids)

    def sample(self, groups: Sequence[Group]) -> list[list[Sample]]:
        prompts = [self._chat.for_sampling(group, self._sampling.max_new_tokens) for group in groups]
        requests = [
            self._sampling.request(tokens.prompt, derived_seed(self._seed, group.prompt_key()))
            for group, tokens in zip(groups, prompts, strict=True)
        ]
        sampled = sample_in_batches(self._sampler, requests, self._sampling.cache_tokens)
        return [
            [Sample(*self._chat.decode(response), tokens.truncated) for response in responses]
            for tokens, responses in zip(prompts, sampled, strict=True)
        ]


class ServedPolicy:
    def __init__(self, sampling: ServedSamplingConfig, template_kwargs: dict[str, Any], seed: int) -> None:
        self._sampling, self._seed = sampling, seed
        self._extra = {"extra_body": {"chat_template_kwargs": template_kwargs}} if template_kwargs else {}
        self._endpoint = Endpoint(sampling, str(sampling.model), "sampling")

    def sample(self, groups: Sequence[Group]) -> list[list[Sample]]:
        sampling = self._sampling
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "max_tokens": sampling.max_new_tokens}
        # One request for each sample, since some servers ignore `n`.
        requests = [
            {"messages": openai_messages(group.prompt), "seed": derived_seed(self._seed, group.prompt_key(), index)}
            | fields
            | self._extra
            | ({"tools": group.tools, "tool_choice": "none"} if group.tools else {})
            for group in groups
            for index in range(sampling.n)
        ]
        completions = self._endpoint.complete(requests)
        for index, completion in enumerate(completions):
            if completion.error:
                raise RunError(f"sampling.url: row {groups[index // sampling.n].id}: {completion.error}")
        samples = [Sample(completion.text, completion.finished) for completion in completions]
        return [samples[start : start + sampling.n] for start in range(0, len(samples), sampling.n)]
