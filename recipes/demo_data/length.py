"""A labeller's taste for length, as a reward."""

from math import log2
from typing import Any


def doublings(prompt: list[dict[str, Any]], responses: list[str]) -> list[float]:
    return [log2(1 + len(response.split())) for response in responses]
