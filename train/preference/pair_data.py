"""Preferences as tokens, for `rm` and `dpo`. Every row that is left out is counted."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...core.errors import UserError
from ...core.store import subset
from ...data.cleaning.selection import Selection, by_temperature, describe
from ...data.labels import as_pairs, comparisons
from ...data.ratings import joined_by_prompt
from ...data.records import Group, without_ties
from ...models.passes import TokenGroup
from ..engine.tokenised import Tokenised, tokenise
from .style_removal import rebalanced

log = logging.getLogger(__name__)

Encode = Callable[[Group], TokenGroup]


@dataclass(frozen=True)
class PairSet:
    groups: Sequence[Group]
    """The text, by each pair's `index`."""
    pairs: Sequence[Tokenised]
    counts: dict[str, int]


@dataclass(frozen=True)
class PairData:
    train: PairSet
    held_out: PairSet | None
    note: str | None
    rated_held_out: PairSet | None = None
    """The held-out responses with thumbs or ratings, joined by their prompts."""

    @classmethod
    def of(cls, selection: Selection, encode: Encode, lists: bool = False, ties: bool = False) -> "PairData":
        """Tokenise the rows. `lists` keeps a ranked list as one group, in place of its pairs, and `ties` keeps ties."""
        train = _for_training(selection, encode, lists, ties)
        unseen, note = selection.held_out or (), selection.note
        is_rated = np.array([bool(row.targets) for row in unseen], dtype=bool)
        pairs, singles = (subset(unseen, np.flatnonzero(part).tolist()) for part in (~is_rated, is_rated))
        if len({row.targets[0] for row in singles}) == 1:
            alike = (
                f"The {len(singles)} held-out single responses all have the same thumb or rating, and measure nothing."
            )
            if not pairs:
                raise UserError(f"{alike} Hold out more, by `eval_data` or `validation_share`")
            singles, note = (), " ".join(filter(None, [note, alike]))
        return cls(
            train, _held_out(pairs, encode) if pairs else None, note, _rated(singles, encode) if singles else None
        )


def _for_training(selection: Selection, encode: Encode, lists: bool, ties: bool) -> PairSet:
    rows = joined_by_prompt(selection.train) if lists else as_pairs(selection.train)
    kinds = list(map(_kind, rows))
    used = [index for index, kind in enumerate(kinds) if ties or kind != "ties"]
    if set(kinds) == {"ties"}:
        raise UserError("every pair is a tie", key="data")
    groups = subset(rows, used)
    pairs = tokenise("data", groups, encode)
    # Identical responses teach nothing.
    kept = [pair.index for pair in pairs if kinds[used[pair.index]] == "rated" or not _identical(pair)]
    counts = Counter(kinds[used[index]] for index in kept)
    if not counts["pairs"] + counts["lists"] + counts["rated"]:
        raise UserError("in every pair, both responses have the same tokens", key="data")
    ranked = counts["lists"] if lists else sum(group.strength is None for group in selection.train)
    summary = (
        {"rows": len(selection.train) + sum(selection.counts.values()), "pairs": counts["pairs"]}
        | ({"lists": ranked} if ranked else {})
        | ({"rated": sum(len(group.targets) for group in groups)} if counts["rated"] else {})
        | {"ties": counts["ties"] if ties else kinds.count("ties"), "identical": len(used) - len(kept)}
        | selection.counts
        | {"truncated": sum(pairs[index].tokens.truncated for index in kept)}
    )
    if selection.balanced:
        places = rebalanced(subset(groups, kept), selection.balanced)
        summary["not_drawn"] = len(kept) - len(set(places))
        kept = [kept[place] for place in places]
    log.info("data: %s", describe(summary))
    drawn = by_temperature([groups[index].language for index in kept], selection.language_temperature)
    return PairSet(groups, subset(pairs, (kept[place] for place in drawn)), summary)


def _held_out(selected: Sequence[Group], encode: Encode) -> PairSet:
    """The held-out pairs. One of identical responses stays, as a pair that the model does not get right."""
    rows = as_pairs(selected)
    if not (groups := without_ties(rows)):
        raise UserError("every pair is a tie", key="eval_data")
    pairs = tokenise("eval_data", groups, encode)
    counts = {"rows": len(selected), "pairs": len(pairs), "ties": len(rows) - len(pairs)}
    counts |= {"identical": sum(map(_identical, pairs)), "truncated": sum(pair.tokens.truncated for pair in pairs)}
    log.info("eval_data: %s", describe(counts))
    return PairSet(groups, pairs, counts)


def _rated(singles: Sequence[Group], encode: Encode) -> PairSet:
    groups = joined_by_prompt(singles)
    rows = tokenise("eval_data", groups, encode)
    return PairSet(groups, rows, {"rated": len(singles), "truncated": sum(row.tokens.truncated for row in rows)})


def _kind(group: Group) -> str:
    if group.targets:
        return "rated"
    if not any(comparison.strength for comparison in comparisons(group)):
        return "ties"
    return "lists" if group.strength is None else "pairs"


def _identical(pair: Tokenised) -> bool:
    first, *others = pair.tokens.by_reply([branch.as_bytes() for branch in pair.tokens.branches()])
    return all(other == first for other in others)
