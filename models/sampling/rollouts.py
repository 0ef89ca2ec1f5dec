"""Responses from the policy in training, with log-probabilities from the trainer's own forward pass."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from ..batching import infer
from ..chat.template import ChatTemplate
from ..loading.reference import Reference
from ..passes import TokenGroup, token_logprobs
from .generation import SamplingConfig, sample_in_batches
from .sampler import Sampler

# [1 or more, tokens] for each response: its log-probabilities, and then whatever else is wanted of the same pass.
Forward = Callable[[nn.Module, Sequence[TokenGroup]], list[Tensor]]


class RolloutSource(Protocol):
    def sample(self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig) -> list[list[Tensor]]:
        """The ids of `sampling.n` responses to each prompt, from the current weights, each through its stop token.

        Every rank calls this at the same time with its own prompts, which may be none.
        """
        ...


@dataclass(frozen=True)
class OwnSampler:
    """Samples from the weights in training."""

    model: nn.Module
    stop_ids: Collection[int]

    def sample(self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig) -> list[list[Tensor]]:
        requests = [sampling.request(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        return sample_in_batches(Sampler(self.model, self.stop_ids), requests, sampling.cache_tokens)


@dataclass(frozen=True)
class Rollout:
    """The tensors are [tokens], but for `others`: [what else the forward pass gave, tokens]."""

    ids: Tensor
    text: str
    finished: bool
    log_pi: Tensor
    log_ref: Tensor
    others: Tensor

    @property
    def kl(self) -> float:
        """log π/π_ref of the whole response, whose mean over samples is the KL divergence."""
        return float((self.log_pi - self.log_ref).sum())


@dataclass(frozen=True)
class RolloutMaker:
    source: RolloutSource
    model: nn.Module
    reference: Reference
    chat: ChatTemplate
    sampling: SamplingConfig
    token_budget: int

    def __call__(
        self, prompts: Sequence[Tensor], seeds: Sequence[int], forward: Forward | None = None
    ) -> list[list[Rollout]]:
        """A source's own log-probabilities drift from those of a forward pass, and the first ratio must be 1."""

        def logprobs(model: nn.Module, groups: Sequence[TokenGroup]) -> list[Tensor]:
            return [own[None] for own in token_logprobs(model, groups, self.sampling.temperature or 1)]

        sampled = self.source.sample(prompts, seeds, self.sampling)
        tokens = [TokenGroup(prompt, responses) for prompt, responses in zip(prompts, sampled, strict=True)]
        policy = infer(self.model, tokens, forward or logprobs, self.token_budget)
        with self.reference.model() as model:
            reference = infer(model, tokens, logprobs, self.token_budget)
        return [
            [
                Rollout(ids, *self.chat.decode(ids), ours[0], theirs[0], ours[1:])
                for ids, ours, theirs in zip(*own, strict=True)
            ]
            for own in zip(sampled, policy, reference, strict=True)
        ]
