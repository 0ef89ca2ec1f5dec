"""The keys with which a job starts vLLM."""

import re
import shutil
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, field_validator

from ...core.config import OPERATIONAL, Config
from ...core.errors import InvalidKeyError, UserError

SETTLED = ("model", "served-model-name", "host", "port", "api-key")
HOW_TO_INSTALL = "python3 -m venv ~/vllm-env && ~/vllm-env/bin/pip install vllm"


class VllmConfig(Config):
    python: str | None = None
    """The environment that has vLLM, or its Python; by default that of the `vllm` command on PATH."""
    gpus: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """Which of each node's visible GPUs it takes, such as [6,7]; by default the job's."""
    memory: float | None = Field(default=None, gt=0, le=1)
    """Its share of each GPU's memory; by default 0.85, or 0.4 of one that also trains."""
    args: dict[str, Any] = {}
    """More of vLLM's flags, as in args.kv_cache_dtype=fp8. true is a bare flag, and null leaves one of ours out."""
    wait: float | None = Field(default=None, ge=0)
    """Seconds to wait for it to come up; by default 1,800, or 10 for a server at `url`."""

    @field_validator("gpus")
    @classmethod
    def _each_once(cls, gpus: list[int] | None) -> list[int] | None:
        if gpus and len(set(gpus)) < len(gpus):
            raise ValueError("names a GPU twice")
        return gpus

    @field_validator("args")
    @classmethod
    def _as_flags(cls, given: dict[str, Any]) -> dict[str, Any]:
        flags = {name.lstrip("-").replace("_", "-"): value for name, value in given.items()}
        for name in flags:
            if name in SETTLED or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name} is {'set by the job' if name in SETTLED else 'not the long name of a flag'}")
        return flags

    def interpreter(self, key: str) -> Path:
        """The Python that runs vLLM. `key` is the recipe key of this config, for messages."""
        if self.python:
            given = Path(self.python).expanduser()
            python = shutil.which(given / "bin/python" if given.is_dir() else given)
            if not python:
                raise UserError(f"there is no Python at {self.python}", key=f"{key}.python")
            return Path(python).absolute()  # Resolving the link would leave the environment.
        if (command := shutil.which("vllm")) and (python := shutil.which(Path(command).resolve().with_name("python"))):
            return Path(python)
        if find_spec("vllm"):
            return Path(sys.executable)
        message = f"is required, since no `vllm` is on PATH. vLLM needs an environment of its own: {HOW_TO_INSTALL}"
        raise UserError(message, key=f"{key}.python")


class EngineChoice(Config):
    """For whatever can have vLLM in place of a model in this process."""

    engine: Annotated[Literal["builtin", "vllm"], OPERATIONAL] = "builtin"
    """`vllm` has the job start vLLM, and end it again."""
    vllm: Annotated[VllmConfig, OPERATIONAL] = VllmConfig()

    @property
    def starts_vllm(self) -> bool:
        return self.engine == "vllm"

    def check_engine(self, url: str | None = None) -> None:
        """For a validator: refuse keys that contradict each other, or would have no effect."""
        if url and self.starts_vllm:
            raise InvalidKeyError("starts a server, and `url` names a running one. Use one or the other", key="engine")
        if not self.starts_vllm and (unused := self.vllm.model_dump(exclude_defaults=True)):
            raise InvalidKeyError("has no effect without engine=vllm", key=f"vllm.{next(iter(unused))}")


def gpus_per_node(config: Config) -> int:
    """How many GPUs a node needs for all those to exist that any `vllm.gpus` of this job names."""
    return max((max(vllm.gpus) + 1 for vllm in _engines_in(config) if vllm.gpus), default=0)


def _engines_in(value: Any) -> Iterator[VllmConfig]:
    if isinstance(value, VllmConfig):
        yield value
    elif isinstance(value, Config | dict):
        for item in dict(value).values():
            yield from _engines_in(item)
