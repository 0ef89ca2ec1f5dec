"""From a loop's keys to the config of each stage in each round."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import Field

from ..core import shorthands
from ..core.config import STAGE_REFERENCE, JobConfig, PaidJobConfig, QuantizationConfig
from ..core.errors import UserError
from ..core.job import MODULES, Job, load_job
from ..eval.compare import CompareConfig
from ..eval.gates import Candidate, Gates
from ..models.chat.template import ChatConfig
from ..models.loading.adapters import LoraConfig
from ..models.sampling.generation import derived_seed
from ..train.callbacks.policy import AlignmentConfig
from ..train.engine.config import TrainConfig
from ..train.engine.parallel import DeepSpeedConfig
from .jobs import job_name, validate

# These describe the loop's policy, so they do not reach a stage that names another model.
POLICY_KEYS = {"model", "max_length", "quantization", *ChatConfig.model_fields}
Stages = dict[str, JobConfig]


class StagesConfig(QuantizationConfig, ChatConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    model: str | None = None
    """The starting policy, and the model of each stage that names none."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response."""
    lora: LoraConfig | None = None
    """`none` trains all weights, and `default` trains adapters."""
    deepspeed: DeepSpeedConfig = DeepSpeedConfig()
    stages: dict[str, dict[str, Any] | None]
    """Each stage's `job` and that job's keys. `stage:NAME` is an earlier stage's folder, and null skips a stage."""
    rounds: int = Field(default=1, ge=1, le=1000)
    """How often the stages run, each time from the newest promoted policy."""
    promote: str | None = None
    """The stage whose policy a round puts forward; by default the last `dpo`, `kto`, `ppo`, `rloo` or `grpo`."""
    gates: Gates = Gates()

    @property
    def promotes(self) -> bool:
        return self.rounds > 1 or self.promote is not None or self.gates != Gates()

    def stage_configs(
        self, folder: Path | None = None, earlier: Sequence[Stages] = (), policy: str | None = None
    ) -> Stages:
        """Each stage's config for the next round.

        With a folder, each stage gets its place in it, and `stage:NAME` becomes that path. `earlier` is the rounds so
        far, and `policy` the folder of the newest promoted one. A stage to which a round brings nothing new keeps its
        last folder.
        """
        configs: Stages = {}
        renewed = self.renewed() if earlier else ()
        for name, keys in self._stage_keys().items():
            if folder and "rounds" in dict(STAGE_REFERENCE.findall(str(keys.get("data")))):
                keys["data"] = _with_all_rounds(keys["data"], [*earlier, configs])
            keys = _with_references(keys, partial(self._resolve, stage=name, before=configs, placed=bool(folder)))
            if name in renewed:
                keys["seed"] = derived_seed(keys["seed"], "round", len(earlier))
                keys["model"] = policy or keys["model"]
            last, prefix = earlier[-1][name] if earlier else None, f"stages.{name}."
            if last and validate(keys | {"out": last.out}, prefix) == last:
                configs[name] = last
            else:
                folder_name = f"{name}.round{len(earlier) + 1}" if earlier else name
                configs[name] = validate(keys | {"out": folder and str(folder / folder_name)}, prefix)
        return configs

    def _resolve(self, reference: str, stage: str, before: Stages, placed: bool) -> str:
        """Check a reference that `stage` makes. Once stages are `placed` in folders, give the folder that it means."""
        kind, _, other = reference.partition(":")
        if kind == "stage" and other not in before:
            raise UserError(f"stage:{other} is not an earlier stage", key=f"stages.{stage}")
        if kind == "rounds" and (not self.stages.get(other) or other == stage):
            raise UserError(f"rounds:{other} is not another stage", key=f"stages.{stage}")
        if kind == "rounds" and placed:
            raise UserError(f"rounds:{other} can only be a source of `data`", key=f"stages.{stage}")
        return str(before[other].out) if placed else reference

    def candidate(self) -> Candidate:
        """The stage whose policy a round puts forward, and where the gates find its measurements."""
        stages = self._stage_keys()
        aligning = [name for name, keys in stages.items() if load_job(keys["job"]).aligns_policy]
        if not aligning or (promoted := self.promote or aligning[-1]) not in aligning:
            jobs = [name for name in MODULES if load_job(name).aligns_policy]
            raise UserError(f"must be a stage whose job is one of {', '.join(jobs)}", key="promote")
        configs = self.stage_configs()
        chain = [promoted]  # The aligning stages that lead to it, each of which starts from the one before.
        while (found := STAGE_REFERENCE.fullmatch(stages[chain[0]]["model"])) and found[2] in aligning:
            chain.insert(0, found[2])
        monitored = {name: _is_monitored(configs[name]) for name in chain}
        return Candidate(promoted, monitored, _comparison_of(promoted, configs))

    def start(self) -> str:
        """The policy from which the aligning starts."""
        first_aligning = next(iter(self.candidate().monitored))
        return self._stage_keys()[first_aligning]["model"]

    def renewed(self) -> list[str]:
        """The stages that take the newest policy in later rounds. Reward models keep their base."""
        start = self.start()
        return [
            name
            for name, keys in self._stage_keys().items()
            if keys.get("model") in (start, {"model": start}) and not load_job(keys["job"]).trains_reward_model
        ]

    def _stage_keys(self) -> dict[str, dict[str, Any]]:
        """The keys of each stage that is not skipped, with the loop's as their defaults."""
        return {name: self._with_defaults(name, keys) for name, keys in self.stages.items() if keys is not None}

    def _with_defaults(self, name: str, keys: dict[str, Any]) -> dict[str, Any]:
        job = _job_of_stage(name, keys)
        model = keys.get("model")
        has_other_model = model not in (None, self.model) and not STAGE_REFERENCE.fullmatch(str(model))
        inherited = set(job.config.model_fields) - {"out"}
        if has_other_model or not job.inherits_policy:
            inherited -= POLICY_KEYS
        if not job.config.trains:  # There it would quantise rewards and judges too. An adapter remembers its own.
            inherited.discard("quantization")
        defaults = self.model_dump(include=inherited, exclude_none=True)
        if issubclass(job.config, TrainConfig) and not job.config.splits_rows:
            del defaults["deepspeed"]["sequence_parallel"]
        return defaults | keys | {"launch": self._launch(job, keys.get("launch") or {})}

    def _launch(self, job: Job, stage_launch: Any) -> Any:
        """The stage's resources, key by key over those of the loop that its job can use."""
        if not isinstance(stage_launch, dict) or not isinstance(sbatch := stage_launch.get("sbatch", {}), dict):
            return stage_launch  # Validation will say what is wrong with it.
        unusable = set() if job.config.has_ranks else {"processes", "nodes"}
        if job.config.trains:
            unusable.add("devices")
        launch = self.launch.model_dump(exclude=unusable)
        return launch | stage_launch | {"sbatch": launch["sbatch"] | sbatch, "wait": True}


def _job_of_stage(name: str, keys: dict[str, Any]) -> Job:
    """The stage's job. Refuses what cannot be a stage."""
    key = f"stages.{name}"
    if not re.fullmatch(r"[\w-]+", name) or name in ("progress", "wandb"):
        raise UserError("choose another name, of letters, digits, _ and -", key=key)
    job = load_job(job_name(keys, f"{key}."))
    if not job.ends:
        raise UserError(f"`{job.name}` never ends, so it cannot be a stage", key=key)
    if not job.has_folder:
        raise UserError(f"`{job.name}` writes no run folder, so it cannot be a stage", key=key)
    if job.stages or keys.keys() & {"out", "dry_run"}:
        raise UserError("a stage is no loop, and `out` and `dry_run` are set for the whole loop", key=key)
    return job


def _is_monitored(config: JobConfig) -> bool:
    return isinstance(config, AlignmentConfig) and config.monitor.data is not None


def _comparison_of(stage: str, configs: Stages) -> tuple[str, str] | None:
    """The first `compare` stage that has this stage's policy among its `policies`, and the policy's name there."""
    for name, config in configs.items():
        if isinstance(config, CompareConfig):
            for policy_name, policy in config.policies.items():
                if policy.model == f"stage:{stage}":
                    return name, policy_name
    return None


def _with_all_rounds(data: Any, rounds: Sequence[Stages]) -> dict[str, Any]:
    """Replace a source `rounds:NAME` by one for each folder that the stage NAME has so far."""
    sources = []
    for source in shorthands.sources(data)["sources"]:
        found = STAGE_REFERENCE.fullmatch(str(source["path"]))
        if found and found[1] == "rounds":
            folders = dict.fromkeys(stages[found[2]].out for stages in rounds if found[2] in stages)
            sources += [source | {"path": folder} for folder in folders]
        else:
            sources.append(source)
    return {"sources": sources}


def _with_references(value: Any, resolve: Callable[[str], str]) -> Any:
    """A copy of `value` in which each `stage:NAME` and `rounds:NAME`, at any depth, is resolved."""
    if isinstance(value, dict):
        return {key: _with_references(item, resolve) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, resolve) for item in value]
    return resolve(value) if isinstance(value, str) and STAGE_REFERENCE.fullmatch(value) else value
