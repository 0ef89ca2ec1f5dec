"""The `ppo` job: PPO against any reward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from ..core.errors import InvalidKeyError, MissingKeyError, UserError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, logprobs_and_states
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .engine.trainer import Engine, Terms, sum_by_example
from .rl import on_policy, rollout_log
from .rl.config import OnPolicyConfig
from .rl.critic import Critic, CriticConfig, ValueHead, ValueModel
from .rl.on_policy import OnPolicy, Rewarded, Task, mini_batches
from .rollouts.config import TrainingSampling
from .rollouts.importance import weighted
from .summary import TrainingSummary

DEEPSPEEDS_OPTIMISER = {"optimizer", "scheduler"}


class PpoSampling(TrainingSampling):
    method: ClassVar[str] = "PPO"

    n: int = Field(default=4, ge=1)
    """Responses for each prompt."""


class PpoConfig(OnPolicyConfig):
    sampling: PpoSampling = PpoSampling()  # pyright: ignore[reportIncompatibleVariableOverride]
    critic: CriticConfig = CriticConfig()
    epochs: int = Field(default=2, ge=1)
    """Passes over each step's rollouts."""
    mini_batches: int = Field(default=1, ge=1)
    """Updates in each pass. The prompts are dealt to them anew each time, each with all its rollouts."""
    whiten_advantages: bool = True
    """Bring the advantages to mean 0 and deviation 1 over each step's tokens."""
    gamma: float = Field(default=1.0, ge=0, le=1)
    """The discount γ."""
    gae_lambda: float = Field(default=0.95, ge=0, le=1)
    """GAE's λ."""
    clip_range: float = Field(default=0.2, gt=0)
    """ε of the policy loss."""
    value_clip_range: float = Field(default=0.2, gt=0)
    """ε of the value loss."""
    value_weight: float = Field(default=0.1, ge=0)
    """The weight of the value loss."""

    @property
    def critic_path(self) -> str | None:
        return self.critic.path or (self.reward.path if self.reward.kind == "model" else None)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.mini_batches > self.batch_size:
            raise InvalidKeyError("is more than the prompts of `batch_size`", key="mini_batches")
        if self.critic.kind == "model" and not self.critic_path:
            raise MissingKeyError("is required, unless the reward is a model", key="critic.path")
        if (
            self.critic.learning_rate or self.critic.warmup_steps
        ) and self.deepspeed.identity().keys() & DEEPSPEEDS_OPTIMISER:
            raise InvalidKeyError(
                "its learning rate and warm-up need a deepspeed.config without an optimiser or a scheduler",
                key="critic",
            )
        return self


@dataclass(frozen=True)
class Experience:
    """One prompt's scored rollouts. The tensors are [tokens], over all of them in order."""

    id: int | str
    tokens: TokenGroup
    log_pi: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    weights: Tensor

    @classmethod
    def of(cls, group: Rewarded, rollout_values: list[Tensor], gamma: float, lam: float) -> "Experience":
        by_rollout = []
        for rollout, reward, values in zip(group.rollouts, group.rewards, rollout_values, strict=True):
            token_rewards = losses.token_rewards(reward, rollout.log_pi, rollout.log_ref, group.kl_coef)
            by_rollout.append(losses.gae(token_rewards, values, gamma, lam))
        log_pi = torch.cat([rollout.log_pi for rollout in group.rollouts])
        values, advantages = torch.cat(rollout_values), torch.cat(by_rollout)
        return cls(group.prompt.id, group.tokens, log_pi, values, advantages, advantages + values, group.weights)


class Ppo(OnPolicy):
    """The clipped policy loss plus `value_weight` times the clipped value loss, as means over a mini-batch's tokens."""

    def __init__(self, config: PpoConfig, task: Task, critic: Critic) -> None:
        super().__init__(config, task)
        self.critic, self.frozen_steps = critic, config.critic.warmup_steps
        self._ppo, self._critic = config, critic

    def prepare(self, engine: Engine) -> None:
        if self.frozen_steps >= engine.state.max_steps:
            raise UserError(f"leaves the policy none of the {engine.state.max_steps} steps", key="critic.warmup_steps")
        super().prepare(engine)
        self._critic.follow_checkpointing(engine.args)

    def step(self, engine: Engine, indices: list[int]) -> None:
        config, experience = self._ppo, []
        for group in self.collect(engine, self._logprobs_and_values):
            values = [self._scaled(rollout.others[0]) for rollout in group.rollouts]
            experience.append(Experience.of(group, values, config.gamma, config.gae_lambda))
        if not experience:
            return
        values, returns = torch.cat([torch.stack([item.values, item.returns]) for item in experience], 1)
        if (explained := losses.explained_variance(values, returns)) is not None:
            engine.record({"explained_variance": explained})
        if config.whiten_advantages:
            experience = _whitened(experience)
        if engine.state.global_step < self.frozen_steps:
            for parameter_group in engine.trainer.optimizer.param_groups:
                if not parameter_group["critic"]:
                    parameter_group["lr"] = 0.0  # The scheduler sets it again after the step.
        for batch in mini_batches(engine, experience, config.epochs, config.mini_batches):
            engine.accumulate(batch, partial(self._terms, engine.model, sum(len(item.log_pi) for item in batch)))

    def _terms(self, model: nn.Module, tokens: int, batch: list[Experience]) -> Terms:
        """`tokens` are those of the whole mini-batch."""
        config = self._ppo
        log_pi, values = self.forward(model, [item.tokens for item in batch])
        old = torch.cat([torch.stack([item.log_pi, item.values, item.advantages, item.returns]) for item in batch], 1)
        old_log_pi, old_values, advantages, returns = upload(old, log_pi.device)
        policy = losses.clipped_policy(log_pi, old_log_pi, advantages, config.clip_range)
        policy = weighted(policy, [item.weights for item in batch])
        value = losses.clipped_value(self._scaled(values), old_values, returns, config.value_clip_range)
        deviation = ((log_pi - old_log_pi).detach().exp() - 1).abs()
        per_token = {
            "loss": policy + config.value_weight * value,
            "policy_loss": policy,
            "value_loss": value,
            "clip_fraction": deviation > config.clip_range,
            "ratio_deviation": deviation,
        }
        return {name: sum_by_example(term, batch) / tokens for name, term in per_token.items()}

    def forward(self, model: nn.Module, groups: Sequence[TokenGroup]) -> Tensor:
        return torch.cat(self._logprobs_and_values(model, groups), 1)

    def _logprobs_and_values(self, model: nn.Module, groups: Sequence[TokenGroup]) -> list[Tensor]:
        """[2, tokens] for each response."""
        logprobs, states = logprobs_and_states(model, groups, self._ppo.sampling.temperature)
        values = self._critic.values(groups, torch.cat(states)).split([len(tokens) for tokens in logprobs])
        return [torch.stack(pair) for pair in zip(logprobs, values, strict=True)]

    def _scaled(self, values: Tensor) -> Tensor:
        """Scale the values of a critic that was a reward model as that model's scores are, whose points they are in."""
        return self.shaping.scaled(values) if isinstance(self._critic, ValueModel) else values


def _whitened(experience: list[Experience]) -> list[Experience]:
    """With advantages of mean 0 and deviation 1 over all the tokens."""
    whitened = losses.whitened(torch.cat([item.advantages for item in experience]))
    by_prompt = whitened.split([len(item.advantages) for item in experience])
    return [replace(item, advantages=advantages) for item, advantages in zip(experience, by_prompt, strict=True)]


def ppo(config: PpoConfig, run: RunFolder, evaluations: Evaluations) -> TrainingSummary:
    task, critic = Task.of(config, run), None
    if config.critic.kind == "model":
        critic = ValueModel(config.critic, str(config.critic_path), task.chat, config, task.args.bf16)
    model = load_trainable(task.chat, config.lora, task.args.bf16, quantization=config.quantization)
    return Ppo(config, task, critic or ValueHead(config.critic, model)).align(evaluations, model)


def dry_run(config: PpoConfig) -> dict[str, Any]:
    return on_policy.dry_run(config, config.critic_path if config.critic.kind == "model" else None)


JOB = Job(
    "ppo",
    PpoConfig,
    ppo,
    rollout_log.findings,
    plan=dry_run,
    aligns_policy=True,
    introduction=f"PPO. {rollout_log.HOW_TO_READ}",
)
