"""Benchmarks at each checkpoint, on the weights in memory: a reward model's scores, or a policy's implicit reward."""

from collections.abc import Callable
from operator import sub
from typing import Any

from pydantic import field_validator
from torch import nn
from transformers import TrainerCallback, TrainerControl

from ...core import ranks, shorthands
from ...core.config import Config
from ...core.files import read_jsonl
from ...core.run_folder import BENCHMARKS_FILE
from ...data.benchmarks import BENCHMARK_NAMES, BenchmarkConfig
from ...models.passes import response_logprobs, sequence_scores
from ...rewards.interface import Evaluations, Score
from ..engine.inference import reference_named, values_by, values_of_rows
from ..engine.tokenised import tokenise
from ..engine.trainer import Engine
from ..summary import TrainingSummary, with_interval

LOGGED = ("categories", "languages", "difficulty")


class BenchmarkedConfig(Config):
    benchmarks: dict[str, BenchmarkConfig] = {}
    """Run at each checkpoint: a list such as [rm_bench], or benchmarks.NAME.data= with bench's keys beside it."""

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _write_out(cls, value: Any) -> Any:
        return shorthands.benchmarks(value, BENCHMARK_NAMES)


class Benchmarking(TrainerCallback):
    """Runs the benchmarks on all ranks. A policy's `reference` is run once, before the first step of each start."""

    def __init__(self, engine: Engine, evaluations: Evaluations, reference: str | None = None) -> None:
        self._engine, self._evaluations, self._reference = engine, evaluations, reference
        encode = engine.chat.for_implicit_reward if reference else engine.chat.for_scorer
        self._rows = {name: tokenise(name, evaluation.groups, encode) for name, evaluation in evaluations.items()}
        self._log_ref: dict[str, list[list[float]]] = {}
        self._last_step = 0

    def summary(self) -> TrainingSummary:
        """The figures of the step whose weights are in model/."""
        args, state = self._engine.args, self._engine.state
        step = (args.load_best_model_at_end and state.best_global_step) or state.global_step
        rows = [row for row in read_jsonl(self._engine.run.path / BENCHMARKS_FILE) if row["step"] == step]
        return {"benchmarks": {row.pop("name"): row for row in rows}} if rows else {}

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._last_step = self._engine.state.global_step
        if self._reference:
            with reference_named(self._engine, self._reference) as reference, reference.model() as model:
                self._log_ref = {name: self._values(model, name, response_logprobs) for name in self._rows}
                del model

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        """Measure before a checkpoint is written, so that a resumed run has the figures of every checkpoint."""
        if control.should_save or control.should_training_stop:
            self.on_save(args, state, control)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: TrainerControl, **kwargs: Any) -> None:
        """Measure a checkpoint that was written for being the best, which is known only after the step's end."""
        if state.global_step > self._last_step:
            self._last_step = state.global_step
            for name in self._evaluations:
                self._measure(name, state.global_step)

    def _measure(self, name: str, step: int) -> None:
        engine = self._engine
        values = self._values(engine.model, name, response_logprobs if self._reference else sequence_scores)
        if not ranks.is_first():
            return
        if self._reference:
            values = [list(map(sub, *both)) for both in zip(values, self._log_ref[name], strict=True)]
        scores = []
        for row, row_values in zip(self._rows[name], values, strict=True):
            scores.append([Score.of(value, row.tokens.truncated) for value in row_values])
        summary = dict(self._evaluations[name].summary(scores))
        engine.run.append(BENCHMARKS_FILE, [{"step": step, "name": name} | summary])
        metrics = with_interval("overall", summary["overall"])
        for part in LOGGED:
            metrics |= {f"{part}/{label}": estimate["value"] for label, estimate in summary.get(part, {}).items()}
        engine.run.log_metrics({"step": step} | {f"bench/{name}/{key}": value for key, value in metrics.items()})

    def _values(self, model: nn.Module, name: str, compute: Callable) -> list[list[float]]:
        return values_of_rows(self._engine, name, self._rows[name], values_by(self._engine, model, compute))
