"""How each benchmark is graded. Its module has its name in data/benchmarks.py, and holds its `RULE`."""

from importlib import import_module

from .base import Rule


def load_rule(benchmark: str) -> Rule:
    return import_module(f"{__name__}.{benchmark}").RULE
