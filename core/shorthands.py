"""Every short way to write a key, such as `lora=default` or `reward=model`, and what it stands for.

`Config` writes them out as it validates, so they mean the same on the command line, in YAML and in Python. Overrides
write them out earlier, so that `reward.path=` finds a dictionary to go into. `--help` does too, so nothing slow is
imported here.

Most are known by the key's name, and `expanded` finds them. The other functions are for a config's validator, since
they depend on the key's type: `model` is a policy in `compare`, and plain text in `dpo`.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

REWARD_KEYS = ("reward", "second_reward", "training_reward", "base")
DATA_KEYS = ("data", "eval_data", "benchmark_data", "labelled")
# The keys that a single word or path stands for, and the sub-key that it then fills.
SUB_KEYS = (
    dict.fromkeys(DATA_KEYS, "path")
    | dict.fromkeys([*REWARD_KEYS, "critic", "deepspeed", "launch"], "kind")
    | {"wandb": "mode"}
)
# The keys whose sub-keys have shorthands too. Others, such as `trainer` and `columns`, hold names that are not ours.
NESTED = (*REWARD_KEYS, "monitor", "launch")
# In a recipe, ${other.key} may stand for a word or a dictionary. It is written out once it has been resolved.
INTERPOLATION = re.compile(r"\$\{[^}]*\}")


def expanded(keys: dict[str, Any]) -> dict[str, Any]:
    """A copy of `keys` with the shorthands written out at any depth, and with each `Path` as text."""
    return {name: _expanded(name, value) for name, value in keys.items()}


def _expanded(name: str, value: Any) -> Any:
    if isinstance(value, str | Path):
        return _from_text(name, str(value))
    if not isinstance(value, dict):
        return value
    if name in NESTED:
        return expanded(value)
    if name == "parts":
        return {part: _expanded("reward", reward) for part, reward in value.items()}
    if name == "benchmarks":
        return {benchmark: _benchmark(keys) for benchmark, keys in value.items()}
    if name == "stages":
        return {stage: expanded(keys) if isinstance(keys, dict) else keys for stage, keys in value.items()}
    return value


def _from_text(name: str, text: str) -> Any:
    if name in SUB_KEYS and not INTERPOLATION.fullmatch(text):
        return {SUB_KEYS[name]: text}
    if name == "lora":
        return {"none": None, "default": {}}.get(text, text)
    if name == "setup":
        return [text]
    return text


def _benchmark(keys: Any) -> Any:
    """A path stands for a benchmark's data."""
    keys = {"data": keys} if isinstance(keys, str | Path) else keys
    return expanded(keys) if isinstance(keys, dict) else keys


def benchmarks(value: Any, rules: Sequence[str]) -> Any:
    """A name or a list of names stands for those benchmarks, and a name that is one of the `rules` chooses that rule.

    The first rule is the default one, which has no data set.
    """
    value = [value] if isinstance(value, str) else value
    if isinstance(value, list):
        if unknown := [name for name in value if name not in rules]:
            raise ValueError(f"{unknown[0]} is none of {', '.join(rules[1:])}. Try benchmarks.NAME=FILE")
        value = {name: {} for name in value}
    if not isinstance(value, dict):
        return value
    return {
        name: {"benchmark": name} | keys if name in rules and isinstance(keys, dict) else keys
        for name, keys in value.items()
    }


def sources(value: Any) -> Any:
    """A path, one source's keys, or a list of either stands for `sources`. Keys beside a single source belong to it."""
    if isinstance(value, str | Path):
        value = [value]
    if isinstance(value, list):
        value = {"sources": value}
    if not isinstance(value, dict) or not isinstance(listed := value.get("sources", [{}]), list):
        return value
    listed = [{"path": str(source)} if isinstance(source, str | Path) else source for source in listed]
    if beside := {key: item for key, item in value.items() if key != "sources"}:
        if len(listed) != 1 or not isinstance(listed[0], dict):
            raise ValueError(f"there are several sources, so say which: sources.0.{next(iter(beside))}")
        listed = [listed[0] | beside]
    return {"sources": listed}


def policy(value: Any, sample_suffixes: tuple[str, ...] = ()) -> Any:
    """A name or a path stands for the model, or with one of these suffixes for a file of its samples."""
    if isinstance(value, str | Path):
        return {"samples" if str(value).lower().endswith(sample_suffixes) else "model": str(value)}
    return value
