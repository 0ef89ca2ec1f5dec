"""Columns that matter only to a loss. A job that trains uses them, refuses them, or says that it does neither."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ...core.errors import UserError
from ...core.store import Lazy
from ..formats.other_columns import is_in, renaming_advice
from ..labels import margin_of, number_in, value_of
from ..messages import is_empty, read_response
from ..ratings import ALL_COLUMNS
from ..records import Group, column_key
from ..thumbs import THUMB_COLUMNS, thumb_of
from ..turns import REASONING_FIELDS, Response, Turn, as_messages, as_text
from .votes import RATER_COLUMNS

log = logging.getLogger(__name__)

WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight")
# What to do about each kind of column that training passes over.
UNUSED: dict[str, str] = dict.fromkeys(
    WEIGHT_COLUMNS, "Rows count alike, unless they are in sources of their own with a `weight`"
)
UNUSED |= dict.fromkeys(THUMB_COLUMNS, "The pair alone says which response is better")
UNUSED |= dict.fromkeys(REASONING_FIELDS, "A response's reasoning belongs in its message")
UNUSED |= {"margin": "Only `rm loss=margin` takes it, from a column of its own beside a pair"}
# The columns that hold a row's responses, or say something of them.
OF_RESPONSES = {*UNUSED, *ALL_COLUMNS, *RATER_COLUMNS, "ranks", "scores", "completion", "output"}
OF_A_SIDE = re.compile(r"chosen|rejected|winner|_preference$|^(response|model)_[ab]$|^helpfulness[12]$")


def without_labels(meta: dict[str, Any]) -> dict[str, Any]:
    """A row's `meta` for its prompt with other responses, to which an old label must not seem to apply."""
    keys = {name: column_key(name) for name in meta}
    return {name: meta[name] for name, key in keys.items() if key not in OF_RESPONSES and not OF_A_SIDE.search(key)}


def for_imitation(rows: Sequence[Group]) -> tuple[Sequence[Group], str | None]:
    """The rows as `sft` learns them, and a note for its summary on the columns that it does not use.

    A row with no response gets its `answer` as one. Raises UserError for a row that may not be meant for imitation.
    Rows with a thumb down are still among them.
    """
    demonstrations = Lazy(demonstration, rows)
    return demonstrations, unused_columns(demonstrations)


def unused_columns(groups: Iterable[Group], uses_margin: bool = False) -> str | None:
    """Log and return a note on the columns that look as if they were for the loss, and have no part in it."""
    counts: Counter[str] = Counter()
    for group in groups:
        unused = {column_key(name) for name, value in group.meta.items() if _is_unused(group, column_key(name), value)}
        if group.margin is not None:
            unused = unused - {"margin"} if uses_margin else unused | {"margin"}
        elif uses_margin and "margin" in unused and margin_of(group.meta) is None:
            raise UserError(f"row {group.id}: `margin` is {value_of(group, 'margin')!r:.40}, and must be a number")
        counts.update(sorted(unused))
    notes = []
    for name, count in counts.items():
        notes.append(f"Training does not use `{name}`, which is set in {count} of the rows. {UNUSED[name]}.")
        log.warning(notes[-1])
    return " ".join(notes) or None


def _is_unused(group: Group, column: str, value: Any) -> bool:
    if column not in UNUSED or is_empty(value):
        return False
    if column in WEIGHT_COLUMNS:
        return number_in(value) != 1
    if column in THUMB_COLUMNS:  # JudgeBench's label made the pair, and is kept with its `pair_id`.
        return group.liked is None and "pair_id" not in group.meta
    return column == "margin" or not _is_in_responses(value, group.responses)


def _is_in_responses(value: Any, responses: Sequence[Response]) -> bool:
    return is_in(value, [{"content": as_text(response, reasoning=True)} for response in responses])


def demonstration(row: Group) -> Group:
    """One row as `for_imitation` gives it."""
    if row.strength is not None:
        return row
    try:
        row = _with_reasoning(_with_answer(row))
        _check_label(row)
    except ValueError as error:
        raise UserError(f"row {row.id}: {error}") from error
    return row


def _with_answer(row: Group) -> Group:
    """The row with its `answer` as the response, if it has no other."""
    answer = value_of(row, "answer")
    if row.responses or is_empty(answer):
        return row
    if isinstance(answer, list | dict | bool):
        raise ValueError("has no response, and its `answer` is not one text that could be learnt")
    return replace(row, responses=(read_response(answer),), liked=thumb_of(row.meta))


def _with_reasoning(row: Group) -> Group:
    """The row with its `reasoning_content` in its response. Under the other names, it may be a rater's reasoning."""
    for name, value in row.meta.items():
        key = column_key(name)
        if key not in REASONING_FIELDS or len(row.responses) != 1 or _is_in_responses(value, row.responses):
            continue
        first, *later = as_messages(row.responses[0])
        if later or Turn.of(first).reasoning or not isinstance(value, str):
            remedy = "Reasoning is learnt as a text in the `reasoning_content` of its message"
        elif key != "reasoning_content":
            remedy = f"To learn it before the answer, set data.columns.reasoning_content={name}"
        else:
            row = replace(row, responses=([first | {"reasoning_content": value}],))
            continue
        raise ValueError(f"`{name}` would not be learnt. {remedy}. {renaming_advice(name)}")
    return row


def _check_label(row: Group) -> None:
    """Raise ValueError if the row says something of its responses that is not understood."""
    if len(row.responses) == 2 and value_of(row, "response_a") is not None:
        raise ValueError("has two responses and no `winner`. Name the one to learn: data.columns.response=response_a")
    if row.liked is not None or not row.responses:
        return
    for name, value in row.meta.items():
        if column_key(name) in THUMB_COLUMNS and not is_empty(value):
            raise ValueError(
                f"`{name}` is {value!r:.40}, which is no thumb on one response, such as true, 0 or down. It is "
                f"unclear what should be learnt. {renaming_advice(name)}"
            )
