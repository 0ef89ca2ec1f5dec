"""Writes every job's keys, from the config classes, to keys.json and docs/reference.md: `make reference`.

The classes import torch, which `--help` and the suggestions for a mistyped key should not wait for.
"""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel

from ...core.config import JobConfig
from ...core.job import MODULES, load_job
from ..recipes import built_in
from .help import KEYS_FILE, REQUIRED, Key, shown

REFERENCE = Path(__file__).resolve().parents[2] / "docs" / "reference.md"
OPENING = """\
# Reference

`make reference` writes this page from the config classes.
`prefloop RECIPE --help` shows the same keys with a recipe's values.

## Recipes

| Recipe | Does |
| --- | --- |"""
# The keys whose sub-keys the page lists once for all jobs, and the section in which it does.
SHARED = {name: name for name in ("data", "reward", "judge", "retriever", "monitor", "deepspeed", "lora", "benchmarks")}
SHARED |= {"eval_data": "data", "benchmark_data": "data", "labelled": "data"}
NAMED = ("policies", "parts", "benchmarks")
REWARDS = ("base", "second_reward", "training_reward")


def keys_of(config_type: Any, prefix: str = "", defaults: Any = None) -> Iterator[Key]:
    """Every dotted key of a config class. `defaults` is the instance that its parent has as a default, if any."""
    for short, full in config_type.short_keys.items():
        yield Key(prefix + short, "", f"Short for {prefix}{full}.")
    for name, field in config_type.model_fields.items():
        key, meaning, nested = prefix + name, field.description or "", _configs_in(field.annotation)
        default = getattr(defaults, name, field.default)
        value = REQUIRED if field.is_required() else "" if isinstance(default, BaseModel) else shown(default)
        if name == "trainer":
            yield Key(f"{key}.FIELD", "", meaning)
            for option, option_default in config_type.check_trainer({}).items():
                yield Key(f"{key}.{option}", shown(option_default), "")
            yield Key(f"{key}.activation_checkpointing", "", "By default on, and on a GPU only where a pass needs it.")
        elif name == "stages":
            yield Key(f"{key}.NAME.KEY", "", f"{meaning} See each job's --help for its keys.")
        elif name in ("policies", "benchmarks") and nested:
            yield Key(f"{key}.NAME", "", meaning)
            yield from keys_of(nested[0], f"{key}.NAME.")
        elif name in NAMED + REWARDS:
            yield Key(f"{key}.NAME" if name in NAMED else key, "", meaning)
        elif len(nested) > 1:
            kinds = {kind.model_fields["kind"].default: kind for kind in nested}
            yield Key(key, value, f"One of {', '.join(kinds)}.")
            for kind, kind_type in kinds.items():
                for sub_key in keys_of(kind_type, f"{key}."):
                    if sub_key.name != f"{key}.kind":
                        yield sub_key._replace(kind=kind)
        elif nested:
            if meaning:
                yield Key(key, value, meaning)
            sources = nested[0].model_fields.get("sources")
            yield from keys_of(_configs_in(sources.annotation)[0] if sources else nested[0], f"{key}.", default)
        else:
            yield Key(key, value, meaning)


def _configs_in(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [config for argument in get_args(annotation) for config in _configs_in(argument)]


def generated() -> dict[Path, str]:
    """The text of keys.json and of the reference page. In the first, jobs list their keys by place in one table."""
    by_job = {name: list(keys_of(load_job(name).config)) for name in MODULES}
    places = {key: place for place, key in enumerate(dict.fromkeys(chain(*by_job.values())))}
    order = ",\n".join(f'  "{job}": {[places[key] for key in keys]}' for job, keys in by_job.items())
    listed = ",\n".join(f"  {json.dumps(key, ensure_ascii=False)}" for key in places)
    return {KEYS_FILE: f'{{"keys": [\n{listed}\n], "jobs": {{\n{order}\n}}}}\n', REFERENCE: _page(by_job)}


def _page(by_job: dict[str, list[Key]]) -> str:
    """Write the reference: the keys of every job, then each job's, then the sub-keys that several share."""
    everywhere = [key for key in keys_of(JobConfig) if all(key in keys for keys in by_job.values())]
    page = [OPENING, *(f"| `{name}` | {purpose} |" for name, purpose in built_in().items())]
    page += _table("Every job", everywhere)
    shared: dict[str, list[Key]] = {}
    for job, keys in by_job.items():
        job_table: list[Key] = []
        for key in keys:
            if key not in everywhere:
                _enter(key, job_table, shared)
        page += _table(f"The job `{job}`", job_table)
    for section, keys in shared.items():
        page += _table(f"`{section}`", keys)
    return "\n".join([*page, ""])


def _enter(key: Key, job_table: list[Key], shared: dict[str, list[Key]]) -> None:
    """Add a key to its job's table, or to a shared section, to which the table above it then gets a link."""
    *parents, last = key.name.split(".")
    table, prefix = job_table, ""
    for parent in parents:
        prefix += f"{parent}."
        if section := SHARED.get(parent):
            kind = None if table is job_table else key.kind
            table.append(Key(f"{prefix}…", "", f"See [`{section}`](#{section}).", kind))
            table, prefix = shared.setdefault(section, []), f"{section}."
            key = key if section == "reward" else key._replace(kind=None)
    table.append(key._replace(name=prefix + last))


def _table(title: str, keys: list[Key]) -> list[str]:
    return [
        "",
        f"## {title}",
        "",
        "| Key | Default | Meaning |",
        "| --- | --- | --- |",
        *map(_table_row, dict.fromkeys(keys)),
    ]


def _table_row(key: Key) -> str:
    cells = [f"`{key.name}`", key.default and f"`{key.default}`", key.explained()]
    return "| " + " | ".join(cell.replace("|", r"\|").replace("\n", " ") for cell in cells) + " |"


if __name__ == "__main__":
    for file, text in generated().items():
        file.write_text(text, encoding="utf-8")
