"""What a row says about its responses: preferences, rankings, and each annotator's own verdict."""

import math
import unicodedata
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, Json, TypeAdapter, ValidationError
from scipy.special import expit

from ..core.errors import UserError, explain
from ..core.store import Lazy
from .records import Group, column_key

NO_DOMAIN = "none"
STRONGEST = 3


class Comparison(NamedTuple):
    """Two of a group's responses by their places. At strength 0 they are a tie."""

    better: int
    worse: int
    strength: float


class Annotation(BaseModel):
    """One annotator's entry in `individual_preference`."""

    model_config = ConfigDict(allow_inf_nan=False, extra="allow", coerce_numbers_to_str=True)

    score: float = Field(ge=-STRONGEST, le=STRONGEST)
    """As in the file: negative prefers response 1."""
    reasoning: str | None = None
    rater: str | None = None
    shown_first: Literal[1, 2] | None = None
    """The response that the rater saw first, where that is known."""
    log_odds: float | None = None
    """That this rater is right. `weigh_raters` adds it."""


_ANNOTATIONS = TypeAdapter(list[Annotation] | Json[list[Annotation]])
_NUMBERS = TypeAdapter(list[float], config=ConfigDict(allow_inf_nan=False))


def value_of(group: Group, column: str) -> Any:
    """The value of a column that is kept in `meta`, whatever the case and spacing of its name."""
    return next((value for name, value in group.meta.items() if column_key(name) == column), None)


def margin_of(columns: Mapping[str, Any]) -> float | None:
    """The number in a `margin` column, if there is one."""
    return next((number_in(value) for name, value in columns.items() if column_key(name) == "margin"), None)


def number_in(value: Any) -> float | None:
    """The finite number that a value is or spells, or else None."""
    try:
        number = float(unicodedata.normalize("NFKC", str(value)))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def domain_of(group: Group) -> str:
    return str(group.meta.get("domain") or "").strip() or NO_DOMAIN


def comparisons(group: Group) -> list[Comparison]:
    """The row's `labelled_comparisons`, or none if it has no label that can be read."""
    try:
        return labelled_comparisons(group)
    except UserError:
        return []


def unread_columns(group: Group) -> str:
    """Advice for a row without a preference, where its other columns may hold one."""
    if group.liked is not None:
        return "Thumbs on single responses are for `rm`, `kto` and `sft`"
    if group.responses and value_of(group, "response_a") is not None:
        return (
            "`response_a` and `response_b` have no `winner`. If a column says which is better, as a, b or tie, name it "
            "as data.columns.winner=NAME"
        )
    if len(group.responses) == 1 and group.meta:
        return "For `rm` or `kto`, name the column of a thumb as data.columns.label=NAME, or of a number as rating"
    if group.responses or len(group.meta) < 2 or "query" in group.meta:  # A document's question has a known format.
        return ""
    return (
        f"The columns {', '.join(group.meta):.300} were not taken as responses. If they hold a preference, name them "
        "as data.columns.chosen=NAME and rejected, or as response_a, response_b and winner"
    )


def labelled_comparisons(group: Group) -> list[Comparison]:
    """The comparisons that a row's label makes: one for a pair, and one for any two responses of a ranked list."""
    if group.strength is not None:
        return [Comparison(0, 1, group.strength)]
    column = next((name for name in ("ranks", "scores") if isinstance(value_of(group, name), list)), None)
    if column is None or len(group.responses) < 2:
        cause = "is not a preference pair, with a chosen and a rejected, nor `responses` with their `ranks`"
        raise UserError(". ".join(filter(None, [f"row {group.id} {cause}", unread_columns(group)])))
    values = _checked(_NUMBERS, group, column)
    if len(values) != len(group.responses):
        raise UserError(f"row {group.id}: `{column}` needs a number for each of its {len(group.responses)} responses")
    order = sorted(range(len(values)), key=values.__getitem__, reverse=column == "scores")
    return [Comparison(i, j, int(values[i] != values[j])) for i, j in combinations(order, 2)]


def as_pairs(groups: Sequence[Group]) -> Sequence[Group]:
    """Each pair as it is, and in place of a ranked list every pair of its responses."""
    rows, places = array("q"), array("q")
    for index, group in enumerate(groups):
        count = len(labelled_comparisons(group))
        rows.extend([index] * count)
        places.extend(range(count))

    def pair(index: int) -> Group:
        group = groups[rows[index]]
        better, worse, strength = comparisons(group)[places[index]]
        return replace(group, responses=(group.responses[better], group.responses[worse]), strength=strength)

    return Lazy(pair, range(len(rows)))


def annotations(group: Group) -> list[Annotation]:
    """The verdicts of a HelpSteer3 row, or of gathered votes. Elsewhere nothing says which response is their first."""
    if "overall_preference" not in group.meta or not value_of(group, "individual_preference"):
        return []
    return _checked(_ANNOTATIONS, group, "individual_preference")


def swapped(group: Group) -> bool:
    """Whether the chosen response is the file's response 2."""
    return float(group.meta.get("overall_preference") or 0) > 0


def support(group: Group) -> float | None:
    """The share of annotators who prefer the chosen response. One who saw a tie counts half.

    Where the raters are weighed, it is the probability that the chosen response is the better one.
    """
    if not (votes := annotations(group)):
        return None
    sides = [((vote.score > 0) - (vote.score < 0)) * (1 if swapped(group) else -1) for vote in votes]
    if any(vote.log_odds is None for vote in votes):
        return (sum(sides) / len(sides) + 1) / 2
    return float(expit(sum(side * (vote.log_odds or 0) for side, vote in zip(sides, votes, strict=True))))


def _checked(adapter: TypeAdapter, group: Group, column: str) -> Any:
    try:
        return adapter.validate_python(value_of(group, column))
    except ValidationError as error:
        raise UserError(f"row {group.id}: `{column}`: {explain(error).splitlines()[0]}") from error
