"""The `rloo` job: REINFORCE, with the mean reward of a prompt's other responses as each one's baseline."""

from typing import Any, ClassVar

import torch
from pydantic import Field

from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.sampling.rollouts import logprobs_at
from ..rewards.interface import Evaluations
from . import losses
from .engine.config import FIELDS
from .engine.trainer import Engine
from .rl import rollout_log
from .rl.config import OnPolicyConfig
from .rl.on_policy import OnPolicy, Rewarded, Task, dry_run, share_without_signal
from .rl.reinforce import Advantaged, reinforce
from .rollouts.config import TRL_FIELDS, TrainingSampling
from .summary import TrainingSummary


class RlooSampling(TrainingSampling):
    method: ClassVar[str] = "RLOO"

    n: int = Field(default=4, ge=2)
    """Responses for each prompt. Each one's baseline is the mean reward of the others."""


class RlooConfig(OnPolicyConfig):
    trainer_fields: ClassVar[dict[str, Any]] = FIELDS | TRL_FIELDS

    sampling: RlooSampling = RlooSampling()  # pyright: ignore[reportIncompatibleVariableOverride]


class Rloo(OnPolicy):
    def step(self, engine: Engine, indices: list[int]) -> None:
        temperature = self._config.sampling.temperature
        if groups := self.collect(engine, logprobs_at(temperature)):
            engine.record(share_without_signal(groups))
            reinforce(engine, [_with_advantages(group) for group in groups], temperature, per_token=False)


def _with_advantages(group: Rewarded) -> Advantaged:
    """A whole response is one action, so its KL penalty is part of its reward."""
    kl = torch.tensor([rollout.kl for rollout in group.rollouts], dtype=torch.float64)
    rewards = torch.tensor(group.rewards, dtype=torch.float64) - group.kl_coef * kl
    return Advantaged(group.prompt.id, group.tokens, losses.leave_one_out(rewards).float(), group.weights)


def rloo(config: RlooConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    return Rloo(config, Task.of(config, run)).align(evaluations)


JOB = Job(
    "rloo",
    RlooConfig,
    rloo,
    rollout_log.findings,
    plan=dry_run,
    aligns_policy=True,
    introduction=f"RLOO. {rollout_log.HOW_TO_READ}",
)
