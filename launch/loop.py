"""The `loop` job: stages in order, each a job in a folder of its own."""

import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import Field

from ..data.config import STAGE_REFERENCE, JobConfig, PaidJobConfig, nested_identity
from ..data.errors import UserError
from ..data.run_folder import RunFolder
from ..models.adapters import LoraConfig
from ..models.chat import ChatConfig
from ..train.parallel import DeepSpeedConfig, LaunchConfig
from .jobs import job_named, job_of, validate
from .overrides import expanded
from .runner import run_job

# These describe the loop's policy, so they do not reach a stage that names a model of its own.
POLICY_KEYS = {"model", "max_length", *ChatConfig.model_fields}


class LoopConfig(ChatConfig, PaidJobConfig):
    """Each key but `out` is the default of every stage that has it."""

    model: str | None = None
    """The starting policy, and the model of each stage that names none."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response."""
    lora: LoraConfig | None = None
    """`none` trains all weights, and `default` trains adapters."""
    deepspeed: DeepSpeedConfig = DeepSpeedConfig()
    launch: LaunchConfig = LaunchConfig()
    stages: dict[str, dict[str, Any] | None]
    """Each stage's `job` and that job's keys. `stage:NAME` is an earlier stage's folder, and null skips a stage."""

    def model_post_init(self, context: Any) -> None:
        if not self.stage_configs():
            raise UserError("stages: there is none to run")

    def stage_configs(self, folder: Path | None = None) -> dict[str, JobConfig]:
        """With a folder, each stage gets its place in it, and `stage:NAME` becomes that path."""
        configs: dict[str, JobConfig] = {}
        for name, keys in self.stages.items():
            if keys is None:
                continue

            def place(earlier: str, name: str = name) -> str:
                if earlier not in configs:
                    raise UserError(f"stages.{name}: stage:{earlier} is not an earlier stage")
                return str(folder / earlier) if folder else f"stage:{earlier}"

            keys = _with_references(self._with_defaults(name, expanded(keys)), place)
            configs[name] = validate(keys | {"out": folder and str(folder / name)}, f"stages.{name}.")
        return configs

    def identity(self) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for name, config in self.stage_configs().items():
            keys |= {f"stages.{name}.job": job_of(config).name} | nested_identity(f"stages.{name}", config)
        return keys

    def _with_defaults(self, name: str, keys: dict[str, Any]) -> dict[str, Any]:
        if not re.fullmatch(r"[\w-]+", name) or name in ("progress", "wandb"):
            raise UserError(f"stages.{name}: choose another name, of letters, digits, _ and -")
        job = job_named(keys.get("job"), f"stages.{name}.")
        if job.name == "serve":
            raise UserError(f"stages.{name}: `serve` never ends, so it cannot be a stage")
        if job.name == "loop" or keys.keys() & {"out", "dry_run"}:
            raise UserError(f"stages.{name}: a stage is no loop, and `out` and `dry_run` are set for the whole loop")
        own_model = keys.get("model") not in (None, self.model) and not STAGE_REFERENCE.fullmatch(str(keys["model"]))
        own_model |= job.name == "inspect"  # It counts tokens only for a model that it names.
        inherited = job.config_type().model_fields.keys() - {"out"} - (POLICY_KEYS if own_model else set())
        return self.model_dump(include=set(inherited), exclude_none=True) | keys


def loop(config: LoopConfig, run: RunFolder) -> dict[str, Any]:
    results = {}
    for name, stage in config.stage_configs(run.path).items():
        try:
            results[name] = run_job(stage)
        except UserError as error:
            raise UserError(f"stages.{name}: {error}") from error
        gc.collect()  # A trainer and its model refer to each other, and the next stage needs their memory.
    return {
        "jobs": {name: result.job for name, result in results.items()},
        "stages": {name: result.summary for name, result in results.items()},
    }


def forecast(config: LoopConfig) -> dict[str, Any]:
    """Empty for a stage that has no dry run, or whose rows come from a stage that has not finished in `out`."""
    folder, spent = Path(config.out or "out"), {}
    for (name, stage), placed in zip(
        config.stage_configs().items(), config.stage_configs(folder).values(), strict=True
    ):
        inputs = STAGE_REFERENCE.findall(str(stage.model_dump(include={"data"})))
        records = [RunFolder(folder / earlier).record() if config.out else None for earlier in inputs]
        if isinstance(stage, PaidJobConfig) and all(record and record["status"] == "finished" for record in records):
            spent |= {f"stages.{name}.{key}": own for key, own in job_of(stage).forecast(placed).items()}
        elif isinstance(stage, PaidJobConfig) or _asks_an_llm(getattr(stage, "reward", None)):
            spent[f"stages.{name}"] = {}
    return spent


def _asks_an_llm(reward: Any) -> bool:
    inner = [reward.base] if hasattr(reward, "base") else getattr(reward, "parts", {}).values()
    return hasattr(reward, "judge") or any(map(_asks_an_llm, inner))


def _with_references(value: Any, place: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_references(item, place) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, place) for item in value]
    found = STAGE_REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return place(found[1]) if found else value
