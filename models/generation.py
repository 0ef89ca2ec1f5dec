"""The `sampling` key, seeds, and batches that fit the sampler's cache."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator
from torch import Tensor

from ..data.config import OPERATIONAL, Config
from ..data.records import digest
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


class OnPolicySampling(SamplingConfig):
    method: ClassVar[str]

    @model_validator(mode="after")
    def _on_policy(self) -> Self:
        if self.top_p < 1 or self.temperature == 0:
            raise ValueError(
                f"{self.method} must sample from the distribution that it scores: top_p 1, and a temperature above 0"
            )
        return self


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
