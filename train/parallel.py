"""The `launch` and `deepspeed` keys."""

import importlib.util
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from ..data.config import Config
from ..data.errors import UserError, first_line
from ..data.files import read_json

# `auto` takes the value of the matching `trainer` key.
FROM_TRAINER = {
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
}
# The trainer packs and accumulates by itself, so to DeepSpeed a step is one batch of one.
BATCH_KEYS = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}
ZERO2 = {"zero_optimization": {"stage": 2}}


class LaunchConfig(Config):
    kind: Literal["local"] = "local"
    processes: int = Field(default=1, ge=1)
    """Training processes on this machine: one for each GPU, or CPU ranks where there is none."""


class DeepSpeedConfig(Config):
    kind: Literal["none", "zero2"] = "none"
    """`zero2` shards the optimiser's state and the gradients over the processes."""
    config: str | None = None
    """Your own DeepSpeed JSON, of ZeRO stage 2 at most, in place of a preset."""

    def settings(self) -> dict[str, Any] | None:
        if self.kind == "none" and self.config is None:
            return None
        if importlib.util.find_spec("deepspeed") is None:
            raise UserError("DeepSpeed is not installed. Install prefloop with its `deepspeed` extra")
        return FROM_TRAINER | (ZERO2 if self.config is None else self._own_settings(self.config)) | BATCH_KEYS

    def sharding(self, processes: int) -> str:
        if (settings := self.settings()) is None:
            return "no DeepSpeed"
        return f"ZeRO-{settings.get('zero_optimization', {}).get('stage', 0)} and launch.processes={processes}"

    def identity(self) -> dict[str, Any]:
        try:
            settings = self.settings() or {}
        except UserError as error:
            raise UserError(f"{'kind' if self.config is None else 'config'}: {error}") from error
        keys = ("optimizer", "scheduler", *FROM_TRAINER)
        return {key: settings[key] for key in keys if key in settings and settings[key] != FROM_TRAINER.get(key)}

    def _own_settings(self, path: str) -> dict[str, Any]:
        if self.kind != "none":
            raise UserError(f"cannot be combined with deepspeed={self.kind}")
        try:
            settings = dict(read_json(Path(path).expanduser()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{path}: {first_line(error)}") from error
        if settings.get("zero_optimization", {}).get("stage", 0) not in (0, 1, 2):
            raise UserError(f"{path}: ZeRO stage 3 is not supported")
        if fixed := [key for key in BATCH_KEYS if settings.get(key, "auto") != "auto"]:
            raise UserError(f'{path}: `{fixed[0]}` follows from `batch_size`. Remove it, or set it to "auto"')
        return settings
