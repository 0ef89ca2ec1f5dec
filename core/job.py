"""The record that declares a job. Each job's module has one, as `JOB`, beside its config class."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import UserError

if TYPE_CHECKING:  # --help reads MODULES, and should not wait for pydantic or numpy.
    from ..stats.intervals import Estimate
    from .config import JobConfig
    from .run_folder import RunFolder

Summary = dict[str, Any]
"""What a run writes to summary.json."""
Findings = Iterable[tuple[str, "Estimate"]]
"""A run's headline estimates, each with the words that name it."""


@dataclass(frozen=True)
class Job:
    """All that the command, the runner, loops and reports know of a job. None of them asks for its name."""

    name: str
    config: type[JobConfig]
    function: Callable[..., Mapping[str, Any]]
    """Takes the config and the run's folder. A job with the key `benchmarks` also takes their `evaluations`."""
    findings: Callable[[Any], Findings] = lambda summary: ()
    """Picks the headline estimates from a summary."""
    plan: Callable[[Any], dict[str, Any]] | None = None
    """A training job's dry run: from its config to its steps, tokens and memory."""
    forecast: Callable[[Any], dict[str, Any]] | None = None
    """Another job's dry run: from its config to what it will spend, by the key of each LLM."""
    earlier_jobs: Callable[[Any, RunFolder], Iterable[JobConfig]] = lambda config, run: ()
    """The jobs that must finish, inside its folder, before it starts."""
    stages: Callable[[Any], Iterable[JobConfig]] | None = None
    """For a loop: from its config to those of its stages, which have the processes, devices and results."""
    only_shows_runs: bool = False
    """Whether all that it writes follows from other runs, so that a new run may take the place of an earlier one."""
    has_folder: bool = True
    """A job without a run folder takes its config alone."""
    show: Callable[[Summary], None] = lambda summary: None
    """Prints the summary of a job without a run folder, as the command's last act."""
    ends: bool = True
    """Whether it comes to an end by itself."""
    inherits_policy: bool = True
    """Whether, as a stage that names no `model`, it takes the loop's."""
    aligns_policy: bool = False
    """Whether it trains a policy that a loop's round can promote."""
    trains_reward_model: bool = False
    """Whether its `model` is a reward model's base, which a loop's later rounds do not replace."""
    leaves_out_problems: bool = False
    """Whether the duplicates, contradictions and leaks that its summary counts were left out of training."""
    validates_by_loss: bool = False
    """Whether its validation figures are losses, and not shares."""
    introduction: str = ""
    """What its section of a report says first: what the job does, and how to read its figures."""
    caveats: Callable[[Any], Iterable[tuple[int, str]]] = lambda summary: ()
    """Picks from a summary the counts of its troubles that no other job has, each with the plural that follows it."""
    conclusions: Callable[[Any], Iterable[str]] = lambda summary: summary.get("findings", ())
    """Says in a few sentences what a summary comes to, for a loop that concludes with this job."""


# Below the package `prefloop`. A module is imported only when its job is asked for, since most need torch.
MODULES = {
    "doctor": "launch.doctor.job",
    "inspect": "eval.inspection",
    "questions": "train.questions",
    "sft": "train.sft",
    "rm": "train.rm",
    "genrm": "train.genrm",
    "audit": "train.labelling.audit",
    "select": "train.labelling.select",
    "translate": "train.translating.translate",
    "export": "train.export",
    "serve": "rewards.serving.serve",
    "score": "rewards.scoring",
    "pairs": "train.pairs",
    "best_of": "train.best_of",
    "dpo": "train.dpo",
    "kto": "train.kto",
    "ppo": "train.ppo",
    "rloo": "train.rloo",
    "grpo": "train.grpo",
    "bench": "eval.bench",
    "style": "eval.style",
    "judge_check": "eval.judge_check",
    "compare": "eval.compare",
    "report": "eval.report",
    "loop": "launch.loop",
}


def load_job(name: str) -> Job:
    return import_module(f"prefloop.{MODULES[name]}").JOB


def job_of(config: JobConfig) -> Job:
    """The job that declares this config's class, or else the nearest of its base classes."""
    for config_type in type(config).__mro__:
        job = getattr(sys.modules.get(config_type.__module__), "JOB", None)
        if isinstance(job, Job) and job.config is config_type:
            if job.name not in MODULES:  # Ranks and reports find a job by its name.
                raise UserError(f"the job `{job.name}` is not listed in MODULES of prefloop.core.job")
            return job
    raise UserError(f"{type(config).__name__} is no job's config, and extends none")
