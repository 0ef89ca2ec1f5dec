"""The monitor: a policy's answers to held-out prompts, measured at intervals while it trains."""

import logging
from collections import defaultdict
from functools import partial
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback, TrainerControl

from ...core import ranks
from ...core.errors import DamagedFileError, RunError
from ...core.files import read_jsonl
from ...core.run_folder import MONITOR_FILE, MONITOR_SAMPLES_FILE
from ...data.records import Group
from ...data.text.language import in_prompts_language
from ...data.text.style_features import style_features
from ...data.turns import as_text
from ...models.sampling.generation import derived_seed
from ...models.sampling.rollouts import Rollout, RolloutMaker, logprobs_at
from ...rewards.interface import Score, reward_at
from ...stats.wording import figure
from ..engine.inference import reference_named, share_out
from ..engine.trainer import Engine
from ..summary import TrainingSummary, with_interval
from .drift import MEASURES, History, Measurement
from .monitor_prompts import FEWEST_PROMPTS, KeyedScorer, MonitorPrompts

log = logging.getLogger(__name__)

MARKDOWN = ("headings", "bold", "lists", "tables", "code_blocks")
Rows = list[dict[str, Any]]


class Monitor(TrainerCallback):
    """Each prompt is sampled with the same random numbers every time, so that a change is the policy's own."""

    def __init__(self, held_out: MonitorPrompts, engine: Engine, reference: str) -> None:
        self._held_out, self._config = held_out, held_out.config
        self._engine, self._reference = engine, reference
        self._measurements: Rows = []
        self._first_answers: list[list[str]] = []

    def on_train_begin(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        """Measure the starting policy, or on a resume read what was measured so far."""
        self._history = History(self._held_out.clusters, self._config, ceil(state.max_steps / self._config.every))
        if not state.global_step:
            return self._measure(0)
        folder, samples = self._engine.run.path, defaultdict(list)
        for row in read_jsonl(folder / MONITOR_SAMPLES_FILE):
            samples[row["step"]].append(row)
        self._measurements = [row for row in read_jsonl(folder / MONITOR_FILE) if row["step"] <= state.global_step]
        steps = [row["step"] for row in self._measurements]
        if 0 not in steps or not all(map(samples.get, steps)):
            raise DamagedFileError(folder / (MONITOR_SAMPLES_FILE if 0 in steps else MONITOR_FILE))
        for row in self._measurements:
            self._remember(row["step"], samples[row["step"]])
        if self._config.best and state.best_global_step:  # The folder may have moved.
            state.best_model_checkpoint = str(self._engine.saver.checkpoint(state.best_global_step))
        control.should_training_stop = self._stops()

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        step, best = state.global_step, self._config.best
        if step % self._config.every and not control.should_training_stop:
            return
        self._measure(step)
        if best and step > self._engine.objective.frozen_steps and self._history.is_measured(best, step):
            value = self._measurements[-1]["mean"][best]["value"]
            if state.best_metric is None or value >= state.best_metric:
                state.best_metric, state.best_global_step, control.should_save = value, step, True
                state.best_model_checkpoint = str(self._engine.saver.checkpoint(step))
        if self._stops():
            control.should_training_stop = control.should_log = True
            control.should_save |= args.save_strategy != "no"

    def summary(self) -> TrainingSummary:
        """The figures of the step whose weights are in model/, and each kind of warning where it first came."""
        held_out, state, last_step = self._held_out, self._engine.state, self._measurements[-1]["step"]
        best_step = self._config.best and state.best_global_step
        step = best_step or last_step
        findings = self._first_warnings()
        if stopped := self._stops() and last_step < state.max_steps:
            findings.append(f"The monitor stopped training at step {last_step} of {state.max_steps}.")
        if measure := (self._config.best or "").replace("_", " "):
            why = (
                f"the best by held-out {measure}" if best_step else f"the last, since no step had a held-out {measure}"
            )
            findings.append(f"model/ holds step {step}, {why}.")
        kept = next(row for row in self._measurements if row["step"] == step)
        summary: TrainingSummary = {
            "monitor": {
                "prompts": len(held_out.groups),
                "trained_on": held_out.trained_on,
                "too_few": len(set(held_out.clusters)) < FEWEST_PROMPTS,
                "step": step,
                "start": self._measurements[0]["mean"],
                "mean": kept["mean"],
                "change": kept["change"],
                "length_growth": kept["length_growth"],
                "warnings": kept["warnings"],
                "stopped": stopped,
                "failures": sum(row["failures"] for row in self._measurements),
            },
            "findings": findings + held_out.notes,
        }
        if best_step:
            summary["best_checkpoint"] = f"checkpoints/checkpoint-{step}"
        return summary

    def _first_warnings(self) -> list[str]:
        by_kind: dict[str, str] = {}
        for row in self._measurements:
            for warning in row["warnings"]:
                by_kind.setdefault(warning["kind"], f"Warning at step {row['step']}: {warning['message']}.")
        return list(by_kind.values())

    def _stops(self) -> bool:
        return self._config.stop and bool(self._measurements[-1]["warnings"])

    def _measure(self, step: int) -> None:
        engine, held_out = self._engine, self._held_out
        costs = [len(prompt.tokens.prompt) for prompt in held_out.prompts]
        log.info("Monitor, step %d: sampling %d held-out prompts.", step, len(costs))
        checked = engine.source.probe()
        with reference_named(engine, self._reference) as reference:
            budget = engine.config.micro_batch_tokens
            make = RolloutMaker(engine.model, reference, engine.chat, held_out.sampling, budget)
            by_prompt = share_out(engine, costs, partial(self._samples, make, step))
        samples = [row for rows in by_prompt for row in rows]
        for name, (key, _) in held_out.scorers.items():
            if not step and all(row[name] is None for row in samples):
                raise RunError(f"failed on every held-out answer: {samples[0]['error']}", key=key)
        self._remember(step, samples)
        measured: dict[str, Any] = {"step": step, "failures": sum(bool(row["error"]) for row in samples)}
        measured |= self._history.figures(step) | {"warnings": self._history.warnings(step)}
        self._measurements.append(measured)
        known = {name: mean for name, mean in measured["mean"].items() if mean["n"]}
        means = (f"{name.replace('_', ' ')} {figure(mean, '.3g')}" for name, mean in known.items())
        log.info("Monitor, step %d: %s.", step, ", ".join(means))
        for warning in measured["warnings"]:
            log.warning("Monitor, step %d: %s.", step, warning["message"])
        if ranks.is_first():
            engine.run.append(MONITOR_SAMPLES_FILE, samples)
            engine.run.append(MONITOR_FILE, [measured])
            metrics: dict[str, Any] = {"step": step} | {f"monitor/{name}": gap for name, gap in checked.items()}
            for name, estimate in measured["mean"].items():
                metrics |= with_interval(f"monitor/{name}", estimate)
            engine.run.log_metrics(metrics)

    def _samples(self, make: RolloutMaker, step: int, places: list[int]) -> list[Rows]:
        """The lines of monitor_samples.jsonl for each of these prompts."""
        held_out = self._held_out
        groups = [held_out.groups[place] for place in places]
        seeds = [derived_seed(self._engine.config.seed, "monitor", group.prompt_key()) for group in groups]
        prompts = [held_out.prompts[place].tokens.prompt for place in places]
        drawn = self._engine.source.order(prompts, seeds, held_out.sampling)()
        sampled = make(prompts, [group.tools for group in groups], drawn, logprobs_at(held_out.sampling.temperature))
        by_prompt = []
        for place, group, rollouts in zip(places, groups, sampled, strict=True):
            by_prompt.append([{"step": step, "row": place} | self._described(group, rollout) for rollout in rollouts])
        for name, scorer in held_out.scorers.items():
            for rows, scores in zip(by_prompt, self._scores(scorer, places, sampled, step), strict=True):
                for row, score in zip(rows, scores, strict=False):  # Any further scores are of the starting policy.
                    row |= {name: score.value, "error": row["error"] or score.error}
        return by_prompt

    def _described(self, group: Group, rollout: Rollout) -> dict[str, Any]:
        style = style_features(as_text(rollout.text))
        return {
            "id": group.id,
            "prompt_end": group.prompt[-1]["content"][-300:],
            "response": rollout.text,
            "error": None,
            "reward": self._held_out.beta * rollout.kl,
            "kl": rollout.kl,
            "finished": rollout.finished,
            "length": style["length"],
            "markdown": sum(style[name] for name in MARKDOWN),
            "same_language": in_prompts_language(group, rollout.text),
        }

    def _scores(
        self, keyed: KeyedScorer, places: list[int], sampled: list[list[Rollout]], step: int
    ) -> list[list[Score]]:
        """Score the answers. A reward that compares gets the starting policy's too, after the present ones."""
        groups = []
        for place, rollouts in zip(places, sampled, strict=True):
            texts = [rollout.text for rollout in rollouts]
            rivals = (self._first_answers[place] if step else texts) if keyed.scorer.kind.compares else []
            groups.append(self._held_out.groups[place].with_responses(texts + rivals))
        with torch.autocast(self._engine.args.device.type, enabled=False), reward_at(keyed.key):
            return keyed.scorer.score(groups)

    def _remember(self, step: int, samples: Rows) -> None:
        by_prompt: list[Rows] = [[] for _ in self._held_out.clusters]
        for row in samples:
            by_prompt[row["row"]].append(row)
        if not step:
            self._first_answers = [[row["response"] for row in rows] for rows in by_prompt]
        self._history.steps[step] = _measurement(by_prompt)


def _measurement(by_prompt: list[Rows]) -> Measurement:
    def mean_of(name: str, rows: Rows) -> float:
        return fmean([row[name] for row in rows if row[name] is not None] or [np.nan])

    names = [name for name in MEASURES if name in by_prompt[0][0]]
    return {name: np.array([mean_of(name, rows) for rows in by_prompt]) for name in names}
