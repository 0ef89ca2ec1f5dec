"""The correction for samples that came from vLLM, whose probabilities are never quite the trainer's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...models.sampling.rollouts import NOT_GIVEN, Rollout
from ...models.uploads import upload
from .. import losses


def importance_weights(rollouts: Sequence[Rollout], cap: float) -> Tensor:
    """[tokens], over the rollouts in order. It is empty if the trainer has sampled them itself."""
    if not len(rollouts[0].log_q):
        return NOT_GIVEN
    return torch.cat([losses.truncated_importance(rollout.log_pi, rollout.log_q, cap) for rollout in rollouts])


def weighted(per_token: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """A pass's [tokens] times the `importance_weights` of its groups, if they have any."""
    return per_token * upload(torch.cat(list(weights)), per_token.device) if len(weights[0]) else per_token


def importance_metrics(weights: Sequence[Tensor], cap: float) -> dict[str, float]:
    """The mean weight, which is near 1, and the share of tokens whose weight was capped."""
    if not len(all_weights := torch.cat([NOT_GIVEN, *weights])):
        return {}
    capped = (all_weights >= cap).float()
    return {"importance_weight": float(all_weights.mean()), "importance_capped": float(capped.mean())}
