"""The `monitor` key: a policy's answers to held-out prompts, measured at intervals while it trains."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from transformers import TrainerCallback, TrainerControl

from ...core.config import Config
from ...core.errors import RunError, UserError
from ...core.files import read_jsonl
from ...core.run_folder import MONITOR_FILE, MONITOR_SAMPLES_FILE, RunFolder
from ...core.store import subset
from ...data.cleaning import hygiene
from ...data.records import Group, clusters, distinct_prompts, final_answer
from ...data.sources import DataConfig
from ...data.text.language import in_prompts_language
from ...data.text.style_features import style_features
from ...models.chat.template import ChatTemplate
from ...models.sampling.generation import SamplingConfig, derived_seed
from ...models.sampling.rollouts import Rollout, RolloutMaker
from ...rewards.interface import Score, Scorer, reward_at
from ...rewards.registry import RewardConfig
from ..engine.run_trainer import RunTrainer
from ..engine.tokenised import tokenise
from .drift import MEASURES, DriftLimits, History, Measurement

log = logging.getLogger(__name__)

MARKDOWN = ("headings", "bold", "lists", "tables", "code_blocks")
FEWEST_PROMPTS = 20  # With fewer, hardly any change is beyond chance.
Rows = list[dict[str, Any]]


class MonitorSampling(Config):
    n: int = Field(default=1, ge=1)
    """Answers to each prompt."""
    temperature: float | None = Field(default=None, ge=0)
    """By default that of training, and 1 in `dpo`."""
    max_new_tokens: int | None = Field(default=None, ge=1)
    """By default that of training, and 1,024 in `dpo`."""


class MonitorConfig(DriftLimits):
    data: DataConfig | None = None
    """Held-out prompts, which turn the monitor on."""
    every: int = Field(default=50, ge=1)
    """Steps between measurements. There is also one before the first step and one after the last."""
    second_reward: RewardConfig | None = None
    """A reward that is not trained on, given as `reward` is."""
    training_reward: RewardConfig | None = None
    """For `dpo`: the reward that ranked its pairs; by default its implicit reward, β · log π/π_ref."""
    sampling: MonitorSampling = MonitorSampling()
    stop: bool = False
    """End training at the first warning."""
    best: Literal["reward", "second_reward", "same_language"] | None = None
    """Keep the checkpoint at which this is highest, and make it the run's model/."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.data and any(
            getattr(self, name) != own.default for name, own in MonitorConfig.model_fields.items()
        ):
            raise ValueError("needs `data`, the held-out prompts")
        if self.best == "second_reward" and not self.second_reward:
            raise ValueError("best=second_reward needs `second_reward`")
        return self


class MonitoredConfig(Config):
    monitor: MonitorConfig = MonitorConfig()

    @model_validator(mode="after")
    def _one_best(self) -> Self:
        if self.monitor.best and getattr(self, "trainer", {}).keys() & {
            "load_best_model_at_end",
            "metric_for_best_model",
        }:
            raise ValueError("monitor.best: the `trainer` keys choose a best checkpoint too. Use one or the other")
        return self


class Monitor(TrainerCallback):
    """Each prompt is sampled with the same random numbers every time, so that a change is the policy's own."""

    def __init__(
        self, config: MonitorConfig, chat: ChatTemplate, run: RunFolder, trained_on: Sequence[Group],
        sampling: SamplingConfig, reward: Scorer | float,
    ) -> None:  # fmt: skip
        """`reward` is the training reward, or DPO's β for its implicit one."""
        self._config, self._run = config, run
        self._rows: Rows = []
        if not config.data:
            return
        config.data.refuse_repeats("monitor.data")
        prompts = distinct_prompts(config.data.read())
        leaked = hygiene.leaks(prompts, trained_on)
        self._counts = {"trained_on": len(leaked)}
        kept = [index for index in range(len(prompts)) if index not in leaked]
        self._groups = groups = subset(prompts, kept or range(len(prompts)))
        self._clusters = clusters(groups, Group.document_key)
        self._counts["too_few"] = len(set(self._clusters)) < FEWEST_PROMPTS
        self._notes = _notes(len(leaked), len(kept), len(set(self._clusters)))
        for note in self._notes:
            log.warning(note)
        self._sampling = own = sampling.model_copy(update=config.sampling.model_dump(exclude_none=True))
        if own.max_new_tokens >= chat.max_length:
            raise UserError(
                f"{own.max_new_tokens} leaves no room in `max_length`", key="monitor.sampling.max_new_tokens"
            )
        self._prompts = tokenise("monitor.data", groups, chat.for_prompts(own.max_new_tokens))
        self._beta = 0 if isinstance(reward, Scorer) else reward
        self._scorers = {"reward": reward} if isinstance(reward, Scorer) else {}
        self._keys = {"reward": "reward"}
        for name, key in {"reward": "training_reward", "second_reward": "second_reward"}.items():
            if kind := getattr(config, key):
                self._keys[name], self._scorers[name] = f"monitor.{key}", Scorer(kind, run)
        for name, scorer in self._scorers.items():
            with reward_at(self._keys[name]):
                scorer.kind.check(groups)
                scorer.score([])  # Loads it.

    def watch(self, trainer: RunTrainer, reference: str) -> None:
        """Before any callback that acts on a checkpoint, since this one may ask for one."""
        self._trainer, self._reference = trainer, reference
        if self._config.data:
            trainer.add_callback(self)
            trainer.args.load_best_model_at_end |= bool(self._config.best)

    def summary(self) -> dict[str, Any]:
        """The figures of the step whose weights are in model/, and each kind of warning where it first came."""
        if not self._rows:
            return {}
        state, last = self._trainer.state, self._rows[-1]
        step = (self._config.best and state.best_global_step) or last["step"]
        kept = next(row for row in self._rows if row["step"] == step)
        first: dict[str, dict[str, Any]] = {}
        for row in self._rows:
            first = {own["kind"]: {"step": row["step"]} | own for own in row["warnings"]} | first
        findings = [f"Warning at step {own['step']}: {own['message']}." for own in reversed(first.values())]
        if stopped := self._stops() and last["step"] < state.max_steps:
            findings.append(f"The monitor stopped training at step {last['step']} of {state.max_steps}.")
        ranked = self._config.best and state.best_global_step
        if measure := (self._config.best or "").replace("_", " "):
            why = f"the best by held-out {measure}" if ranked else f"the last, since no step had a held-out {measure}"
            findings.append(f"model/ holds step {step}, {why}.")
        summary = {"prompts": len(self._groups)} | self._counts | {"step": step, "start": self._rows[0]["mean"]}
        summary |= {key: kept[key] for key in ("mean", "change", "length_growth", "warnings")} | {"stopped": stopped}
        summary["failures"] = sum(row["failures"] for row in self._rows)
        best = {"best_checkpoint": f"checkpoints/checkpoint-{step}"} if ranked else {}
        return {"monitor": summary, "findings": findings + self._notes} | best

    def on_train_begin(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        self._history = History(self._clusters, self._config, -(-state.max_steps // self._config.every))
        if not state.global_step:
            return self._measure(0)
        by_step = defaultdict(list)
        for row in read_jsonl(self._run.path / MONITOR_SAMPLES_FILE):
            by_step[row["step"]].append(row)
        self._rows = [row for row in read_jsonl(self._run.path / MONITOR_FILE) if row["step"] <= state.global_step]
        for row in self._rows:
            self._remember(row["step"], by_step[row["step"]])
        if self._config.best and state.best_global_step:  # The folder may have moved.
            state.best_model_checkpoint = str(self._trainer.checkpoint(state.best_global_step))
        control.should_training_stop = self._stops()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        if state.global_step % self._config.every and not control.should_training_stop:
            return
        self._measure(step := state.global_step)
        if (best := self._config.best) and step > self._trainer.frozen_steps and self._history.is_measured(best, step):
            value = self._rows[-1]["mean"][best]["value"]
            if state.best_metric is None or value >= state.best_metric:
                state.best_metric, state.best_global_step, control.should_save = value, step, True
                state.best_model_checkpoint = str(self._trainer.checkpoint(step))
        if self._stops():
            control.should_training_stop = control.should_log = True
            control.should_save |= args.save_strategy != "no"

    def _stops(self) -> bool:
        return self._config.stop and bool(self._rows[-1]["warnings"])

    def _measure(self, step: int) -> None:
        trainer, costs = self._trainer, [len(prompt.tokens.prompt) for prompt in self._prompts]
        log.info("Monitor, step %d: sampling %d held-out prompts.", step, len(costs))
        with trainer.reference_named(self._reference) as reference:
            make = RolloutMaker(
                trainer.source, trainer.network, reference, trainer.chat, self._sampling, trainer.token_budget
            )
            samples = [row for own in trainer.spread(costs, lambda own: self._samples(make, own, step)) for row in own]
        for name in self._scorers:
            if not step and all(row[name] is None for row in samples):
                raise RunError(f"{self._keys[name]}: failed on every held-out answer: {samples[0]['error']}")
        self._remember(step, samples)
        row: dict[str, Any] = {"step": step, "failures": sum(bool(own["error"]) for own in samples)}
        row |= self._history.figures(step) | {"warnings": self._history.warnings(step)}
        self._rows.append(row)
        for warning in row["warnings"]:
            log.warning("Monitor, step %d: %s.", step, warning["message"])
        if trainer.is_world_process_zero():
            self._run.append(MONITOR_SAMPLES_FILE, samples)
            self._run.append(MONITOR_FILE, [row])
            ends = {"value": "", "low": "_low", "high": "_high"}
            metrics = {
                f"monitor/{name}{tail}": own[end] for name, own in row["mean"].items() for end, tail in ends.items()
            }
            self._run.log_metrics({"step": step} | metrics)

    def _samples(self, make: RolloutMaker, places: list[int], step: int) -> list[Rows]:
        groups, seed = [self._groups[place] for place in places], self._trainer.args.seed
        seeds = [derived_seed(seed, "monitor", group.prompt_key()) for group in groups]
        rollouts = make([self._prompts[place].tokens.prompt for place in places], seeds)
        rows = [
            [{"step": step, "row": place} | self._described(group, rollout) for rollout in own]
            for place, group, own in zip(places, groups, rollouts, strict=True)
        ]
        for name, scorer in self._scorers.items():
            for own, scores in zip(rows, self._scores(name, scorer, places, rollouts, step), strict=True):
                for row, score in zip(own, scores, strict=False):
                    row |= {name: score.value, "error": row["error"] or score.error}
        return rows

    def _described(self, group: Group, rollout: Rollout) -> dict[str, Any]:
        style, text = style_features(final_answer(rollout.text)), rollout.text
        return (
            {"id": group.id, "prompt_end": group.prompt[-1]["content"][-300:], "response": text, "error": None}
            | {"reward": self._beta * rollout.kl, "kl": rollout.kl, "finished": rollout.finished}
            | {"length": style["length"], "markdown": sum(style[name] for name in MARKDOWN)}
            | {"same_language": in_prompts_language(group, text)}
        )

    def _scores(
        self, name: str, scorer: Scorer, places: list[int], rollouts: list[list[Rollout]], step: int
    ) -> list[list[Score]]:
        """A reward that compares gets the starting policy's answers too, after the present ones."""
        groups = []
        for place, own in zip(places, rollouts, strict=True):
            texts = [rollout.text for rollout in own]
            rivals = (self._first_answers[place] if step else texts) if scorer.kind.compares else []
            groups.append(replace(self._groups[place], responses=texts + rivals, strength=None))
        with torch.autocast(self._trainer.args.device.type, enabled=False), reward_at(self._keys[name]):
            return scorer.score(groups)

    def _remember(self, step: int, samples: Rows) -> None:
        by_prompt: list[Rows] = [[] for _ in self._clusters]
        for row in samples:
            by_prompt[row["row"]].append(row)
        if not step:
            self._first_answers = [[row["response"] for row in own] for own in by_prompt]
        self._history.steps[step] = _measurement(by_prompt)


def _measurement(by_prompt: list[Rows]) -> Measurement:
    return {
        name: np.array([fmean([row[name] for row in own if row[name] is not None] or [np.nan]) for own in by_prompt])
        for name in MEASURES
        if name in by_prompt[0][0]
    }


def _notes(leaked: int, kept: int, independent: int) -> list[str]:
    notes = []
    if leaked:
        fate = "and were left out of the monitor" if kept else "so its figures are not held out"
        notes.append(f"{leaked} prompts of monitor.data are trained on, {fate}.")
    if independent < FEWEST_PROMPTS:
        notes.append(f"The monitor has {independent} independent prompts, too few to tell most changes from chance.")
    return notes
