"""What the report shows of a `pairs` run: each dimension's scores, and a sample of pairs with their judgments."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

EXAMPLES = 5


@dataclass(frozen=True)
class PairsView:
    dimensions: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    examples: list[dict[str, Any]] = field(default_factory=list)
    """Rows of pairs.jsonl, with the row of scored.jsonl for each side under `scored`."""


def read_pairs(folder: Path, pairs: int) -> PairsView:
    """Line by line, since both files may be larger than memory."""
    view, scored = PairsView(), folder / "scored.jsonl"
    with (folder / "pairs.jsonl").open("rb") as lines:
        view.examples.extend(
            json.loads(line) | {"scored": {}} for line in islice(lines, 0, None, -(-pairs // EXAMPLES))
        )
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
