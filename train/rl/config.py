"""The keys of the jobs that align a policy on its own samples."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from ...core.errors import InvalidKeyError
from ...rewards.registry import RewardConfig
from ..callbacks.policy import AlignmentConfig
from ..rollouts.config import TrainingSampling
from .shaping import ShapingConfig


class OnPolicyConfig(ShapingConfig, AlignmentConfig):
    trainer_defaults: ClassVar[dict[str, Any]] = {"learning_rate": 1e-6}
    short_keys: ClassVar[dict[str, str]] = {"eval_data": "monitor.data"}

    reward: RewardConfig
    sampling: TrainingSampling

    @property
    def rollouts(self) -> TrainingSampling:
        """`sampling`, with what trainer.use_vllm means for it."""
        return self.sampling.with_trls_keys(self.trainer)

    @property
    def uses_vllm(self) -> bool:
        return self.rollouts.uses_vllm

    @property
    def needs_reference(self) -> bool:
        """Whether the steps run the reference, for a penalty or only to log the KL."""
        return True

    @model_validator(mode="before")
    @classmethod
    def _held_out(cls, keys: Any) -> Any:
        """`eval_data` is short for monitor.data."""
        if isinstance(keys, dict) and keys.get("eval_data") and isinstance(monitor := keys.get("monitor", {}), dict):
            if monitor.get("data"):
                raise InvalidKeyError("is short for monitor.data. Use one or the other", key="eval_data")
            keys = dict(keys)
            keys["monitor"] = monitor | {"data": keys.pop("eval_data")}
        return keys

    @model_validator(mode="after")
    def _one_engine(self) -> Self:
        self.rollouts.check_at("sampling")
        if self.monitor.sampling.uses_vllm:
            raise InvalidKeyError(
                "the monitor samples as the steps do. Set the same key of `sampling`", "monitor.sampling"
            )
        return self

    @model_validator(mode="after")
    def _has_something_to_compare(self) -> Self:
        if self.monitor.training_reward:
            raise InvalidKeyError("is for `dpo`. Here it is `reward`", key="monitor.training_reward")
        if self.trainer.get("eval_strategy", "no") != "no" or self.trainer.get("eval_on_start"):
            raise InvalidKeyError("there is no evaluation here but the monitor's. Set monitor.every", key="trainer")
        if self.reward.compares and self.sampling.n < 2:
            raise InvalidKeyError(
                "must be at least 2, since this reward compares a prompt's responses", key="sampling.n"
            )
        return self
