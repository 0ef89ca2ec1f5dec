"""A shorthand means the same in Python and on the command line as the keys that it stands for."""

import json
from pathlib import Path

import pytest

from prefloop.core.job import load_job
from prefloop.launch.recipes import load_recipe

FUNCTION = {"kind": "function", "target": "f.py:f"}
SOURCE = {"sources": [{"path": "rows.jsonl"}]}
REQUIRED = {
    "dpo": {"model": "m", "data": SOURCE},
    "ppo": {"model": "m", "data": SOURCE, "reward": {"kind": "model", "path": "rm"}},
    "score": {"data": SOURCE, "reward": FUNCTION},
    "compare": {"model": {"model": "m"}, "data": SOURCE},
    "questions": {"data": {"path": "docs"}, "writer": {"model": "m"}},
    "loop": {"model": "m"},
}


def config_of(job, **keys):
    return load_job(job).config(**REQUIRED[job] | keys)


def arguments_of(keys, prefix=""):
    for name, value in keys.items():
        if isinstance(value, dict):
            yield from arguments_of(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}={value}"


@pytest.mark.parametrize(
    ("job", "key", "short", "whole"),
    [
        ("dpo", "lora", "default", {"rank": 16}),
        ("dpo", "lora", "none", None),
        ("dpo", "deepspeed", "zero3", {"kind": "zero3"}),
        ("dpo", "launch", "slurm", {"kind": "slurm"}),
        ("dpo", "launch", {"setup": "module load cuda"}, {"setup": ["module load cuda"]}),
        ("dpo", "wandb", "offline", {"mode": "offline"}),
        ("dpo", "eval_data", Path("rows.jsonl"), SOURCE),
        ("dpo", "benchmarks", {"mine": Path("rows.jsonl")}, {"mine": {"data": SOURCE}}),
        ("dpo", "benchmarks", "rm_bench",
         {"rm_bench": {"benchmark": "rm_bench", "data": {"sources": [{"path": "THU-KEG/RM-Bench"}]}}}),
        ("dpo", "monitor", {"data": "rows.jsonl", "second_reward": "format"},
         {"data": SOURCE, "second_reward": {"kind": "format"}}),
        ("ppo", "critic", "model", {"kind": "model"}),
        ("score", "reward", "format", {"kind": "format"}),
        ("score", "reward", {"kind": "mix", "parts": {"a": "format"}},
         {"kind": "mix", "parts": {"a": {"kind": "format"}}}),
        ("score", "reward", {"kind": "debiased", "base": "format", "data": "rows.jsonl"},
         {"kind": "debiased", "base": {"kind": "format"}, "data": SOURCE}),
        ("compare", "policies", {"a": "m", "b": "answers.jsonl"},
         {"a": {"model": "m"}, "b": {"samples": "answers.jsonl"}}),
        ("questions", "data", Path("papers"), {"path": "papers"}),
        ("loop", "stages", {"a": {"job": "sft", "data": "rows.jsonl", "launch": "slurm"}},
         {"a": {"job": "sft", "data": {"path": "rows.jsonl"}, "launch": {"kind": "slurm"}}}),
    ],
)  # fmt: skip
def test_a_shorthand(job, key, short, whole):
    expected = config_of(job, **{key: whole})
    assert config_of(job, **{key: short}) == expected
    other_keys = {name: value for name, value in REQUIRED[job].items() if name != key}
    Path("mine.yaml").write_text(json.dumps({"job": job} | other_keys))
    assert load_recipe("mine.yaml", *arguments_of({key: short})) == expected


def test_names_that_are_the_users_are_no_shorthands():
    names = {"data": "x", "reward": "y", "lora": "none"}
    config = config_of("dpo", chat_template_kwargs=names, data={"path": "rows.jsonl", "columns": names})
    assert config.chat_template_kwargs == config.data.sources[0].columns == names
