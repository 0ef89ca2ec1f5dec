"""The base of every typed config, and the rule for which keys make a run's identity."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from .errors import UserError

STAGE_REFERENCE = re.compile(r"(stage|rounds):([\w-]+)")


@dataclass(frozen=True)
class Fingerprint:
    """Marks a key that counts by what it points to, so that a moved file is the same and an edited one is not."""

    of: Callable[[Any], str]


# Marks a key that changes how a run is carried out, but not its result.
OPERATIONAL = object()


class Config(BaseModel):
    """A key's docstring is its line in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    def identity(self) -> dict[str, Any]:
        """The dotted keys that affect the result.

        Keys at their default are left out, so that a release which adds a key still recognises older runs.
        """
        keys: dict[str, Any] = {}
        for name, field in type(self).model_fields.items():
            value: Any = getattr(self, name)
            if OPERATIONAL in field.metadata or (value is None and field.default is None):
                continue
            fingerprint = next((marker.of for marker in field.metadata if isinstance(marker, Fingerprint)), None)
            if isinstance(value, Config):
                if field.default is None:
                    keys[name] = "set"
                keys |= nested_identity(name, value)
            elif isinstance(value, dict) and any(isinstance(item, Config) for item in value.values()):
                for key, item in value.items():
                    keys |= nested_identity(f"{name}.{key}", item)
            elif fingerprint and isinstance(value, dict):
                keys |= {f"{name}.{k}": _fingerprint(f"{name}.{k}", v, fingerprint) for k, v in value.items()}
            elif fingerprint:
                keys[name] = _fingerprint(name, value, fingerprint)
            elif value != field.default or name == "kind":
                keys[name] = value
        return keys


def nested_identity(name: str, config: Config) -> dict[str, Any]:
    try:
        return {f"{name}.{key}": value for key, value in config.identity().items()}
    except UserError as error:
        raise UserError(f"{name}.{error}") from error


def _fingerprint(key: str, value: Any, fingerprint: Callable[[Any], str]) -> str:
    try:
        return value if STAGE_REFERENCE.fullmatch(value) else fingerprint(value)
    except UserError as error:
        raise UserError(f"{key}: {error}") from error


class WandbConfig(Config):
    mode: Literal["disabled", "offline", "online"] = "disabled"
    """Weights & Biases logging: disabled, offline or online."""
    project: str = "prefloop"
    """The W&B project."""
    entity: str | None = None
    """The W&B team or user."""


class JobConfig(Config):
    out: Annotated[str | None, OPERATIONAL] = None
    """The run folder; by default runs/RECIPE-HASH, from the run's identity."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The seed of everything."""
    wandb: Annotated[WandbConfig, OPERATIONAL] = WandbConfig()

    @field_validator("out")
    @classmethod
    def _expand_home(cls, out: str | None) -> str | None:
        return out and str(Path(out).expanduser())


class PaidJobConfig(JobConfig):
    """A job that may call an LLM. Its module has `forecast(config)`: what to expect, by the key of each LLM."""

    dry_run: Annotated[bool, OPERATIONAL] = False
    """Print the calls, tokens and price to expect, and neither call a model nor write a file."""
