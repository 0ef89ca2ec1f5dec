"""From a recipe's keys to its job and that job's typed config, and back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeGuard, cast

from ..core.errors import Problem, UserError, as_user_error, problems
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
    """The typed config of a recipe's keys, whose `job` says which. `prefix` is where they stand in a loop's recipe."""
    from pydantic import ValidationError

    job = load_job(job_name(keys, prefix))
    # A recipe sets a required key to null to show that it is needed.
    unset = {name for name, field in job.config.model_fields.items() if field.is_required() and keys.get(name) is None}
    try:
        return job.config.model_validate({key: value for key, value in keys.items() if key not in {"job", *unset}})
    except ValidationError as error:
        found = [_with_suggestion(problem, job, keys, prefix) for problem in problems(error, prefix, job.config)]
        raise as_user_error(found) from error


def _with_suggestion(problem: Problem, job: Job, keys: dict[str, Any], prefix: str) -> Problem:
    """Add to the problem of an unknown key the key that it may have meant."""
    if not problem.is_unknown:
        return problem
    name, reward = problem.key.removeprefix(prefix), keys.get("reward")
    reward_kind = reward.get("kind") if isinstance(reward, dict) else None
    meant = suggestion(job.name, name.replace(".sources.0.", "."), reward_kind)
    if not meant and job.config.trains and name in cast("TrainConfig", job.config).trainer_fields:
        meant = f"trainer.{name}"
    if not meant and job.stages and "." not in name:
        meant = f"stages.NAME.{name}"
    return problem._replace(cause=f"{problem.cause}. Did you mean {prefix}{meant}?") if meant else problem


def as_recipe(config: JobConfig) -> dict[str, Any]:
    """Every key with its value: what `validate` turns back into this config."""
    return {"job": job_of(config).name} | config.model_dump(mode="json")
