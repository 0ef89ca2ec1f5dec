"""Weights & Biases, where a recipe asks for it."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from ..data.config import JobConfig
from ..data.errors import UserError, first_line
from ..data.records import digest
from ..data.run_folder import RunFolder
from .jobs import as_recipe


@contextmanager
def tracked(config: JobConfig, run: RunFolder) -> Generator[None]:
    """Send the run's metrics as they are logged, and its summary at the end. A loop's stages are runs of their own."""
    keys = as_recipe(config)
    if config.wandb.mode == "disabled" or keys["job"] == "loop":
        yield
        return
    import wandb

    folder = run.path.resolve()
    try:
        tracker: Any = wandb.init(
            **config.wandb.model_dump(),
            dir=folder,
            name=f"{folder.parent.name}/{folder.name}",
            id=digest([str(folder), (run.record() or {})["identity"]]),
            resume="allow" if config.wandb.mode == "online" else None,
            job_type=keys["job"],
            config=keys,
        )
    except wandb.Error as error:
        raise UserError(f"wandb: {first_line(error)}") from error
    with tracker:
        tracker.define_metric("*", step_metric="step")
        run.metric_listeners.append(tracker.log)
        yield
        tracker.summary.update(run.summary())
