"""What the report shows of a `pairs` run: each dimension's scores, and a sample of pairs with their judgments."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from math import ceil
from pathlib import Path
from typing import Any

from ...core.job import Summary
from ..summaries import is_pairs

EXAMPLES = 5


@dataclass(frozen=True)
class PairsView:
    dimensions: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    examples: list[dict[str, Any]] = field(default_factory=list)
    """Rows of pairs.jsonl, with the row of scored.jsonl for each side under `scored`."""


def read_pairs(folder: Path, summary: Summary) -> PairsView:
    """Read the pairs that a run made, if it made any. This goes line by line, since the files may not fit in memory."""
    view, pairs, scored = PairsView(), folder / "pairs.jsonl", folder / "scored.jsonl"
    if not is_pairs(summary):
        return view
    with pairs.open("rb") as lines:
        spaced_evenly = islice(lines, 0, None, ceil(summary["pairs"] / EXAMPLES))
        view.examples.extend(json.loads(line) | {"scored": {}} for line in spaced_evenly)
    if not scored.is_file():
        return view
    with scored.open("rb") as lines:
        for row in map(json.loads, lines):
            if row["score"] is None:
                continue
            for name, value in row.get("dimensions", {}).items():
                if value is not None:
                    view.dimensions[name].append(value)
            for pair in (pair for pair in view.examples if pair["id"] == row["id"]):
                for side in ("chosen", "rejected"):
                    if (pair[side], pair["meta"][f"{side}_score"]) == (row["response"], row["score"]):
                        pair["scored"][side] = row
    return view
