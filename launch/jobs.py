"""The jobs by name. Their modules are imported on demand, since most need torch."""

from __future__ import annotations

import re
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.errors import UserError, explain
from .cli.help import suggestion

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from ..core.config import JobConfig


class Job(NamedTuple):
    """A module with the function `name(config, run) -> summary`, and its config class `NameConfig`.

    A job without a `folder` gets no run. One with the key `benchmarks` also gets their evaluations.
    """

    name: str
    module: str
    folder: bool = True

    @property
    def config_name(self) -> str:
        return f"{self.name.title().replace('_', '')}Config"

    def config_type(self) -> type[JobConfig]:
        return getattr(import_module(self.module, __package__), self.config_name)

    def forecast(self, config: JobConfig) -> dict[str, Any]:
        return import_module(self.module, __package__).forecast(config)

    def dry_run(self, config: JobConfig) -> dict[str, Any]:
        if hasattr(config, "trainer"):
            return {"plan": import_module("..train.dry_run.plan", __package__).plan(self.name, config)}
        return {"forecast": self.forecast(config)}

    def earlier_jobs(self, config: JobConfig, run: Any) -> list[JobConfig]:
        """Those that must have finished in its folder before it starts."""
        plan = getattr(import_module(self.module, __package__), "earlier_jobs", None)
        return plan(config, run) if plan else []

    def function(self) -> Callable[..., dict[str, Any]]:
        return getattr(import_module(self.module, __package__), self.name)


JOBS = {
    job.name: job
    for job in (
        Job("doctor", ".doctor.job", folder=False),
        Job("inspect", "..eval.inspection"),
        Job("questions", "..train.questions"),
        Job("sft", "..train.sft"),
        Job("rm", "..train.rm"),
        Job("genrm", "..train.genrm"),
        Job("export", "..train.export"),
        Job("serve", "..rewards.serving.serve", folder=False),
        Job("score", "..rewards.scoring"),
        Job("pairs", "..train.pairs"),
        Job("dpo", "..train.dpo"),
        Job("ppo", "..train.ppo"),
        Job("rloo", "..train.rloo"),
        Job("bench", "..eval.bench"),
        Job("style", "..eval.style"),
        Job("judge_check", "..eval.judge_check"),
        Job("compare", "..eval.compare"),
        Job("report", "..eval.report"),
        Job("loop", ".loop"),
    )
}


def job_named(name: Any, prefix: str = "") -> Job:
    if not isinstance(name, str) or name not in JOBS:
        advice = "" if name or prefix else ". A recipe of your own starts with a line such as `defaults: [dpo, _self_]`"
        raise UserError(f"{prefix}job: must be one of {', '.join(JOBS)}{advice}")
    return JOBS[name]


def job_of(config: JobConfig) -> Job:
    names = [kind.__name__ for kind in type(config).__mro__]
    return next(job for job in JOBS.values() if job.config_name in names)


def validate(keys: dict[str, Any], prefix: str = "") -> JobConfig:
    """The typed config of a recipe's keys, whose `job` says which."""
    from pydantic import ValidationError

    config_type = job_named(keys.get("job"), prefix).config_type()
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
            "\n".join(_with_suggestion(line, keys["job"], prefix, kind) for line in message.splitlines())
        ) from error


def _with_suggestion(line: str, job: str, prefix: str, reward: str | None) -> str:
    name, unknown, _ = line.removeprefix(prefix).partition(": is not a known key")
    meant = unknown and suggestion(job, name.replace(".sources.0.", "."), reward)
    if unknown and not meant and name in getattr(JOBS[job].config_type(), "trainer_fields", ()):
        meant = f"trainer.{name}"
    if unknown and not meant and job == "loop" and "." not in name:
        meant = f"stages.NAME.{name}"
    return f"{line}. Did you mean {prefix}{meant}?" if meant else line


def as_recipe(config: JobConfig) -> dict[str, Any]:
    """Every key with its value: what `validate` turns back into this config."""
    return {"job": job_of(config).name} | config.model_dump(mode="json")
