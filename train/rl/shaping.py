"""From a reward's scores to what an on-policy method maximises: scaling, clipping, and the two penalties."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ...core.config import Config
from ...core.files import read_json, write_json

STATE_FILE = "shaping-v1.json"
LARGEST_KL_ERROR = 0.2


class ShapingConfig(Config):
    reward_scaling: Literal["none", "running"] = "none"
    """`running` brings scores to mean 0 and deviation 1 over all rollouts so far."""
    reward_clip: float | None = Field(default=None, gt=0)
    """Hold each score, after scaling, within plus or minus this."""
    missing_end_penalty: float = Field(default=0, ge=0)
    """Taken off the score, after clipping, of a response that was cut off before its end of turn."""
    kl_coef: float = Field(default=0.05, ge=0)
    """The penalty for each nat of log π/π_ref; with `kl_target`, its first value."""
    kl_target: float | None = Field(default=None, gt=0)
    """Adapt `kl_coef` after each step, so that a response's KL comes to this many nats."""
    kl_horizon: int = Field(default=10_000, ge=1)
    """With `kl_target`: the coefficient changes by at most about a fifth over this many rollouts."""

    @model_validator(mode="after")
    def _can_adapt(self) -> Self:
        if self.kl_target and not self.kl_coef:
            raise ValueError("`kl_target` multiplies `kl_coef`, which must be above 0")
        return self


@dataclass
class State:
    kl_coef: float
    count: int = 0
    mean: float = 0.0
    squares: float = 0.0  # Of the scores' distances from the mean.


class Shaping:
    def __init__(self, config: ShapingConfig) -> None:
        self._config, self.state = config, State(config.kl_coef)

    def observe(self, scores: Sequence[float]) -> None:
        """Add a step's raw scores to the running moments, by Welford's update, which is exact at any mean."""
        state = self.state
        for score in scores:
            state.count, distance = state.count + 1, score - state.mean
            state.mean += distance / state.count
            state.squares += distance * (score - state.mean)

    def scaled(self, score: Any) -> Any:
        """Apply `reward_scaling` to a number, or to a tensor of them."""
        if self._config.reward_scaling == "none":
            return score
        return (score - self.state.mean) / ((self.state.squares / self.state.count) ** 0.5 or 1)

    def shaped(self, score: float, finished: bool) -> float:
        config, score = self._config, self.scaled(score)
        if config.reward_clip:
            score = max(-config.reward_clip, min(config.reward_clip, score))
        return score - config.missing_end_penalty * (not finished)

    def adapt(self, kl: float, rollouts: int) -> None:
        """Move `kl_coef` as Ziegler et al. (2019) do: β ← β (1 + clip(KL/target − 1, ±0.2) · rollouts/horizon)."""
        if target := self._config.kl_target:
            error = max(-LARGEST_KL_ERROR, min(LARGEST_KL_ERROR, kl / target - 1))
            self.state.kl_coef *= 1 + error * min(1, rollouts / self._config.kl_horizon)

    def save(self, checkpoint: Path) -> None:
        write_json(checkpoint / STATE_FILE, asdict(self.state))

    def load(self, checkpoint: Path) -> None:
        if self._config.kl_target or self._config.reward_scaling != "none":  # Nothing else reads the state.
            fixed = {} if self._config.kl_target else {"kl_coef": self._config.kl_coef}  # It may have been changed.
            self.state = State(**read_json(checkpoint / STATE_FILE) | fixed)
