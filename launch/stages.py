"""From a loop's keys to the config of each stage in each round."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from pydantic import Field

from ..core.config import STAGE_REFERENCE, JobConfig, PaidJobConfig
from ..core.errors import UserError
from ..data.sources import DataConfig
from ..eval.findings import ALIGNING
from ..eval.gates import Candidate, Gates
from ..models.chat.template import ChatConfig
from ..models.loading.adapters import LoraConfig
from ..models.sampling.generation import derived_seed
from ..train.engine.parallel import DeepSpeedConfig
from .jobs import Job, job_named, validate
from .overrides import expanded

# These describe the loop's policy, so they do not reach a stage that names a model of its own.
POLICY_KEYS = {"model", "max_length", *ChatConfig.model_fields}
Stages = dict[str, JobConfig]


class StagesConfig(ChatConfig, PaidJobConfig):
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
    """The stage whose policy a round puts forward; by default the last `dpo`, `ppo` or `rloo`."""
    gates: Gates = Gates()

    @property
    def promotes(self) -> bool:
        return self.rounds > 1 or self.promote is not None or self.gates != Gates()

    def stage_configs(
        self, folder: Path | None = None, earlier: Sequence[Stages] = (), policy: str | None = None
    ) -> Stages:
        """With a folder, each stage gets its place in it, and `stage:NAME` becomes that path.

        `earlier` is the rounds so far, and `policy` the folder of the newest promoted one. A stage to which a
        round brings nothing new keeps its last folder.
        """
        configs: Stages = {}
        renewed = self.renewed() if earlier else ()
        for name, keys in self._keys().items():

            def place(reference: str, name: str = name) -> str:
                kind, _, other = reference.partition(":")
                if kind == "stage" and other not in configs:
                    raise UserError(f"stage:{other} is not an earlier stage", key=f"stages.{name}")
                if kind == "rounds" and (not self.stages.get(other) or other == name):
                    raise UserError(f"rounds:{other} is not another stage", key=f"stages.{name}")
                if kind == "rounds" and folder:
                    raise UserError(f"rounds:{other} can only be a source of `data`", key=f"stages.{name}")
                return str(configs[other].out) if folder else reference

            if folder and "rounds" in dict(STAGE_REFERENCE.findall(str(keys.get("data")))):
                keys["data"] = _grown(keys["data"], [*earlier, configs])
            keys = _with_references(keys, place)
            if name in renewed:
                keys |= {"seed": derived_seed(keys["seed"], "round", len(earlier))} | (
                    {"model": policy} if policy else {}
                )
            last, prefix = earlier[-1][name] if earlier else None, f"stages.{name}."
            if last and validate(keys | {"out": last.out}, prefix) == last:
                configs[name] = last
            else:
                own = f"{name}.round{len(earlier) + 1}" if earlier else name
                configs[name] = validate(keys | {"out": folder and str(folder / own)}, prefix)
        return configs

    def candidate(self) -> Candidate:
        stages = self._keys()
        aligning = [name for name, keys in stages.items() if keys["job"] in ALIGNING]
        if not aligning or (name := self.promote or aligning[-1]) not in aligning:
            raise UserError(f"must be a stage whose job is one of {', '.join(ALIGNING)}", key="promote")
        configs: dict[str, Any] = self.stage_configs()
        compared = [
            (stage, own)
            for stage in stages
            if stages[stage]["job"] == "compare"
            for own, policy in configs[stage].policies.items()
            if policy.model == f"stage:{name}"
        ]
        chain = [name]
        while (found := STAGE_REFERENCE.fullmatch(stages[chain[0]]["model"])) and found[2] in aligning:
            chain.insert(0, found[2])
        return Candidate(name, {own: bool(configs[own].monitor.data) for own in chain}, next(iter(compared), None))

    def start(self) -> str:
        """The policy from which the aligning starts."""
        return self._keys()[next(iter(self.candidate().monitored))]["model"]

    def renewed(self) -> list[str]:
        """The stages that work with that policy. Reward models keep their own base."""
        stages, start = self._keys(), self.start()
        return [
            name
            for name, keys in stages.items()
            if keys.get("model") in (start, {"model": start}) and keys["job"] not in ("rm", "genrm")
        ]

    def _keys(self) -> dict[str, dict[str, Any]]:
        return {name: self._with_defaults(name, expanded(own)) for name, own in self.stages.items() if own is not None}

    def _with_defaults(self, name: str, keys: dict[str, Any]) -> dict[str, Any]:
        if not re.fullmatch(r"[\w-]+", name) or name in ("progress", "wandb"):
            raise UserError("choose another name, of letters, digits, _ and -", key=f"stages.{name}")
        job = job_named(keys.get("job"), f"stages.{name}.")
        if job.name == "serve":
            raise UserError("`serve` never ends, so it cannot be a stage", key=f"stages.{name}")
        if not job.folder:
            raise UserError(f"`{job.name}` writes no run folder, so it cannot be a stage", key=f"stages.{name}")
        if job.name == "loop" or keys.keys() & {"out", "dry_run"}:
            raise UserError(
                "a stage is no loop, and `out` and `dry_run` are set for the whole loop", key=f"stages.{name}"
            )
        own_model = keys.get("model") not in (None, self.model) and not STAGE_REFERENCE.fullmatch(str(keys["model"]))
        own_model |= job.name == "inspect"  # It counts tokens only for a model that it names.
        inherited = job.config_type().model_fields.keys() - {"out"} - (POLICY_KEYS if own_model else set())
        defaults = self.model_dump(include=set(inherited), exclude_none=True)
        if not getattr(job.config_type(), "splits_rows", True):
            del defaults["deepspeed"]["sequence_parallel"]
        return defaults | keys | {"launch": self._launch(job, keys)}

    def _launch(self, job: Job, keys: dict[str, Any]) -> Any:
        """The stage's own resources, key by key over those of the loop that its job can use."""
        kind, own = job.config_type(), keys.get("launch") or {}
        unusable = (
            {"devices"} if "trainer" in kind.model_fields else set() if kind.has_ranks else {"processes", "nodes"}
        )
        launch = self.launch.model_dump(exclude=unusable)
        if not isinstance(own, dict) or not isinstance(sbatch := own.get("sbatch", {}), dict):
            return own
        return launch | own | {"sbatch": launch["sbatch"] | sbatch, "wait": True}


def _grown(data: Any, rounds: Sequence[Stages]) -> dict[str, Any]:
    """A source `rounds:NAME` becomes one for each folder that NAME has so far."""
    sources = []
    for source in cast(Any, DataConfig).expand(data)["sources"]:
        found = STAGE_REFERENCE.fullmatch(str(source["path"]))
        if found and found[1] == "rounds":
            folders = dict.fromkeys(own[found[2]].out for own in rounds if found[2] in own)
            sources += [source | {"path": folder} for folder in folders]
        else:
            sources.append(source)
    return {"sources": sources}


def _with_references(value: Any, place: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_references(item, place) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, place) for item in value]
    return place(value) if isinstance(value, str) and STAGE_REFERENCE.fullmatch(value) else value
