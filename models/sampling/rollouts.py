"""Responses from the policy in training, with log-probabilities from the trainer's own forward pass."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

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
NOT_GIVEN = torch.empty(0, device="cpu")


class Drawn(NamedTuple):
    """One response's ids, through its stop token."""

    ids: Tensor
    log_q: Tensor = NOT_GIVEN
    """The log-probabilities that they were sampled with, if that was elsewhere."""
    engine: str = ""
    """Where that was."""


Order = Callable[[], list[list[Drawn]]]
"""Waits for samples that were ordered, and gives each prompt's."""
Arrival = Callable[[int, list[Drawn]], None]
"""Is told a prompt's place and its responses, in another thread, as soon as they are there."""


class RolloutSource(Protocol):
    """Who samples the policy. Every rank calls each method, and each `Order`, at the same time."""

    @property
    def is_elsewhere(self) -> bool:
        """Whether it has a copy of the weights, and works while the trainer does something else."""
        ...

    def order(
        self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig, arrival: Arrival | None = None
    ) -> Order:
        """Order `sampling.n` responses to each of this rank's prompts, which may be none, from the present weights."""
        ...

    def gap(self, rollouts: Sequence["Rollout"]) -> dict[str, float]:
        """Metrics of how far it was from the present weights in these rollouts. Too far stops the run."""
        ...

    def probe(self) -> dict[str, float]:
        """The same, from a few short samples that it draws for the purpose."""
        ...


@dataclass(frozen=True)
class OwnSampler:
    """Samples from the weights in training, when an order's results are asked for. So nothing arrives earlier."""

    model: nn.Module
    stop_ids: Collection[int]
    is_elsewhere = False

    def sample(self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig) -> list[list[Tensor]]:
        requests = [sampling.request(prompt, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
        return sample_in_batches(Sampler(self.model, self.stop_ids), requests, sampling.cache_tokens)

    def order(
        self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig, arrival: Arrival | None = None
    ) -> Order:
        return lambda: [list(map(Drawn, responses)) for responses in self.sample(prompts, seeds, sampling)]

    def gap(self, rollouts: Sequence["Rollout"]) -> dict[str, float]:
        return {}

    def probe(self) -> dict[str, float]:
        return {}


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
    log_q: Tensor = NOT_GIVEN
    """As in `Drawn`, and so is `engine`."""
    engine: str = ""

    @property
    def kl(self) -> float:
        """log π/π_ref of the whole response, whose mean over samples is the KL divergence."""
        return float((self.log_pi - self.log_ref).sum())


def logprobs_at(temperature: float) -> Forward:
    """The pass that gives log-probabilities alone. Greedy samples get those of temperature 1."""
    return lambda model, groups: [logprobs[None] for logprobs in token_logprobs(model, groups, temperature or 1)]


@dataclass(frozen=True)
class RolloutMaker:
    model: nn.Module
    reference: Reference | None
    chat: ChatTemplate
    sampling: SamplingConfig
    token_budget: int

    def __call__(
        self, prompts: Sequence[Tensor], tools: Sequence[Tools], drawn: list[list[Drawn]], forward: Forward | None
    ) -> list[list[Rollout]]:
        """Run the policy's `forward` and the reference on the samples, where there are any.

        A source's log-probabilities never stand in for these. They drift from a pass, and the first ratio must be 1.
        """
        sampled = [[response.ids for response in responses] for responses in drawn]
        groups = [TokenGroup(prompt, responses) for prompt, responses in zip(prompts, sampled, strict=True)]
        policy = reference = [[torch.empty(1, 0)] * len(responses) for responses in sampled]
        if forward:
            policy = infer(self.model, groups, forward, self.token_budget)
        if self.reference:
            with self.reference.model() as model:
                reference = infer(model, groups, logprobs_at(self.sampling.temperature), self.token_budget)
        rollouts = []
        for prompt, its_tools, *by_response in zip(prompts, tools, drawn, policy, reference, strict=True):
            rollouts.append(list(map(partial(self._rollout, prompt, its_tools), *by_response)))
        return rollouts

    def _rollout(self, prompt: Tensor, tools: Tools, drawn: Drawn, policy: Tensor, reference: Tensor) -> Rollout:
        text, finished = self.chat.decode(drawn.ids, prompt, tools)
        return Rollout(drawn.ids, text, finished, policy[0], reference[0], policy[1:], drawn.log_q, drawn.engine)
