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
    """A job's keys as `make reference` has saved them, since its config class takes seconds to import."""
    saved = json.loads(KEYS_FILE.read_bytes())
    return [Key(*saved["keys"][place]) for place in saved["jobs"][job]]


def recipe_lines(recipes: dict[str, str]) -> Iterator[str]:
    yield f"Usage: {USAGE}\n\nRECIPE is the path of your own YAML file, or one of:\n"
    for name, purpose in recipes.items():
        yield f"  {name:<{max(map(len, recipes)) + 2}}{purpose}"


def key_lines(job: str, recipe: dict[str, Any]) -> Iterator[str]:
    """List the job's keys, each with its value in the recipe or else its default. The recipe's other keys come last."""
    values = dict(_leaves(recipe))
    keys = sorted(keys_of(job), key=lambda key: (key.kind is not None, key.name.startswith(("wandb.", "launch."))))
    yield f"Usage: {USAGE}\n"
    for key in keys:
        applies = key.kind in (None, values.get("reward.kind"))
        value = _value_of(key, values if applies else {})
        line = f"{key.name} = {value}" if value else key.name
        yield f"{line}\n    {key.explained()}" if key.explained() else line
    listed = {"job", "reward.kind", *(key.name for key in keys)}
    yield from (f"{name} = {value}" for name, value in values.items() if name not in listed)


def _value_of(key: Key, values: dict[str, str]) -> str:
    """What to show beside a key: its value, that of its shorthand, or its default."""
    sub_key = SUB_KEYS.get(key.name.rpartition(".")[2])
    value = values.get(key.name) or values.get(f"{key.name}.{sub_key}") or key.default
    has_sub_keys = any(name.startswith(f"{key.name}.") for name in values)
    return "" if value == REQUIRED and has_sub_keys else value


def suggestion(job: str, name: str, reward: str | None = None) -> str | None:
    """The key that `name` may have meant: one of like spelling, or of like ending, as trainer.optim is for optim."""
    if inner := re.fullmatch(r"(reward\.(?:base|parts\.[^.]+))(\..+)", name):  # These are rewards themselves.
        meant = suggestion(job, f"reward{inner[2]}") or ""
        return inner[1] + meant.removeprefix("reward") if meant.startswith("reward.") else None
    known = [key.name for key in keys_of(job) if not reward or key.kind in (None, reward)]
    if name in known:
        return None
    if habit := next((ours for ours, theirs in HABITS.items() if name in theirs.split()), None):
        return habit if habit in known or habit.rpartition(".")[0] in known else None
    parents = [key.rpartition(".")[0] for key in known]
    like_spelling = difflib.get_close_matches(name, [*known, *parents], 1, 0.8)
    like_ending = sorted((key for key in known if key.endswith(f".{name.rpartition('.')[2]}")), key=len)
    return next((key for key in like_spelling + like_ending if key != name), None)


def _leaves(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key that has no sub-keys, with its value as text."""
    for name, value in keys.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", shown(value)


def shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
