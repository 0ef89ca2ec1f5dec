"""Two runs of one benchmark, item by item: two checkpoints, or two translations."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...stats.bootstrap import Outcomes, p_of_difference
from ..summaries import PairedDifferences
from .accuracy import corrected_differences
from .records import Item
from .results import Results
from .rules.base import Rule


def matched_places(both: Results, ours: int) -> NDArray:
    """[2, couples]: the places of the items that two runs have both scored. The first `ours` items are of one run."""
    is_ours = np.arange(len(both.items)) < ours
    return both.shared(both.places(is_ours, "language", "category"), both.places(~is_ours, "language", "category"))


def paired_differences(ours: Sequence[Item], theirs: Sequence[Item], rule: Rule) -> PairedDifferences | None:
    """Our accuracy less theirs, on the items that both scored. None if there is no such item."""
    both = Results([*ours, *theirs], rule)
    our_places, their_places = matched_places(both, len(ours))
    if not len(our_places):
        return None
    # Where a run has not recorded its subsets, the other may have.
    labelled = our_places if "columns" in ours[0] else their_places
    results = Results([both.items[index] for index in labelled], rule)

    def sides(part: NDArray) -> tuple[Outcomes, Outcomes]:
        return results.outcomes(part, both.correct[our_places]), results.outcomes(part, both.correct[their_places])

    overall = sides(results.counted)
    categories = {name: sides(category & results.counted) for name, category in results.categories.items()}
    languages = {code: sides(language) for code, language in results.languages.items()}
    return {
        "weighted": rule.pooled or "columns" in results.items[0],
        "matched": len(our_places),
        "unmatched": len(both.items) - 2 * len(our_places),
        "overall": {"difference": results.bootstrap.difference(*overall), "p": p_of_difference(*overall)},
        "categories": corrected_differences(results, categories),
        "languages": corrected_differences(results, languages),
    }
