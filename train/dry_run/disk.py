"""What a training job writes to disk, calculated from a model's sizes."""

import shutil
from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from .memory import Setting


def checkpoint_bytes(trained: int, setting: Setting) -> int:
    """The size of one checkpoint of this many trained parameters."""
    per_parameter = 4 + setting.optimiser_bytes  # The weights are saved in fp32.
    if setting.zero:  # DeepSpeed adds its fp32 masters, and below stage 3 another copy of the weights.
        per_parameter += 4 + (setting.width if setting.stage < 3 else 0)
    return trained * per_parameter


def most_bytes(checkpoint: int, model: int, trainer: Mapping[str, Any], steps: int, steps_per_epoch: int) -> int:
    """The most that a run has on disk at once, given the sizes of a checkpoint and of the model.

    An old checkpoint goes only when a new one is whole, and `model/` is written last.
    """
    strategy, interval = trainer.get("save_strategy", "steps"), trainer["save_steps"]
    if strategy == "epoch":
        interval = steps_per_epoch
    elif interval < 1:  # A share of all steps.
        interval = ceil(interval * steps)
    saves = ceil(steps / interval) if interval and strategy != "no" else 0
    kept = (trainer["save_total_limit"] or saves) + bool(trainer.get("load_best_model_at_end"))
    return (kept + 1) * checkpoint if saves > kept else saves * checkpoint + model


def free_bytes(folder: str) -> int:
    """The free space on the disk of a folder, which may not exist yet."""
    path = Path(folder).expanduser().absolute()
    return shutil.disk_usage(next(parent for parent in (path, *path.parents) if parent.exists())).free
