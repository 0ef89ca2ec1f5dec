"""The result of one of `doctor`'s checks."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "note", "failed"]
    """A `note` is something that jobs work without, such as a fast path whose plain one is taken."""
    found: str
    advice: str | None = None
    speed: float | None = None
    """How many times as fast as the plain computation."""
