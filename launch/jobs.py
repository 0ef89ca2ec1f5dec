"""From a recipe's keys to its job and that job's typed config, and back."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any, TypeGuard, cast

from ..core.errors import UserError, explain
from ..core.job import MODULES, Job, job_of, load_job
from .cli.help import suggestion

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from ..core.config import JobConfig
    from ..train.engine.config import TrainConfig


def job_name(keys: dict[str, Any], prefix: str = "") -> str:
    """The recipe's `job`, checked without importing that job's module."""
    name = keys.get("job")
    if not isinstance(name, str) or name not in MODULES:
        advice = "" if name or prefix else ". A recipe of your own starts with a line such as `defaults: [dpo, _self_]`"
        raise UserError(f"must be one of {', '.join(MODULES)}{advice}", key=f"{prefix}job")
    return name


def is_training(config: JobConfig) -> TypeGuard[TrainConfig]:
    """`isinstance(config, TrainConfig)`, without importing the trainers for a job that needs none."""
    return config.trains


def trainer_options(config: JobConfig) -> dict[str, Any]:
    """The keys under `trainer`. A job that does not train has none."""
    return config.trainer if is_training(config) else {}


def validate(keys: dict[str, Any], prefix: str = "") -> JobConfig:
    """The typed config of a recipe's keys, whose `job` says which."""
    from pydantic import ValidationError

    job = load_job(job_name(keys, prefix))
    config_type = job.config
    unset = {name for name, field in config_type.model_fields.items() if field.is_required() and keys.get(name) is None}
    try:
        return config_type.model_validate({key: value for key, value in keys.items() if key not in {"job", *unset}})
    except ValidationError as error:
        # pydantic puts a reward's kind into the path of its keys.
        message, reward = explain(error, prefix), keys.get("reward")
        kind = reward.get("kind") if isinstance(reward, dict) else None
        message = re.sub(rf"\breward\.{re.escape(str(kind))}(?=[.:])", "reward", message)
        message = re.sub(r"(monitor\.\w+_reward)\.\w+(?=[.:])", r"\1", message)
        message = re.sub(r"(reward\.base)\.\w+(?=[.:])", r"\1", message)
        message = re.sub(r"(reward(?:\.base)?\.parts\.[^.:]+)\.\w+(?=[.:])", r"\1", message)
        raise UserError(
            "\n".join(_with_suggestion(line, job, prefix, kind) for line in message.splitlines())
        ) from error


def _with_suggestion(line: str, job: Job, prefix: str, reward: str | None) -> str:
    name, unknown, _ = line.removeprefix(prefix).partition(": is not a known key")
    meant = unknown and suggestion(job.name, name.replace(".sources.0.", "."), reward)
    if unknown and not meant and job.config.trains and name in cast("TrainConfig", job.config).trainer_fields:
        meant = f"trainer.{name}"
    if unknown and not meant and job.stages and "." not in name:
        meant = f"stages.NAME.{name}"
    return f"{line}. Did you mean {prefix}{meant}?" if meant else line


def as_recipe(config: JobConfig) -> dict[str, Any]:
    """Every key with its value: what `validate` turns back into this config."""
    return {"job": job_of(config).name} | config.model_dump(mode="json")
