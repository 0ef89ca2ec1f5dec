"""What a training job writes to disk, calculated from a model's sizes. docs/scaling.md gives the rules."""

import shutil
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from .memory import Setting


def checkpoint_bytes(trained: int, setting: Setting) -> int:
    """The fp32 weights and the optimiser. DeepSpeed adds its masters, and below stage 3 its own copy of the weights."""
    of_deepspeed = 4 + (setting.width if setting.stage < 3 else 0) if setting.zero else 0
    return trained * (4 + setting.optimiser_bytes + of_deepspeed)


def most_bytes(checkpoint: int, model: int, trainer: Mapping[str, Any], steps: int, steps_per_epoch: int) -> int:
    """At the fullest moment: an old checkpoint goes only when a new one is whole, and `model/` is written last."""
    strategy, interval = trainer.get("save_strategy", "steps"), trainer["save_steps"]
    interval = steps_per_epoch if strategy == "epoch" else interval if interval >= 1 else ceil(interval * steps)
    saves = ceil(steps / interval) if interval and strategy != "no" else 0
    kept = (trainer["save_total_limit"] or saves) + bool(trainer.get("load_best_model_at_end"))
    return (kept + 1) * checkpoint if saves > kept else saves * checkpoint + model


def free_bytes(folder: str) -> int:
    """On the disk of a folder that may not exist yet."""
    path = Path(folder).expanduser().absolute()
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free
