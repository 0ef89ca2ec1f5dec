"""The keys that join a run's identity when its model is the best of its checkpoints: those that say which there are."""

from collections.abc import Mapping
from typing import Any

CHOOSES_BEST = "trainer.load_best_model_at_end"
DEFAULTS = {"save_steps": 100, "logging_steps": 1}
FIELDS = ("save_strategy", "save_steps", "eval_strategy", "eval_steps", "eval_delay")


def candidate_keys(trainer: Mapping[str, Any]) -> dict[str, Any]:
    """The `trainer` keys that decide which steps compete, where they are not at their default."""
    if not trainer.get("load_best_model_at_end"):
        return {}
    names = FIELDS if "eval_steps" in trainer else (*FIELDS, "logging_steps")  # Which is then the interval.
    return {f"trainer.{name}": trainer[name] for name in names if trainer.get(name) not in (None, DEFAULTS.get(name))}


def without_candidate_keys(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The identity that the first release gave such a run, or a loop with one."""
    endings = tuple(f"trainer.{name}" for name in (*FIELDS, "logging_steps"))
    return {key: value for key, value in identity.items() if not key.endswith(endings)}
