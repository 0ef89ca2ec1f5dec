"""Thumbs and ratings on single responses, as targets from 0 to 1."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.errors import UserError
from ..core.store import Lazy, in_chunks
from .labels import number_in, value_of
from .records import Group, column_key
from .thumbs import thumb_of

log = logging.getLogger(__name__)

RATING_COLUMNS = ("rating", "stars", "score")
MOST_JOINED = 8  # Responses of one prompt in a group, which a forward pass takes whole.


class Scale(NamedTuple):
    """The worst and the best rating. The worst may be the higher number, as with school grades."""

    worst: float = 0
    best: float = 1

    @classmethod
    def of(cls, groups: Iterable[Group], given: tuple[float, float] | None) -> "Scale":
        """The `given` scale, once the ratings are seen to be on it, or else the one from their lowest to highest."""
        ratings = {rating: group.id for group in groups if (rating := rating_of(group)) is not None}
        if given and not ratings:
            raise UserError(f"no row of `data` has a number in {', '.join(RATING_COLUMNS)}", key="rating_scale")
        if not ratings:
            return cls()
        scale = cls(*given) if given else cls(min(ratings), max(ratings))
        if scale.worst == scale.best:
            raise UserError(f"needs a worst and a best rating that differ, and not {scale.best:g}", key="rating_scale")
        if outside := [rating for rating in ratings if not min(scale) <= rating <= max(scale)]:
            raise UserError(f"row {ratings[outside[0]]} has the rating {outside[0]:g}", key="rating_scale")
        log.info("Ratings run from %g, the worst, to %g. rating_scale sets that.", *scale)
        return scale

    def target(self, row: Group) -> float:
        rating = rating_of(row)
        return float(bool(row.liked)) if rating is None else (rating - self.worst) / (self.best - self.worst)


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


def joined_by_prompt(rows: Sequence[Group], scale: Scale) -> Sequence[Group]:
    """The rows, with the rated responses to one prompt joined into a group that has their `targets`."""
    members: dict[str | int, list[int]] = {}
    for index, row in enumerate(rows):
        members.setdefault(row.prompt_key() if is_rated(row) else index, []).append(index)

    def group_of(indices: Sequence[int]) -> Group:
        singles = [rows[index] for index in indices]
        if not is_rated(singles[0]):
            return singles[0]
        group = singles[0].with_responses([single.responses[0] for single in singles])
        sampled_ids = [ids for single in singles for ids in single.sampled_ids]
        return replace(group, targets=list(map(scale.target, singles)), sampled_ids=sampled_ids)

    return Lazy(group_of, [chunk for indices in members.values() for chunk in in_chunks(indices, MOST_JOINED)])


def as_thumbs(rows: Sequence[Group], scale: Scale) -> tuple[Sequence[Group], int]:
    """Each response as a row with a thumb, and the number of rows that give none: ties, and ratings in the middle."""
    thumbs = [(index, *thumb) for index, row in enumerate(rows) for thumb in _thumbs(row, scale)]

    def single(thumb: tuple[int, int, bool]) -> Group:
        index, place, liked = thumb
        row = rows[index]
        meta = {name: value for name, value in row.meta.items() if column_key(name) not in RATING_COLUMNS}
        return replace(row, responses=[row.responses[place]], strength=None, liked=liked, meta=meta)

    return Lazy(single, thumbs), len(rows) - len({index for index, *_ in thumbs})


def _thumbs(row: Group, scale: Scale) -> Iterator[tuple[int, bool]]:
    """The place and the thumb of each response that has one. A pair's chosen response is liked, and the other not."""
    if is_rated(row):
        yield from [(0, target > 0.5)] if (target := scale.target(row)) != 0.5 else []
    elif row.strength is None:
        raise UserError(f"row {row.id} is a ranked list, which says of no response that it is good. Use `dpo`")
    elif row.strength:
        yield from [(0, True), (1, False)]
