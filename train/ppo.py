"""The `ppo` job: PPO with a value head on the policy, against any reward."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Self

import torch
from pydantic import Field, model_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ..data.errors import RunError
from ..data.files import read_jsonl
from ..data.records import Group, distinct_prompts
from ..data.run_folder import RunFolder
from ..data.store import Lazy
from ..models.batching import infer
from ..models.chat import Chat
from ..models.generation import SamplingConfig, derived_seed, sample_in_batches
from ..models.loading import Float32Linear, load_trainable
from ..models.locations import Notes, OptionalModelName
from ..models.passes import TokenGroup, logprobs_and_states, token_logprobs, unwrapped
from ..models.reference import Reference, reference_notes
from ..models.sampler import Sampler
from ..rewards.interface import Evaluations, Reward, Score, Scorer
from ..rewards.kinds import RewardConfig
from ..stats.intervals import mean
from . import losses
from .benchmarking import BenchmarkedConfig, Benchmarking
from .config import TrainConfig
from .tokenised import tokenise
from .trainer import GroupTrainer, Terms

VALUE_HEAD_FILE = "value_head.safetensors"
STEPS_WITHOUT_REWARD = 3  # In a row, after which the run stops.


class RolloutSampling(SamplingConfig):
    n: int = Field(default=4, ge=1)
    """Responses for each prompt."""

    @model_validator(mode="after")
    def _on_policy(self) -> Self:
        if self.top_p < 1 or self.temperature == 0:
            raise ValueError("PPO must sample from the distribution that it scores: top_p 1, and a temperature above 0")
        return self


class PpoConfig(BenchmarkedConfig, TrainConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}

    reward: RewardConfig
    reference: OptionalModelName = None
    """The model to stay close to; by default the starting model."""
    sampling: RolloutSampling = RolloutSampling()
    epochs: int = Field(default=2, ge=1)
    """Updates on each step's rollouts."""
    kl_coef: float = Field(default=0.05, ge=0)
    """The penalty for each nat of log π/π_ref."""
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


@dataclass(frozen=True)
class Rollout:
    """One sampled response. The tensors are [tokens], from the weights that sampled it."""

    ids: Tensor
    text: str
    finished: bool
    score: Score
    log_pi: Tensor
    log_ref: Tensor
    values: Tensor


@dataclass(frozen=True)
class Experience:
    """One prompt's scored rollouts. The tensors are [tokens], over all of them in order."""

    id: int | str
    tokens: TokenGroup
    log_pi: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class PpoTrainer(GroupTrainer):
    def __init__(
        self, model: nn.Module, args: TrainingArguments, config: PpoConfig, chat: Chat, run: RunFolder,
        prompts: Sequence[tuple[Group, TokenGroup]], reward: Reward,
    ) -> None:  # fmt: skip
        head = Float32Linear(unwrapped(model).get_output_embeddings().in_features, 1)
        for parameter in head.parameters():
            nn.init.zeros_(parameter)
        self.value_head = model.value_head = head
        super().__init__(model, args, config, chat, run, len(prompts))
        self.config, self.prompts, self.reward = config, prompts, reward
        self._notes = reference_notes(config.reference or config.model)
        self._steps_without_reward = 0

    def begin(self) -> None:
        self.reference = Reference(self.config.reference or self.config.model, self.network, self.chat)

    def train_on(self, indices: list[int]) -> float:
        costs = [len(self.prompts[index][1].prompt) for index in indices]
        rollouts = self.spread(costs, lambda own: self._roll_out([indices[place] for place in own]))
        self._report(indices, rollouts)
        experience = self._experience(indices, rollouts)
        if not experience:
            return 0.0
        count = sum(len(item.log_pi) for item in experience)
        step_losses = []
        for epoch in range(self.config.epochs):
            if epoch:
                self.update_weights()
            step_losses.append(self.accumulate(experience, lambda batch: self._terms(batch, count)))
        return fmean(step_losses)

    def _roll_out(self, indices: list[int]) -> list[list[Rollout]]:
        sampling, step = self.config.sampling, self.state.global_step
        groups, prompts = [self.prompts[i][0] for i in indices], [self.prompts[i][1].prompt for i in indices]
        requests = [
            sampling.request(ids, derived_seed(self.config.seed, step, index))
            for ids, index in zip(prompts, indices, strict=True)
        ]
        sampled = sample_in_batches(Sampler(self.network, self.chat.stop_ids), requests, sampling.cache_tokens)
        decoded = [[self.chat.decode(ids) for ids in responses] for responses in sampled]
        answered = [replace(g, responses=[text for text, _ in own]) for g, own in zip(groups, decoded, strict=True)]
        with torch.autocast(self.args.device.type, enabled=False):
            scores = self.reward.score(answered)
        # The sampler's own log-probabilities drift from those of a forward pass, and the first ratio must be 1.
        tokens = [TokenGroup(prompt, responses) for prompt, responses in zip(prompts, sampled, strict=True)]
        policy = infer(self.network, tokens, self._logprobs_and_values, self.token_budget)
        with self.reference.model() as model:
            reference = infer(model, tokens, lambda m, g: token_logprobs(m, g, sampling.temperature), self.token_budget)
        return [
            [
                Rollout(ids, text, finished, score, ours[0], log_ref, ours[1])
                for ids, (text, finished), score, ours, log_ref in zip(*own, strict=True)
            ]
            for own in zip(sampled, decoded, scores, policy, reference, strict=True)
        ]

    def _logprobs_and_values(self, model: nn.Module, groups: Sequence[TokenGroup]) -> list[Tensor]:
        """[2, tokens] for each response."""
        logprobs, states = logprobs_and_states(model, groups, self.config.sampling.temperature)
        values = self.value_head(torch.cat(states))[:, 0].split([len(tokens) for tokens in logprobs])
        return [torch.stack(pair) for pair in zip(logprobs, values, strict=True)]

    def _experience(self, indices: list[int], rollouts: list[list[Rollout]]) -> list[Experience]:
        """The rollouts that have a reward, with their advantages whitened over the whole step."""
        config, items = self.config, []
        for index, own in zip(indices, rollouts, strict=True):
            if not (scored := [rollout for rollout in own if rollout.score.value is not None]):
                continue
            rewards = [losses.token_rewards(r.score.value or 0, r.log_pi, r.log_ref, config.kl_coef) for r in scored]
            advantages = torch.cat(
                [
                    losses.gae(r_t, r.values, config.gamma, config.gae_lambda)
                    for r_t, r in zip(rewards, scored, strict=True)
                ]
            )
            log_pi, values = torch.cat([r.log_pi for r in scored]), torch.cat([r.values for r in scored])
            group, prompt = self.prompts[index]
            tokens = TokenGroup(prompt.prompt, [rollout.ids for rollout in scored])
            items.append(Experience(group.id, tokens, log_pi, values, advantages, advantages + values))
        if not items:
            return []
        spread, centre = torch.std_mean(torch.cat([item.advantages for item in items]), correction=0)
        return [replace(item, advantages=(item.advantages - centre) / (spread + 1e-8)) for item in items]

    def _terms(self, batch: list[Experience], count: int) -> Terms:
        config = self.config
        log_pi, values = torch.cat(self._logprobs_and_values(self.network, [item.tokens for item in batch]), 1)
        old_log_pi, old_values, advantages, returns = torch.cat(
            [torch.stack([item.log_pi, item.values, item.advantages, item.returns]) for item in batch], 1
        ).to(log_pi.device)
        policy = losses.clipped_policy(log_pi, old_log_pi, advantages, config.clip_range)
        value = losses.clipped_value(values, old_values, returns, config.value_clip_range)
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

    def _report(self, indices: list[int], rollouts: list[list[Rollout]]) -> None:
        rows = [
            {"step": self.state.global_step + 1, "id": self.prompts[index][0].id, "response": rollout.text}
            | {"reward": rollout.score.value, "error": rollout.score.error, "finished": rollout.finished}
            | {"reward_truncated": rollout.score.truncated, "tokens": len(rollout.ids)}
            | {"kl": float((rollout.log_pi - rollout.log_ref).sum())}
            for index, own in zip(indices, rollouts, strict=True)
            for rollout in own
        ]
        rewards = [row["reward"] for row in rows if row["reward"] is not None]
        self._steps_without_reward = 0 if rewards else self._steps_without_reward + 1
        if self._steps_without_reward >= min(STEPS_WITHOUT_REWARD, self.state.max_steps):
            raise RunError(
                f"The reward failed on every rollout of {self._steps_without_reward} steps: {rows[0]['error']}"
            )
        self.record({name: fmean(row[name] for row in rows) for name in ("kl", "tokens", "finished")})
        self.record({"reward_failures": len(rows) - len(rewards)} | ({"reward": fmean(rewards)} if rewards else {}))
        if self.is_world_process_zero():
            self.run.append("rollouts.jsonl", rows)

    def notes(self) -> Notes:
        return self._notes

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        # The head has a file of its own, so that the rest is an ordinary language model.
        weights = state_dict or self.network.state_dict()
        super()._save(output_dir, {key: value for key, value in weights.items() if not key.startswith("value_head.")})
        if self.args.should_save:
            head = {key: weights[f"value_head.{key}"].cpu().clone() for key in self.value_head.state_dict()}
            save_file(head, Path(str(output_dir)) / VALUE_HEAD_FILE)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self.value_head.load_state_dict(load_file(Path(resume_from_checkpoint) / VALUE_HEAD_FILE))


def ppo(config: PpoConfig, run: RunFolder, evaluations: Evaluations) -> dict[str, Any]:
    args = config.training_arguments(run.path)
    chat = Chat(config.model, config, config.max_length, now=run.started())
    rows = config.data.read()
    groups = distinct_prompts(rows)
    config.reward.check(groups)
    tokenised = tokenise("data", groups, lambda group: chat.for_sampling(group, config.sampling.max_new_tokens))
    prompts = Lazy(lambda prompt: (groups[prompt.index], prompt.tokens), tokenised)
    reward = Scorer(config.reward, run).reward
    set_seed(config.seed)
    trainer = PpoTrainer(load_trainable(chat, config.lora, args.bf16), args, config, chat, run, prompts, reward)
    benchmarking = Benchmarking(trainer, evaluations, config.reference or config.model)
    trainer.fit()
    counts = {"rows": len(rows), "prompts": len(groups), "truncated": sum(tokens.truncated for _, tokens in prompts)}
    summary = _summarise(read_jsonl(run.path / "rollouts.jsonl"), trainer.state.global_step)
    return counts | summary | benchmarking.summary()


def _summarise(rollouts: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "steps": steps,
        "rollouts": len(rollouts),
        "failures": sum(row["reward"] is None for row in rollouts),
        "cut_off": sum(not row["finished"] for row in rollouts),
        "scored_truncated": sum(row["reward_truncated"] for row in rollouts),
    }
    quarter = max(1, steps // 4)
    for name, span in {
        "first_quarter": range(1, quarter + 1),
        "last_quarter": range(steps - quarter + 1, steps + 1),
    }.items():
        rows = [row for row in rollouts if row["step"] in span and row["reward"] is not None]
        ids = [row["id"] for row in rows]
        summary[name] = {key: mean([row[key] for row in rows], ids) for key in ("reward", "kl", "tokens")}
    return summary
