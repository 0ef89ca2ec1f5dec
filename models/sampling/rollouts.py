"""Responses from the policy in training, with log-probabilities from the trainer's own forward pass."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from ...data.turns import Response
from ..batching import infer
from ..chat.skeleton import Tools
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
    """The tensors are [tokens], and `others` is [what else the forward pass gave, tokens].

    Those of a pass that was not asked for are empty.
    """

    ids: Tensor
    text: Response
    finished: bool
    log_pi: Tensor
    log_ref: Tensor
    others: Tensor

    @property
    def kl(self) -> float:
        """log π/π_ref of the whole response, whose mean over samples is the KL divergence."""
        return float((self.log_pi - self.log_ref).sum())


def logprobs_at(temperature: float) -> Forward:
    """The pass that gives log-probabilities alone. Greedy samples get those of temperature 1."""
    return lambda model, groups: [logprobs[None] for logprobs in token_logprobs(model, groups, temperature or 1)]


@dataclass(frozen=True)
class RolloutMaker:
    source: RolloutSource
    model: nn.Module
    reference: Reference | None
    chat: ChatTemplate
    sampling: SamplingConfig
    token_budget: int

    def __call__(
        self, prompts: Sequence[Tensor], tools: Sequence[Tools], seeds: Sequence[int], forward: Forward | None
    ) -> list[list[Rollout]]:
        """Sample each prompt, and run the policy's `forward` and the reference on the samples, where there are any.

        A source's own log-probabilities are not used. They drift from a forward pass, and the first ratio must be 1.
        """
        sampled = self.source.sample(prompts, seeds, self.sampling)
        groups = [TokenGroup(prompt, responses) for prompt, responses in zip(prompts, sampled, strict=True)]
        policy = reference = [[torch.empty(1, 0)] * len(responses) for responses in sampled]
        if forward:
            policy = infer(self.model, groups, forward, self.token_budget)
        if self.reference:
            with self.reference.model() as model:
                reference = infer(model, groups, logprobs_at(self.sampling.temperature), self.token_budget)
        rollouts = []
        for prompt, its_tools, *by_response in zip(prompts, tools, sampled, policy, reference, strict=True):
            rollouts.append(list(map(partial(self._rollout, prompt, its_tools), *by_response)))
        return rollouts

    def _rollout(self, prompt: Tensor, tools: Tools, ids: Tensor, policy: Tensor, reference: Tensor) -> Rollout:
        return Rollout(ids, *self.chat.decode(ids, prompt, tools), policy[0], reference[0], policy[1:])
