"""What `ppo` and `rloo` have in common: their keys, a step's scored rollouts, and the summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Self

import torch
from pydantic import model_validator

from ...core.errors import RunError
from ...core.files import read_jsonl
from ...core.run_folder import RunFolder
from ...data.records import Group, distinct_prompts
from ...models.chat.template import ChatTemplate
from ...models.loading.locations import ModelMetadata, OptionalModelName
from ...models.loading.reference import Reference, reference_metadata
from ...models.passes import TokenGroup
from ...models.sampling.cut_off import warn_if_cut_off
from ...models.sampling.generation import OnPolicySampling, derived_seed
from ...models.sampling.rollouts import Forward, Rollout, RolloutMaker
from ...rewards.interface import Evaluations, Score, Scorer
from ...rewards.registry import RewardConfig
from ...stats.intervals import mean
from ..callbacks.benchmarking import BenchmarkedConfig, Benchmarking
from ..callbacks.monitor import Monitor, MonitoredConfig
from ..engine.config import TrainConfig
from ..engine.run_trainer import RunTrainer
from ..engine.schedule import quarters
from ..engine.tokenised import Tokenised, tokenise
from ..engine.trial import with_longest_responses
from .shaping import Shaping, ShapingConfig

STEPS_WITHOUT_REWARD = 3  # In a row, after which the run stops.


class OnPolicyConfig(MonitoredConfig, BenchmarkedConfig, ShapingConfig, TrainConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}
    short_keys: ClassVar[dict[str, str]] = {"eval_data": "monitor.data"}

    reward: RewardConfig
    reference: OptionalModelName = None
    """The model to stay close to; by default the starting model."""
    sampling: OnPolicySampling

    @model_validator(mode="before")
    @classmethod
    def _held_out(cls, keys: Any) -> Any:
        """`eval_data` is short for monitor.data."""
        if isinstance(keys, dict) and keys.get("eval_data") and isinstance(monitor := keys.get("monitor", {}), dict):
            if monitor.get("data"):
                raise ValueError("eval_data: is short for monitor.data. Use one or the other")
            keys = dict(keys)
            keys["monitor"] = monitor | {"data": keys.pop("eval_data")}
        return keys

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if self.monitor.training_reward:
            raise ValueError("monitor.training_reward: is for `dpo`. Here it is `reward`")
        if self.trainer.get("eval_strategy", "no") != "no" or self.trainer.get("eval_on_start"):
            raise ValueError("trainer: there is no evaluation here but the monitor's. Set monitor.every")
        if self.reward.compares and self.sampling.n < 2:
            raise ValueError("sampling.n: must be at least 2, since this reward compares a prompt's responses")
        return self


@dataclass(frozen=True)
class Task:
    """The prompts and the rewards, read and checked before the policy's weights load."""

    rows: int
    groups: Sequence[Group]
    prompts: Sequence[Tokenised]
    scorer: Scorer
    monitor: Monitor

    @classmethod
    def of(cls, config: OnPolicyConfig, chat: ChatTemplate, run: RunFolder) -> "Task":
        rows = config.data.read()
        groups = distinct_prompts(rows)
        config.reward.check(groups)
        prompts = tokenise("data", groups, chat.for_prompts(config.sampling.max_new_tokens))
        scorer = Scorer(config.reward, run)
        monitor = Monitor(config.monitor, chat, run, groups, config.sampling, scorer)
        scorer.score([])  # Loads it.
        return cls(len(rows), groups, prompts, scorer, monitor)


@dataclass(frozen=True)
class Rewarded:
    """One prompt's rollouts that have a reward."""

    prompt: Tokenised
    rollouts: list[Rollout]
    rewards: list[float]
    """Shaped, but without the KL penalty."""
    kl_coef: float


class OnPolicyTrainer(RunTrainer):
    config: Any
    task: Task

    def begin(self) -> None:
        config = self.config
        self.reference = reference = Reference(config.reference or config.model, self.network, self.chat)
        self._notes = reference_metadata(config.reference or config.model)
        self._make = RolloutMaker(self.source, self.network, reference, self.chat, config.sampling, self.token_budget)
        self.shaping, self._steps_without_reward = Shaping(config), 0
        if step := self.state.global_step:
            self.shaping.load(self.checkpoint(step))

    def longest_rollouts(self) -> list[tuple[int | str, TokenGroup]]:
        """The longest prompts of any step by their ids, with responses that are as long as they may become."""
        sampling, longest = self.config.sampling, self.longest_rows(self.task.prompts, self.schedule.batch_size)
        return [(r.id, with_longest_responses(r.tokens.prompt, sampling.n, sampling.max_new_tokens)) for r in longest]

    def collect(self, indices: list[int], forward: Forward | None = None) -> list[Rewarded]:
        """A step's rollouts, on every rank, each of which samples and scores its share. They are also logged."""
        prompts, shaping = [self.task.prompts[index] for index in indices], self.shaping

        def work(places: list[int]) -> list[list[tuple[Rollout, Score]]]:
            own = [prompts[place] for place in places]
            seeds = [derived_seed(self.config.seed, self.state.global_step, prompt.index) for prompt in own]
            rollouts = self._make([prompt.tokens.prompt for prompt in own], seeds, forward)
            answered = [
                replace(self.task.groups[prompt.index], responses=[rollout.text for rollout in each])
                for prompt, each in zip(own, rollouts, strict=True)
            ]
            with torch.autocast(self.args.device.type, enabled=False):
                scores = self.task.scorer.score(answered)
            return [list(zip(*both, strict=True)) for both in zip(rollouts, scores, strict=True)]

        results = self.spread([len(prompt.tokens.prompt) for prompt in prompts], work)
        self._report(prompts, results)
        kept = [[(rollout, score.value) for rollout, score in own if score.value is not None] for own in results]
        shaping.observe([value for own in kept for _, value in own])
        rewarded = [
            Rewarded(
                prompt, [r for r, _ in own], [shaping.shaped(x, r.finished) for r, x in own], shaping.state.kl_coef
            )
            for prompt, own in zip(prompts, kept, strict=True)
            if own
        ]
        divergences = [rollout.kl for own in results for rollout, _ in own]
        shaping.adapt(fmean(divergences), len(divergences))
        return rewarded

    def _report(self, prompts: list[Tokenised], results: list[list[tuple[Rollout, Score]]]) -> None:
        rows = [
            {"step": self.state.global_step + 1, "id": prompt.id, "response": rollout.text}
            | {"reward": score.value, "error": score.error, "finished": rollout.finished}
            | {"reward_truncated": score.truncated, "tokens": len(rollout.ids), "kl": rollout.kl}
            for prompt, own in zip(prompts, results, strict=True)
            for rollout, score in own
        ]
        if not self.state.global_step:
            finished = [row["finished"] for row in rows]
            warn_if_cut_off(finished, self.config.sampling.max_new_tokens, self.chat.can_stop_thinking)
        rewards = [row["reward"] for row in rows if row["reward"] is not None]
        self._steps_without_reward = 0 if rewards else self._steps_without_reward + 1
        if self._steps_without_reward >= min(STEPS_WITHOUT_REWARD, self.state.max_steps):
            raise RunError(
                f"The reward failed on every rollout of {self._steps_without_reward} steps: {rows[0]['error']}"
            )
        log_pi = torch.cat([rollout.log_pi for own in results for rollout, _ in own])
        self.record({name: fmean(row[name] for row in rows) for name in ("kl", "tokens", "finished")})
        self.record({"entropy": -float(log_pi.mean()), "kl_coef": self.shaping.state.kl_coef})
        self.record({"reward_failures": len(rows) - len(rewards)} | ({"reward": fmean(rewards)} if rewards else {}))
        if self.is_world_process_zero():
            self.run.append("rollouts.jsonl", rows)

    def progress_note(self, loss: float) -> str:
        """The loss says little of how an on-policy run is going."""
        return ", ".join(f"{name} {own[-1]:.3g}" for name in ("reward", "kl") if (own := self._recorded.get(name)))

    def notes(self) -> ModelMetadata:
        return self._notes

    def save_own_state(self, checkpoint: Path) -> None:
        self.shaping.save(checkpoint)

    def align(self, evaluations: Evaluations) -> dict[str, Any]:
        """Train, and return the summary."""
        task, reference = self.task, self.config.reference or self.config.model
        task.monitor.watch(self, reference)
        benchmarking = Benchmarking(self, evaluations, reference)
        self.fit()
        truncated = sum(prompt.tokens.truncated for prompt in task.prompts)
        summary = {"rows": task.rows, "prompts": len(task.groups), "truncated": truncated}
        summary |= _summarise(read_jsonl(self.run.path / "rollouts.jsonl"), self.state.global_step)
        return summary | task.monitor.summary() | benchmarking.summary()


def _summarise(rollouts: list[dict[str, Any]], steps: int) -> dict[str, Any]:
    summary: dict[str, Any] = {
        "steps": steps,
        "rollouts": len(rollouts),
        "failures": sum(row["reward"] is None for row in rollouts),
        "cut_off": sum(not row["finished"] for row in rollouts),
        "scored_truncated": sum(row["reward_truncated"] for row in rollouts),
    }
    for name, span in quarters(steps).items():
        rows = [row for row in rollouts if row["step"] in span and row["reward"] is not None]
        ids = [row["id"] for row in rows]
        summary[name] = {key: mean([row[key] for row in rows], ids) for key in ("reward", "kl", "tokens")}
    return summary
