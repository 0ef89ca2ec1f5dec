"""Two runs of one benchmark, item by item: two checkpoints, or two translations."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...stats.bootstrap import p_of_difference
from .accuracy import tested
from .results import Results
from .rules import Item, Rule


def paired_differences(ours: Sequence[Item], theirs: Sequence[Item], rule: Rule) -> dict[str, Any] | None:
    """Our accuracy less theirs, on the items that both scored. None if there is no such item."""
    both = Results([*ours, *theirs], rule)
    is_ours = np.arange(len(both.items)) < len(ours)
    a, b = both.shared(*(both.places(side, "language", "category") for side in (is_ours, ~is_ours)))
    if not len(a):
        return None
    labelled = a if "columns" in ours[0] else b  # Where a run has not recorded its subsets, the other may have.
    results = Results([both.items[index] for index in labelled], rule)

    def couple(part: np.ndarray) -> Any:
        return results.outcomes(part, both.correct[a]), results.outcomes(part, both.correct[b])

    overall = couple(results.counted)
    return {
        "weighted": rule.pooled or "columns" in results.items[0],
        "matched": len(a),
        "unmatched": len(both.items) - 2 * len(a),
        "overall": {"difference": results.bootstrap.difference(*overall), "p": p_of_difference(*overall)},
        "categories": tested(
            results, {name: couple(own & results.counted) for name, own in results.categories.items()}
        ),
        "languages": tested(results, {code: couple(own) for code, own in results.languages.items()}),
    }
