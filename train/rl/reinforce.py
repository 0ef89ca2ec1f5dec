"""One policy-gradient update on freshly sampled responses, for `rloo` and `genrm`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...models.passes import TokenGroup, token_logprobs
from ...models.uploads import upload
from .. import losses
from ..engine.trainer import Engine, Terms
from ..rollouts.importance import weighted


@dataclass(frozen=True)
class Advantaged:
    """One prompt's responses, with their advantages as [responses]."""

    id: int | str
    tokens: TokenGroup
    advantages: Tensor
    weights: Tensor
    """Their tokens' `importance_weights`."""


def reinforce(engine: Engine, groups: Sequence[Advantaged], temperature: float, per_token: bool) -> None:
    """Follow the mean over all responses of A ∇ log π. With `per_token`, log π is the mean over a response's tokens.

    The ratio to the sampling policy is 1 in a step's only update, so this is also the gradient of a clipped loss.
    """
    responses = sum(len(group.advantages) for group in groups)

    def terms(batch: list[Advantaged]) -> Terms:
        logprobs = token_logprobs(engine.model, [group.tokens for group in batch], temperature)
        corrected = weighted(torch.cat(logprobs), [group.weights for group in batch]).split(list(map(len, logprobs)))
        log_pi = torch.stack([tokens.mean() if per_token else tokens.sum() for tokens in corrected])
        advantages = upload(torch.cat([group.advantages for group in batch]), log_pi.device)
        by_group = losses.policy_gradient(log_pi, advantages).split([len(group.advantages) for group in batch])
        return {"loss": torch.stack([loss.sum() for loss in by_group]) / responses}

    engine.accumulate(groups, terms)
