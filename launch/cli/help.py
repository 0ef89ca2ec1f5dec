"""The list of recipes, a recipe's keys, and the key that a mistyped one may have meant. It imports nothing heavy."""

import difflib
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ...core.shorthands import SUB_KEYS

USAGE = "prefloop RECIPE [key=value ...] [--help | --cfg job | --multirun] [--traceback]"
KEYS_FILE = Path(__file__).with_name("keys.json")
REQUIRED = "(required)"
# What TRL, accelerate and torchrun call our keys.
HABITS = {
    "model": "model_name_or_path",
    "data": "dataset dataset_name",
    "out": "output_dir",
    "batch_size": "per_device_train_batch_size train_batch_size gradient_accumulation_steps",
    "launch.processes": "num_processes nproc_per_node num_gpus",
    "launch.nodes": "num_machines nnodes",
    "launch.sbatch.partition": "launch.partition",
    "launch.sbatch.account": "launch.account",
    "launch.sbatch.time": "launch.time",
    "launch.sbatch.mem": "launch.mem",
}


class Key(NamedTuple):
    name: str
    default: str
    meaning: str
    kind: str | None = None
    """Of the reward that has this key."""

    def explained(self) -> str:
        return f"For reward={self.kind}. {self.meaning}" if self.kind else self.meaning


@cache
def keys_of(job: str) -> list[Key]:
    saved = json.loads(KEYS_FILE.read_bytes())
    return [Key(*saved["keys"][place]) for place in saved["jobs"][job]]


def recipe_lines(recipes: dict[str, str]) -> Iterator[str]:
    yield f"Usage: {USAGE}\n\nRECIPE is the path of your own YAML file, or one of:\n"
    for name, purpose in recipes.items():
        yield f"  {name:<{max(map(len, recipes)) + 2}}{purpose}"


def key_lines(job: str, recipe: dict[str, Any]) -> Iterator[str]:
    """Each with its value in the recipe, or else its default. What else the recipe sets comes last."""
    values = dict(_leaves(recipe))
    keys = sorted(keys_of(job), key=lambda key: (key.kind is not None, key.name.startswith(("wandb.", "launch."))))
    yield f"Usage: {USAGE}\n"
    for key in keys:
        own = values if key.kind in (None, values.get("reward.kind")) else {}
        value = own.get(key.name) or own.get(f"{key.name}.{SUB_KEYS.get(key.name.rpartition('.')[2])}") or key.default
        value = "" if value == REQUIRED and any(name.startswith(f"{key.name}.") for name in own) else value
        yield (f"{key.name} = {value}" if value else key.name) + (f"\n    {text}" if (text := key.explained()) else "")
    listed = {"job", "reward.kind", *(key.name for key in keys)}
    yield from (f"{name} = {value}" for name, value in values.items() if name not in listed)


def suggestion(job: str, name: str, reward: str | None = None) -> str | None:
    """A key of like spelling, or one that ends alike, as trainer.learning_rate does for learning_rate."""
    if inner := re.fullmatch(r"(reward\.(?:base|parts\.[^.]+))(\..+)", name):  # These are rewards themselves.
        meant = suggestion(job, f"reward{inner[2]}") or ""
        return inner[1] + meant.removeprefix("reward") if meant.startswith("reward.") else None
    names = [key.name for key in keys_of(job) if not reward or key.kind in (None, reward)]
    if name in names:
        return None
    if habit := next((ours for ours, theirs in HABITS.items() if name in theirs.split()), None):
        return habit if habit in names or habit.rpartition(".")[0] in names else None
    parents = [own.rpartition(".")[0] for own in names]
    ending = [own for own in names if own.endswith(f".{name.rpartition('.')[2]}")]
    close = difflib.get_close_matches(name, [*names, *parents], 1, 0.8)
    return next((own for own in close + sorted(ending, key=len) if own != name), None)


def _leaves(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in keys.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", shown(value)


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
