"""What a benchmark's rule decides: a row's category, what the row earns, and what the whole benchmark holds."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ....core.errors import UserError
from ....data.labels import value_of
from ....data.records import Group
from ....rewards.interface import RewardKind, Score
from ..records import Grade, Item, LabelledRow

Order = tuple[int, ...]
"""The places of the responses that are scored together."""
RowScores = dict[Order, list[Score]]


class Subset(NamedTuple):
    category: str
    weight: float = 1
    """Within its category."""


class FailureCredit(NamedTuple):
    """What a benchmark's authors give a row without a score, and the summary's key for the accuracy by that rule."""

    key: Literal["overall_with_failures_as_half", "overall_with_failures_as_quarter"]
    earns: float


class Rule:
    """The rule for any preference file, in which every pair weighs the same. A benchmark overrides what differs."""

    title = ""
    """The name of a published benchmark. A run on it is checked for missing parts."""
    subset_columns: tuple[str, ...] = ("category", "subset", "source", "domain")
    """The first that a row has names its subset."""
    subsets: dict[str, Subset] = {}
    """By name in lower case. Any other subset is a category by itself."""
    pooled = True
    """Every item weighs the same. Otherwise languages do, and a language's categories."""
    pools_languages = False
    """A category's items weigh the same in whichever language they are."""
    has_lists = False
    """Whether a row is graded whole. Otherwise each pair of its responses is an item."""
    failure_credit: FailureCredit | None = FailureCredit("overall_with_failures_as_half", 0.5)
    languages: Sequence[str] = ()
    """Those of a multilingual benchmark, whose overall score leaves English out."""
    rows_per_language = 0

    def subset_name(self, row: Group) -> str:
        values = (row.meta.get(column) for column in self.subset_columns)
        return next((str(value).strip() for value in values if value not in (None, "")), "all")

    def language(self, row: Group) -> str:
        return row.language

    def subset(self, name: str) -> Subset:
        return self.subsets.get(name.lower(), Subset(name))

    def translation_subset(self, row: Group, from_translation_source: bool) -> str | None:
        """The subset of a row of the translation task, and None for any other row."""
        return None

    def cluster_key(self, row: LabelledRow) -> str | None:
        """A key that is the same for rows that are graded together, and None for a row that is graded alone."""
        return None

    def orders(self, row: Group, reward: RewardKind) -> list[Order]:
        """Choose the responses that the reward sees together. Refuses a row that the rule cannot grade."""
        return [(0, 1)]

    def grade(self, row: Group, scores: RowScores) -> Grade:
        """Grade a row whose responses all have a score."""
        return {"correct": margins(row, scores)[0, 1] > 0}

    def grade_together(self, items: list[Item]) -> None:
        """Grade, in place, the items that depend on one another."""

    def missing(self, items: Sequence[Item]) -> list[str]:
        """Say how these items differ from the whole benchmark. A part without any score is missing too."""
        sizes = Counter(item["language"] for item in items)
        found = {(item["language"], item["subset"].lower()) for item in items if item["correct"] is not None}
        scored = {code for code, _ in found}
        absent = {
            "languages missing": [code for code in self.languages if code not in scored],
            "subsets missing": [name for name in self.subsets if any((code, name) not in found for code in scored)],
            "other languages": [code for code in sizes if self.languages and code not in self.languages],
            "other subsets": sorted({name for _, name in found} - self.subsets.keys()),
        }
        differences = [f"{label}: {_first_few(names)}" for label, names in absent.items() if names]
        if not scored:
            differences.append("no row has a score")
        wrong_sizes = [size for size in sizes.values() if size != self.rows_per_language]
        if wrong_sizes and not differences:
            return [f"{wrong_sizes[0]:,} rows where it has {self.rows_per_language:,}"]
        return differences


def weighted_subsets(weights: dict[str, dict[str, int]]) -> dict[str, Subset]:
    """Make a rule's `subsets` from each subset's weight by category."""
    return {name: Subset(category, weight) for category in weights for name, weight in weights[category].items()}


def all_responses(row: Group) -> Order:
    return tuple(range(len(row.responses)))


def chosen_count(row: Group) -> int:
    """How many of its responses, from the first, are the right ones."""
    ranks = [1, 2] if row.strength else value_of(row, "ranks")
    if not isinstance(ranks, list) or [*dict.fromkeys(ranks)] != [1, 2] or ranks != sorted(ranks):
        raise UserError(f"row {row.id} needs lists of texts in `chosen` and `rejected`, and no tie", key="data")
    return ranks.count(1)


def margins(row: Group, scores: RowScores) -> dict[tuple[int, int], float]:
    """A right response's score less a wrong one's, by their places, for any two that were scored together."""
    chosen, found = chosen_count(row), {}
    for order, order_scores in scores.items():
        value = {place: score.value or 0 for place, score in zip(order, order_scores, strict=True)}
        found |= {(i, j): value[i] - value[j] for i in order for j in order if i < chosen <= j}
    return found


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
