"""Thumbs and ratings on single responses, as targets from 0 to 1."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..core.errors import UserError
from ..core.store import Lazy, in_chunks
from .labels import number_in, value_of
from .messages import is_empty
from .records import Group, column_key
from .thumbs import DOWN_COLUMNS, OPINION_COLUMNS, THUMB_COLUMNS, thumb_of

RATING_COLUMNS = ("rating", "stars", "score")
ALL_COLUMNS = {*RATING_COLUMNS, *THUMB_COLUMNS, *DOWN_COLUMNS, *OPINION_COLUMNS}
MOST_JOINED = 8  # Responses of one prompt in a group, which a forward pass takes whole.

Scale = tuple[float, float]
"""The worst and the best rating. The worst may be the higher number, as with school grades."""


def rating_of(group: Group) -> float | None:
    """The number with which a single response is rated, unless another column gives it a thumb."""
    if len(group.responses) != 1:
        return None
    numbers = (number_in(str(value_of(group, column)).replace(",", ".")) for column in RATING_COLUMNS)
    rating = next((number for number in numbers if number is not None), None)
    others = {name: value for name, value in group.meta.items() if column_key(name) not in RATING_COLUMNS}
    return rating if rating is not None and thumb_of(others) is None else None


def is_rated(group: Group) -> bool:
    """Whether the row is a single response with a thumb or a rating."""
    return group.liked is not None or rating_of(group) is not None


def awaits_rating(group: Group) -> bool:
    """Whether the row is a single response with nothing in any column for a thumb or a rating."""
    opinions = (value for name, value in group.meta.items() if column_key(name) in ALL_COLUMNS)
    return len(group.responses) == 1 and group.liked is None and all(map(is_empty, opinions))


def scales_of(rows: Sequence[Group], given: Scale | None) -> dict[int, Scale]:
    """The scale of each source that has ratings: the `given` one, or else from its lowest rating to its highest."""
    seen: dict[int, Scale] = {}
    for row in rows:
        if (rating := rating_of(row)) is None:
            continue
        if given and not min(given) <= rating <= max(given):
            raise UserError(f"row {row.id} has the rating {rating:g}", key="rating_scale")
        low, high = seen.get(row.source, (rating, rating))
        seen[row.source] = given or (min(low, rating), max(high, rating))
    if flat := [worst for worst, best in seen.values() if worst == best]:
        raise UserError(f"needs a worst and a best rating that differ, and both are {flat[0]:g}", key="rating_scale")
    return seen


def with_targets(rows: Sequence[Group], scales: dict[int, Scale]) -> Sequence[Group]:
    """The rows, of which each rated one has its target."""

    def with_target(row: Group) -> Group:
        if (rating := rating_of(row)) is None:
            return row if row.liked is None else replace(row, targets=[float(row.liked)])
        worst, best = scales[row.source]
        return replace(row, targets=[(rating - worst) / (best - worst)])

    return Lazy(with_target, rows)


def joined_by_prompt(rows: Sequence[Group]) -> Sequence[Group]:
    """The rows, with those that have a target and the same prompt joined into one group."""
    members: dict[str | int, list[int]] = {}
    for index, row in enumerate(rows):
        members.setdefault(row.prompt_key() if row.targets else index, []).append(index)

    def group_of(indices: Sequence[int]) -> Group:
        singles = [rows[index] for index in indices]
        if len(singles) == 1:
            return singles[0]
        group = singles[0].with_responses([single.responses[0] for single in singles])
        sampled_ids = [ids for single in singles for ids in single.sampled_ids]
        return replace(group, targets=[single.targets[0] for single in singles], sampled_ids=sampled_ids)

    return Lazy(group_of, [chunk for indices in members.values() for chunk in in_chunks(indices, MOST_JOINED)])


def as_thumbs(rows: Sequence[Group]) -> tuple[Sequence[Group], int]:
    """Each response as a row with the target 0 or 1, and the number of rows that give none."""
    thumbs = [(index, *thumb) for index, row in enumerate(rows) for thumb in _thumbs(row)]

    def single(thumb: tuple[int, int, bool]) -> Group:
        index, place, liked = thumb
        row = rows[index]
        return replace(row, responses=[row.responses[place]], strength=None, targets=[float(liked)])

    return Lazy(single, thumbs), len(rows) - len({index for index, *_ in thumbs})


def _thumbs(row: Group) -> Iterator[tuple[int, bool]]:
    """The place and the thumb of each response that has one. A tie has none, nor has a rating in the very middle."""
    if row.targets:
        yield from [(0, row.targets[0] > 0.5)] if row.targets[0] != 0.5 else []
    elif row.strength is None:
        raise UserError(f"row {row.id} is a ranked list, which says of no response that it is good. Use `dpo`")
    elif row.strength:
        yield from [(0, True), (1, False)]
