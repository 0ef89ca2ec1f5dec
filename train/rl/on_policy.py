"""What the jobs that align a policy on its own samples share: a step's scored rollouts, and the job's course."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, isclose
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from transformers import TrainingArguments, set_seed

from ...core import ranks
from ...core.errors import RunError
from ...core.files import read_json
from ...core.run_folder import RunFolder
from ...core.store import subset
from ...data.records import Group
from ...data.sources import weighted_prompts
from ...models.chat.template import ChatTemplate
from ...models.loading.reference import Reference, reference_metadata
from ...models.loading.weights import load_trainable
from ...models.passes import TokenGroup
from ...models.sampling.cut_off import warn_if_cut_off
from ...models.sampling.rollouts import NOT_GIVEN, Forward, Rollout, logprobs_at
from ...rewards.interface import Evaluations, Scorer
from ..callbacks.monitor_prompts import MonitorPrompts
from ..callbacks.policy import fit_policy
from ..checkpointing.checkpoints import STATE_FILE
from ..dry_run.plan import Workload, plan
from ..engine.tokenised import Tokenised, tokenise
from ..engine.trainer import Engine, Metrics, Objective
from ..engine.trial import with_longest_responses
from ..rollouts.importance import importance_metrics, importance_weights
from ..rollouts.needs import Needs, Use
from ..rollouts.source import sample_by_vllm
from ..summary import TrainingSummary, counted
from . import rollout_log
from .collecting import Collector, Scored
from .config import OnPolicyConfig
from .shaping import Shaping

log = logging.getLogger(__name__)

STEPS_WITHOUT_REWARD = 3  # In a row, after which the run stops.

T = TypeVar("T")


@dataclass(frozen=True)
class Task:
    """The prompts and the rewards, which are read and checked before the policy's weights load."""

    args: TrainingArguments
    chat: ChatTemplate
    run: RunFolder
    groups: Sequence[Group]
    """The distinct prompts."""
    prompts: Sequence[Tokenised]
    """An epoch's prompts, each as often as its source's weight says."""
    counts: dict[str, int]
    scorer: Scorer
    monitored: MonitorPrompts | None
    vllm: Needs | None

    @classmethod
    def of(cls, config: OnPolicyConfig, run: RunFolder) -> "Task":
        args = config.training_arguments(run.path)
        chat = ChatTemplate(config.model, config, config.max_length)
        groups, draws = weighted_prompts(config.data)
        config.reward.check(groups)
        prompts = tokenise("data", groups, chat.for_prompts(config.sampling.max_new_tokens))
        truncated = sum(prompt.tokens.truncated for prompt in prompts)
        counts = {"rows": len(config.data.read()), "prompts": len(groups), "truncated": truncated}
        scorer = Scorer(config.reward, run)
        monitored = MonitorPrompts.of(config.monitor, chat, run, groups, config.sampling, scorer)
        sampling, trained = config.rollouts, (prompt.tokens.prompt for prompt in prompts)
        uses = [Use(trained, config.batch_size, sampling), *([monitored.use()] if monitored else [])]
        vllm = Needs.of(sampling, "sampling", config, chat, args, uses, sampling.overlap)
        scorer.score([])  # Loads it.
        set_seed(config.seed)
        return cls(args, chat, run, groups, subset(prompts, draws), counts, scorer, monitored, vllm)


@dataclass(frozen=True)
class Rewarded:
    """One prompt's rollouts that have a reward."""

    prompt: Tokenised
    rollouts: list[Rollout]
    rewards: list[float]
    """Shaped, but without the KL penalty."""
    kl_coef: float
    weights: Tensor = NOT_GIVEN
    """[tokens], over all rollouts in order: their `importance_weights`, if vLLM has sampled them."""

    @property
    def tokens(self) -> TokenGroup:
        return TokenGroup(self.prompt.tokens.prompt, [rollout.ids for rollout in self.rollouts])


class OnPolicy(Objective):
    """An objective whose `step` begins with `collect`."""

    def __init__(self, config: OnPolicyConfig, task: Task) -> None:
        self.rows, self.metadata = task.prompts, reference_metadata(config.reference_model)
        self.shaping = Shaping(config)
        self._config, self._task = config, task
        self._collector = Collector(task.prompts, task.groups, task.scorer, config.rollouts)
        self._steps_without_reward = 0

    def align(self, evaluations: Evaluations, model: nn.Module | None = None) -> TrainingSummary:
        """Train the policy, which is loaded here unless it is given, and return the run's summary."""
        config, task = self._config, self._task
        model = model or load_trainable(task.chat, config.lora, task.args.bf16, quantization=config.quantization)
        engine = Engine(model, task.args, config, task.chat, task.run, self)
        sample_by_vllm(engine, task.vllm)
        measured = fit_policy(engine, config, task.monitored, evaluations)
        steps = engine.state.global_step
        return counted(task.counts, steps) | rollout_log.summary(task.run, steps) | measured

    def prepare(self, engine: Engine) -> None:
        if self._config.needs_reference:
            self.reference = Reference(self._config.reference_model, engine.model, engine.chat)

    def collect(self, engine: Engine, forward: Forward | None) -> list[Rewarded]:
        """Sample, score and log a step's rollouts. Each rank does its share, and gets them all.

        `forward` gives their log-probabilities under the policy. Prompts on which every reward failed are left out.
        """
        sampling, shaping = self._config.sampling, self.shaping
        if engine.source.is_elsewhere:  # Its log-probabilities are compared with the policy's.
            forward = forward or logprobs_at(sampling.temperature)
        prompts, results = self._collector.collect(engine, forward)
        self._report(engine, prompts, results)
        shaping.observe([score.value for scored in results for _, score in scored if score.value is not None])
        rewarded = []
        for prompt, scored in zip(prompts, results, strict=True):
            kept = [(rollout, score.value) for rollout, score in scored if score.value is not None]
            if kept:
                rewards = [shaping.shaped(value, rollout.finished) for rollout, value in kept]
                rollouts = [rollout for rollout, _ in kept]
                weights = importance_weights(rollouts, sampling.importance_cap)
                rewarded.append(Rewarded(prompt, rollouts, rewards, shaping.state.kl_coef, weights))
        engine.record(importance_metrics([group.weights for group in rewarded], sampling.importance_cap))
        if self.reference:
            divergences = [rollout.kl for scored in results for rollout, _ in scored]
            shaping.adapt(fmean(divergences), len(divergences))
        return rewarded

    def _report(self, engine: Engine, prompts: list[Tokenised], results: list[Scored]) -> None:
        step, rows = engine.state.global_step, []
        for prompt, scored in zip(prompts, results, strict=True):
            rows += [rollout_log.row(step + 1, prompt.id, rollout, score) for rollout, score in scored]
        if not step:
            finished = [row["finished"] for row in rows]
            warn_if_cut_off(finished, self._config.sampling.max_new_tokens, engine.chat.can_stop_thinking)
        has_reward = any(row["reward"] is not None for row in rows)
        self._steps_without_reward = failed_steps = 0 if has_reward else self._steps_without_reward + 1
        if failed_steps >= min(STEPS_WITHOUT_REWARD, engine.state.max_steps):
            raise RunError(f"The reward failed on every rollout of {failed_steps} steps: {rows[0]['error']}")
        engine.record(rollout_log.metrics(rows))
        log_pi = torch.cat([rollout.log_pi for scored in results for rollout, _ in scored])
        if len(log_pi):
            engine.record({"entropy": -float(log_pi.mean())})
        if self.reference:
            engine.record({"kl_coef": self.shaping.state.kl_coef})
        if ranks.is_first():
            engine.run.append(rollout_log.FILE, rows)

    def largest_group(self, row: Tokenised) -> TokenGroup:
        return with_longest_responses(row.tokens.prompt, self._config.sampling.n, self._config.sampling.max_new_tokens)

    def progress_note(self, latest: Metrics) -> str:
        """The reward and the KL, since the loss says little of how such a run is going."""
        return ", ".join(f"{name} {latest[name]:.3g}" for name in ("reward", "kl") if name in latest)

    def save(self, checkpoint: Path) -> None:
        self.shaping.save(checkpoint)

    def load(self, checkpoint: Path) -> None:
        self.shaping.load(checkpoint)
        state = read_json(checkpoint / STATE_FILE)
        steps_per_epoch = ceil(len(self.rows) / self._config.batch_size)
        if not self._config.resume_from and not isclose(state["epoch"] * steps_per_epoch, state["global_step"]):
            log.warning("This run began without its sources' weights, and from here on draws its prompts by them.")


def share_without_signal(groups: Sequence[Rewarded]) -> Metrics:
    """The share of prompts whose rewards are all equal, and which a method without a critic learns nothing from."""
    return {"groups_without_signal": fmean(len(set(group.rewards)) < 2 for group in groups)}


def mini_batches(engine: Engine, groups: Sequence[T], epochs: int, count: int) -> Iterator[list[T]]:
    """A step's updates: in each of the `epochs`, the groups are dealt anew to `count` batches."""
    generator = np.random.default_rng([engine.config.seed, engine.state.global_step])
    for _ in range(epochs):
        for places in np.array_split(generator.permutation(len(groups)), count):
            if len(places):
                yield [groups[place] for place in sorted(places)]


def dry_run(config: OnPolicyConfig, critic: str | None = None) -> dict[str, Any]:
    def rows(chat: ChatTemplate) -> Sequence[Tokenised]:
        groups, draws = weighted_prompts(config.data)
        return subset(tokenise("data", groups, chat.for_prompts(config.sampling.max_new_tokens)), draws)

    reference = config.reference_model if config.needs_reference or config.measures_against_reference else None
    rewards = {"reward": config.reward} | config.monitor.rewards()
    return plan(config, Workload(rows, sampling=config.sampling, critic=critic, reference=reference, rewards=rewards))
