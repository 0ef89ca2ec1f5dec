"""From a recipe's name and overrides to a typed config. Hydra and OmegaConf stop here."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra import compose, initialize_config_dir, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .. import recipes
from ..core import shorthands
from ..core.errors import UserError, first_line
from . import overrides
from .jobs import validate

if TYPE_CHECKING:  # pydantic would take a third of the time of --help.
    from ..core.config import JobConfig

FOLDER = Path(recipes.__file__).parent
# The demo's reward has no judge. Given one of these keys, which only LongReward has, it takes LongReward instead.
LONGREWARD_IN_DEMO = re.compile(
    r"stages\.pairs\.reward\.(judge|checker|retriever|mode|prompts|extract_tokens|weights\.(helpfulness|logicality))"
)

OmegaConf.register_new_resolver("demo_data", lambda name: str(FOLDER / "demo_data" / name), replace=True)


def built_in() -> dict[str, str]:
    """Each recipe's name, and the comment that opens its file."""
    files = sorted(FOLDER.rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    lines = {file: file.read_text("utf-8").removeprefix("# @package _global_\n").partition("\n")[0] for file in files}
    return {file.relative_to(FOLDER).with_suffix("").as_posix(): line.lstrip("# ") for file, line in lines.items()}


def load_recipe(recipe: str, *arguments: str) -> JobConfig:
    """The config that `prefloop RECIPE ARGUMENTS…` would run."""
    (only,) = overrides.parse(arguments)
    return validate(resolve(recipe, only))


def resolve(recipe: str, changes: Sequence[overrides.Override] = ()) -> dict[str, Any]:
    """A recipe's keys after its defaults list, the overrides and interpolation, not yet validated."""
    try:
        keys: Any = deepcopy(_composed_built_in(recipe)) if recipe in built_in() else _composed_file(recipe)
        if recipe == "demo" and any(LONGREWARD_IN_DEMO.match(key) for key, _ in changes):
            keys["stages"]["pairs"] = yaml.safe_load((FOLDER / "demo_data" / "judged_pairs.yml").read_text("utf-8"))
        keys = OmegaConf.to_container(OmegaConf.create(overrides.apply(keys, changes)), resolve=True)
    except OmegaConfBaseException as error:
        if error.full_key:
            raise UserError(first_line(error), key=str(error.full_key)) from error
        raise UserError(f"{recipe}: {first_line(error)}") from error
    except RecursionError as error:
        advice = "Give the file another name than the recipe that it extends"
        raise UserError(f"{recipe}: its `defaults` lead back to itself. {advice}") from error
    except (HydraException, yaml.YAMLError, ValueError, OSError) as error:
        first_paragraph = str(error).partition("\n\n")[0]
        raise UserError(f"{recipe}: {' '.join(first_paragraph.split())}") from error
    return shorthands.expanded(keys)


@cache  # Hydra takes a tenth of a second, and a sweep asks for each of its runs.
def _composed_built_in(recipe: str) -> Any:
    with initialize_config_module(recipes.__name__, version_base="1.3"):
        return OmegaConf.to_container(compose(recipe))


def _composed_file(recipe: str) -> Any:
    file = Path(recipe).expanduser()
    if not file.is_file():
        close = difflib.get_close_matches(recipe, built_in(), 1)
        raise UserError(f"{recipe}: no such recipe or file." + (f" Did you mean {close[0]}?" if close else ""))
    if file.suffix != ".yaml":
        raise UserError(f"{recipe}: Hydra reads a recipe only if its name ends in .yaml")
    with initialize_config_dir(str(file.parent.resolve()), version_base="1.3"):
        return OmegaConf.to_container(compose(file.name, [f"hydra.searchpath=[pkg://{recipes.__name__}]"]))


def to_yaml(keys: dict[str, Any]) -> str:
    return yaml.safe_dump(keys, sort_keys=False, allow_unicode=True, width=120)
