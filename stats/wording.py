"""Figures and lists as they stand in a sentence."""

import re
from collections.abc import Sequence

from .intervals import Estimate


def figure(estimate: Estimate, form: str = "+.2f", unit: str = "", factor: float = 1) -> str:
    """Write an estimate times `factor`, with its interval in brackets."""
    if estimate["value"] is None:
        return "an unknown amount"
    form = form.replace(".", "z.")  # No minus before a zero.
    text = f"{factor * estimate['value']:{form}}{unit}"
    if estimate["low"] is None or estimate["high"] is None:
        return text
    low, high = sorted((factor * estimate["low"], factor * estimate["high"]))
    return f"{text} ({low:{form}} to {high:{form}})"


def percent(estimate: Estimate) -> str:
    return figure(estimate, ".1f", "%", 100)


def points(estimate: Estimate, sign: int = 1) -> str:
    return figure(estimate, "+.1f", " points", 100 * sign)


def counted(count: int, things: str) -> str:
    """Write "2 rows" or "1 row". `things` starts with a regular plural, which may have one word before it."""
    return f"{count:,} " + (re.sub(r"^((?:\w+ )??\w+)s\b", r"\1", things) if count == 1 else things)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
