"""Benchmarks at each checkpoint, on the weights in memory: a reward model's scores, or a policy's implicit reward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import field_validator
from torch import nn
from transformers import TrainerCallback, TrainerControl

from ...core import shorthands
from ...core.config import Config
from ...core.files import read_jsonl
from ...core.run_folder import BENCHMARKS_FILE
from ...data.benchmarks import BENCHMARK_NAMES, BenchmarkConfig
from ...models.chat.template import Encoder
from ...models.passes import response_logprobs, sequence_scores
from ...rewards.interface import Evaluations, Score
from ...rewards.kinds.implicit import implicit_tokens
from ..engine.run_trainer import RunTrainer
from ..engine.tokenised import tokenise

LOGGED = ("categories", "languages", "difficulty")


class BenchmarkedConfig(Config):
    benchmarks: dict[str, BenchmarkConfig] = {}
    """Run at each checkpoint: a list such as [rm_bench], or benchmarks.NAME.data= with bench's keys beside it."""

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _write_out(cls, value: Any) -> Any:
        return shorthands.benchmarks(value, BENCHMARK_NAMES)


class Benchmarking(TrainerCallback):
    """All ranks share the work. A policy's `reference` is run once, before the first step of each start."""

    def __init__(self, trainer: RunTrainer, evaluations: Evaluations, reference: str | None = None) -> None:
        self._trainer, self._evaluations, self._reference = trainer, evaluations, reference
        for_policy = Encoder(trainer.chat, partial(implicit_tokens, trainer.chat), ("implicit",), (implicit_tokens,))
        encode = for_policy if reference else trainer.chat.for_scorer
        self._tokens = {name: tokenise(name, own.groups, encode) for name, own in evaluations.items()}
        self._baseline: dict[str, list[list[float]]] = {}
        self._last_step = 0
        if evaluations:
            trainer.add_callback(self)

    def summary(self) -> dict[str, Any]:
        """The figures of the step whose weights are in model/."""
        args, state = self._trainer.args, self._trainer.state
        step = (args.load_best_model_at_end and state.best_global_step) or state.global_step
        rows = [row for row in read_jsonl(self._trainer.run.path / BENCHMARKS_FILE) if row["step"] == step]
        return {"benchmarks": {row.pop("name"): row for row in rows}} if rows else {}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._last_step = trainer.state.global_step
        if self._reference:
            with trainer.reference_named(self._reference) as reference, reference.model() as model:
                self._baseline = {name: self._numbers(model, name, response_logprobs) for name in self._tokens}
                del model

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        """Before the checkpoint is written, so that a resumed run has the figures of every checkpoint."""
        if control.should_save or control.should_training_stop:
            self.on_save(args, state, control)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        """A checkpoint may also be written for being the best, which is known only after the step's end."""
        if state.global_step > self._last_step:
            self._last_step = state.global_step
            for name in self._evaluations:
                self._measure(name, state.global_step)

    def _measure(self, name: str, step: int) -> None:
        trainer = self._trainer
        values = self._numbers(trainer.network, name, response_logprobs if self._reference else sequence_scores)
        if not trainer.is_world_process_zero():
            return
        if self._reference:
            both = zip(values, self._baseline[name], strict=True)
            values = [[a - b for a, b in zip(ours, theirs, strict=True)] for ours, theirs in both]
        truncated = (group.tokens.truncated for group in self._tokens[name])
        scores = [[Score.of(value, cut) for value in own] for own, cut in zip(values, truncated, strict=True)]
        summary = self._evaluations[name].summary(scores)
        trainer.run.append(BENCHMARKS_FILE, [{"step": step, "name": name} | summary])
        overall = summary["overall"]
        metrics = {"overall": overall["value"], "overall_low": overall["low"], "overall_high": overall["high"]}
        metrics |= {f"{part}/{label}": own["value"] for part in LOGGED for label, own in summary.get(part, {}).items()}
        trainer.run.log_metrics({"step": step} | {f"bench/{name}/{key}": value for key, value in metrics.items()})

    def _numbers(self, model: nn.Module, name: str, compute: Callable) -> list[list[float]]:
        return self._trainer.over_groups(name, self._tokens[name], partial(self._trainer.numbers, model, compute))
