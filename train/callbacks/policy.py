"""Training a policy under the monitor and benchmarks, as every job that aligns one does."""

from typing import Self

from pydantic import model_validator

from ...core.errors import InvalidKeyError
from ...models.loading.locations import OptionalModelName
from ...rewards.interface import Evaluations
from ..engine.config import TrainConfig
from ..engine.trainer import Engine
from ..summary import TrainingSummary
from .benchmarking import BenchmarkedConfig, Benchmarking
from .monitor import Monitor
from .monitor_prompts import MonitorConfig, MonitorPrompts


class AlignmentConfig(BenchmarkedConfig, TrainConfig):
    monitor: MonitorConfig = MonitorConfig()
    reference: OptionalModelName = None
    """The model to stay close to; by default the starting model."""

    @model_validator(mode="after")
    def _monitor_fits(self) -> Self:
        if self.monitor.best and self.trainer.keys() & {"load_best_model_at_end", "metric_for_best_model"}:
            raise InvalidKeyError(
                "the `trainer` keys choose a best checkpoint too. Use one or the other", key="monitor.best"
            )
        self.monitor.sampling.check_at("monitor.sampling")
        return self

    @property
    def uses_vllm(self) -> bool:
        return self.monitor.sampling.uses_vllm

    @property
    def reference_model(self) -> str:
        return self.reference or self.model

    @property
    def measures_against_reference(self) -> bool:
        """The monitor's KL and a benchmark's implicit reward need the reference, whatever the loss is."""
        return bool(self.monitor.data or self.benchmarks)


def fit_policy(
    engine: Engine, config: AlignmentConfig, monitored: MonitorPrompts | None, evaluations: Evaluations
) -> TrainingSummary:
    """Train, and return what the monitor and the benchmarks have measured."""
    # The monitor comes first, since it may ask for a checkpoint, which is then benchmarked.
    callbacks: list[Monitor | Benchmarking] = [Monitor(monitored, engine, config.reference_model)] if monitored else []
    if evaluations:
        callbacks.append(Benchmarking(engine, evaluations, config.reference_model))
    engine.args.load_best_model_at_end |= bool(config.monitor.best)
    engine.fit(*callbacks)
    summary: TrainingSummary = {}
    for callback in callbacks:
        summary |= callback.summary()
    return summary
