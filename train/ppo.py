"""The `ppo` job: PPO against any reward."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..core.errors import UserError
from ..core.job import Job
from ..core.run_folder import RunFolder
from ..models.chat.template import ChatTemplate
from ..models.loading.weights import load_trainable
from ..models.passes import TokenGroup, logprobs_and_states, shares_prompts
from ..models.sampling.generation import OnPolicySampling
from ..models.uploads import upload
from ..rewards.interface import Evaluations
from . import losses
from .engine.trainer import GroupTrainer, Terms
from .engine.trial import LargestPass
from .rl.critic import Critic, CriticConfig, ValueHead, ValueModel, give_own_groups
from .rl.on_policy import OnPolicyConfig, OnPolicyTrainer, Rewarded, Task

OWN_OPTIMISER = {"optimizer", "scheduler"}


class PpoSampling(OnPolicySampling):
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
            raise ValueError("mini_batches: is more than the prompts of `batch_size`")
        if self.critic.kind == "model" and not self.critic_path:
            raise ValueError("critic.path: is required, unless the reward is a model")
        if (self.critic.learning_rate or self.critic.warmup_steps) and self.deepspeed.identity().keys() & OWN_OPTIMISER:
            raise ValueError(
                "critic: its learning rate and warm-up need a deepspeed.config without an optimiser or a scheduler"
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

    @classmethod
    def of(cls, own: Rewarded, each_ones_values: list[Tensor], gamma: float, lam: float) -> "Experience":
        advantages = torch.cat(
            [
                losses.gae(losses.token_rewards(reward, r.log_pi, r.log_ref, own.kl_coef), values, gamma, lam)
                for r, reward, values in zip(own.rollouts, own.rewards, each_ones_values, strict=True)
            ]
        )
        log_pi, values = torch.cat([r.log_pi for r in own.rollouts]), torch.cat(each_ones_values)
        tokens = TokenGroup(own.prompt.tokens.prompt, [rollout.ids for rollout in own.rollouts])
        return cls(own.prompt.id, tokens, log_pi, values, advantages, advantages + values)


class PpoTrainer(OnPolicyTrainer, GroupTrainer):
    config: PpoConfig

    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: PpoConfig, chat: ChatTemplate, run: RunFolder,
        task: Task, critic: Critic,
    ) -> None:  # fmt: skip
        critic.attach(model)
        super().__init__(model, args, config, chat, run, len(task.prompts))
        self.config, self.task, self.critic = config, task, critic
        self.frozen_steps = config.critic.warmup_steps

    def begin(self) -> None:
        if self.frozen_steps >= self.state.max_steps:
            raise UserError(f"leaves the policy none of the {self.state.max_steps} steps", key="critic.warmup_steps")
        super().begin()
        if self.args.activation_checkpointing and isinstance(self.critic, ValueModel):
            keys: Any = copy(self.args.activation_checkpointing_kwargs) or {}
            layers = {name: keys.pop(name) for name in ("every_n_layers", "offload") if name in keys}
            self.critic.module.activation_checkpointing_enable(keys or None, **layers)

    def train_on(self, indices: list[int]) -> float:
        config = self.config
        experience = [
            Experience.of(own, [self._scaled(r.others[0]) for r in own.rollouts], config.gamma, config.gae_lambda)
            for own in self.collect(indices, self._logprobs_and_values)
        ]
        if not experience:
            return 0.0
        values, advantages, returns = torch.cat(
            [torch.stack([x.values, x.advantages, x.returns]) for x in experience], 1
        )
        if (explained := losses.explained_variance(values, returns)) is not None:
            self.record({"explained_variance": explained})
        if config.whiten_advantages:
            each = losses.whitened(advantages).split([len(item.log_pi) for item in experience])
            experience = [replace(item, advantages=own) for item, own in zip(experience, each, strict=True)]
        if self.state.global_step < self.frozen_steps:
            for group in self.optimizer.param_groups:  # The scheduler sets them again after the step.
                group["lr"] *= group["critic"]
        step_losses = []
        for batch in self._mini_batches(experience):
            if step_losses:
                self.update_weights()
            step_losses.append(self.accumulate(batch, partial(self._terms, sum(len(item.log_pi) for item in batch))))
        return fmean(step_losses)

    def largest_pass(self) -> LargestPass:
        return LargestPass.packed(self.longest_rollouts(), self.token_budget, shares_prompts(self.network))

    def trial_output(self, groups: Sequence[TokenGroup]) -> Tensor:
        return self.model_wrapped(closure=lambda: torch.cat(self._logprobs_and_values(self.network, groups), 1))

    def _mini_batches(self, experience: list[Experience]) -> Iterator[list[Experience]]:
        generator = np.random.default_rng([self.config.seed, self.state.global_step])
        for _ in range(self.config.epochs):
            parts = np.array_split(generator.permutation(len(experience)), self.config.mini_batches)
            yield from ([experience[place] for place in sorted(part)] for part in parts if len(part))

    def _logprobs_and_values(self, model: nn.Module, groups: Sequence[TokenGroup]) -> list[Tensor]:
        """[2, tokens] for each response."""
        logprobs, states = logprobs_and_states(model, groups, self.config.sampling.temperature)
        values = self.critic.values(groups, torch.cat(states)).split([len(tokens) for tokens in logprobs])
        return [torch.stack(pair) for pair in zip(logprobs, values, strict=True)]

    def _scaled(self, values: Tensor) -> Tensor:
        """A critic that was a reward model speaks in that model's points, and is scaled as its scores are."""
        return self.shaping.scaled(values) if isinstance(self.critic, ValueModel) else values

    def _terms(self, count: int, batch: list[Experience]) -> Terms:
        """`count` is the tokens of the whole mini-batch."""
        config = self.config
        log_pi, values = torch.cat(self._logprobs_and_values(self.network, [item.tokens for item in batch]), 1)
        old = torch.cat([torch.stack([item.log_pi, item.values, item.advantages, item.returns]) for item in batch], 1)
        old_log_pi, old_values, advantages, returns = upload(old, log_pi.device)
        policy = losses.clipped_policy(log_pi, old_log_pi, advantages, config.clip_range)
        value = losses.clipped_value(self._scaled(values), old_values, returns, config.value_clip_range)
        ratio = (log_pi - old_log_pi).detach().exp()
        by_token = {
            "loss": policy + config.value_weight * value,
            "policy_loss": policy.detach(),
            "value_loss": value.detach(),
            "clip_fraction": (ratio - 1).abs() > config.clip_range,
            "ratio_deviation": (ratio - 1).abs(),
        }
        lengths = [len(item.log_pi) for item in batch]
        return {
            name: torch.stack([own.sum() for own in term.split(lengths)]) / count for name, term in by_token.items()
        }

    def arrange_groups(self, optimizer: torch.optim.Optimizer) -> None:
        if (critic := self.config.critic).learning_rate or critic.warmup_steps:
            give_own_groups(optimizer, self.critic, critic.learning_rate)

    def saved_weights(self, checkpoint: Path) -> dict[str, Tensor]:
        return super().saved_weights(checkpoint) | self.critic.saved(checkpoint)

    # What follows overrides the Trainer.

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        """The critic has a file of its own, so that the rest is a language model. model/ gets no second model."""
        weights, folder, name = state_dict or self.network.state_dict(), Path(str(output_dir)), self.critic.name
        delattr(self.network, name)
        super()._save(output_dir, {key: value for key, value in weights.items() if not key.startswith(f"{name}.")})
        self.critic.attach(self.network)
        if self.args.should_save and (isinstance(self.critic, ValueHead) or folder.parent.name == "checkpoints"):
            self.critic.save(weights, folder)


def ppo(config: PpoConfig, run: RunFolder, evaluations: Evaluations) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = ChatTemplate(config.model, config, config.max_length, now=run.started())
    task = Task.of(config, chat, run)
    set_seed(config.seed)
    separate = config.critic.kind == "model" and ValueModel(str(config.critic_path), chat, config.lora, args.bf16)
    model = load_trainable(chat, config.lora, args.bf16)
    return PpoTrainer(model, args, config, chat, run, task, separate or ValueHead(model)).align(evaluations)


JOB = Job(
    "ppo",
    PpoConfig,
    ppo,
    aligns_policy=True,
    plan=lambda config: import_module("prefloop.train.dry_run.plan").plan("ppo", config),
)
