"""One row for each vote becomes one pair with its `individual_preference`, as HelpSteer3 has it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np

from ...core.config import Config
from ...core.errors import UserError
from ...core.files import digest
from ...core.store import Lazy
from ...stats.intervals import cluster_codes
from ...stats.reliability import rater_log_odds
from ...stats.wording import counted
from ..labels import STRONGEST, annotations, swapped, value_of
from ..records import Group, column_key, label_key
from ..sources import DataConfig, Rows
from ..turns import Response, as_text

log = logging.getLogger(__name__)

RATER_COLUMNS = ("rater", "rater_id", "annotator", "annotator_id")
FEWEST_REPEATED_PAIRS = 3
LOGGED_RATERS = 10


@dataclass(frozen=True)
class Gathered:
    groups: Sequence[Group]
    """The rows in their places. The first vote on each pair has become that pair."""
    merged: list[int] = field(default_factory=list)
    """The places of the later votes."""
    repeated: int = 0
    """How many votes were replaced by a later one of the same rater."""

    def note(self) -> str | None:
        if self.repeated:
            return f"{counted(self.repeated, 'votes')} gave way to the same rater's later vote on the same pair."


class VotesConfig(Config):
    gather_votes: bool | Literal["auto"] = "auto"
    """Make one pair of the rows that vote on it. `auto`: if they name a `rater`, or most of a source's pairs repeat."""
    weigh_raters: bool = False
    """Weigh each vote by how reliable its rater is, as the other raters' votes show."""

    def gathered(self, data: DataConfig, rows: Rows, key: str = "data") -> Gathered:
        gathered = _gather(data, rows, self.gather_votes) if self.gather_votes else Gathered(rows.groups)
        if not self.weigh_raters:
            return gathered
        weights = _rater_weights(gathered.groups)
        if not weights and key == "data":
            raise UserError("no vote in `data` names its `rater`", key="weigh_raters")
        return replace(gathered, groups=Lazy(lambda pair: _weighed(pair, weights), gathered.groups))


def rater_of(group: Group) -> str | None:
    names = (str(value).strip() for column in RATER_COLUMNS if (value := value_of(group, column)) is not None)
    return next(filter(None, names), None)


def awaits_vote(group: Group) -> bool:
    """Whether the row has a response A and a response B, and no winner yet."""
    return group.strength is None and value_of(group, "response_a") is not None


def _gather(data: DataConfig, rows: Rows, mode: Literal[True, "auto"]) -> Gathered:
    groups = rows.groups
    ballots: dict[tuple[str, str], list[int]] = {}
    raters: set[str] = set()
    for span, lot in zip(rows.spans, data.lots(), strict=True):
        for pair, places in _votes_in(groups, span, mode, raters).items():
            ballots.setdefault((lot, pair), []).extend(places)
    by_first = {places[0]: places for places in ballots.values()}
    merged = sorted(place for places in ballots.values() for place in places[1:])
    if merged:
        log.info("%d votes are on %d pairs.", len(merged) + len(ballots), len(ballots))

    def counted_votes(places: list[int]) -> Sequence[Group]:
        """Of each rater's votes the last. A name that all rows have, such as `crowd`, is not one person's."""
        votes = [groups[place] for place in places]
        return _last_votes(votes) if len(raters) > 1 else votes

    def group_at(index: int) -> Group:
        return _pair_of(groups[index], counted_votes(by_first[index])) if index in by_first else groups[index]

    repeated = sum(len(places) - len(counted_votes(places)) for places in ballots.values() if places[1:])
    return Gathered(Lazy(group_at, range(len(groups))) if ballots else groups, merged, repeated)


def _votes_in(
    groups: Sequence[Group], span: range, mode: Literal[True, "auto"], raters: set[str]
) -> dict[str, list[int]]:
    """The places of one source's votes, by a hash of their pair. Its raters are added to `raters`."""
    places: dict[str, list[int]] = {}
    first_winner: dict[str, str | None] = {}
    has_raters = has_dissent = False
    for index in span:
        group = groups[index]
        if group.strength is None or value_of(group, "individual_preference"):
            continue
        sides, prompt = _sides(group), [(message["role"], _unspaced([message])) for message in group.prompt]
        pair, winner = digest([prompt, group.tools, sorted(sides)]), sides[0] if group.strength else None
        places.setdefault(pair, []).append(index)
        has_dissent |= first_winner.setdefault(pair, winner) != winner
        if rater := rater_of(group):
            has_raters = True
            raters.add(label_key(rater))
    # Any large data set has a few duplicates and contradictions, which do not make it a file of votes.
    repeated = sum(len(rows) > 1 for rows in places.values())
    mostly_repeats = has_dissent and repeated >= FEWEST_REPEATED_PAIRS and 2 * repeated > len(places)
    return places if mode is True or has_raters or mostly_repeats else {}


def _last_votes(rows: Sequence[Group]) -> list[Group]:
    return list({label_key(rater_of(row) or "") or place: row for place, row in enumerate(rows)}.values())


def _pair_of(first_row: Group, votes: Sequence[Group]) -> Group:
    """The pair with the majority's verdict, under the id of its first row."""
    first = _sides(first_row)[0]
    strength = _verdict([_score_for(first, vote) for vote in votes], [1] * len(votes))
    sign = np.sign(strength)
    pair = next((vote for vote in votes if np.sign(_score_for(first, vote)) == sign), first_row)
    meta = {name: value for name, value in pair.meta.items() if column_key(name) not in RATER_COLUMNS}
    direction = 1 if swapped(pair) else -1  # A negative score is for response 1.
    entries = [_entry(vote, pair, direction) for vote in votes]
    meta |= {"overall_preference": direction * abs(strength), "individual_preference": entries}
    return replace(pair, id=first_row.id, strength=abs(strength), meta=meta, chosen_came_first=None)


def _sides(vote: Group) -> list[str]:
    """A hash of each response. Spacing counts only where nothing else tells the two apart, as spreadsheets vary it."""
    a, b = map(_unspaced, vote.responses)
    return [a, b] if a != b else list(map(digest, vote.responses))


def _unspaced(text: Response) -> str:
    return digest(as_text(text, reasoning=True).split())


def _score_for(side: str, vote: Group) -> float:
    """The vote's strength, which is negative if it went to the other response."""
    return (vote.strength or 0) * (1 if _sides(vote)[0] == side else -1)


def _verdict(scores: Sequence[float], weights: Sequence[float]) -> float:
    """The mean score of the side that weighs more, or 0 if neither does or most of the weight is on ties."""
    lean = round(float(np.sign(scores) @ np.array(weights)), 9)
    on_ties = sum(weight for score, weight in zip(scores, weights, strict=True) if not score)
    return 0 if not lean or 2 * on_ties > sum(weights) else fmean(score for score in scores if score * lean > 0)


def _entry(vote: Group, pair: Group, direction: int) -> dict[str, Any]:
    """A vote as an entry of the pair's `individual_preference`, with the columns in which it differs from the pair."""
    score = direction * _score_for(_sides(pair)[0], vote)
    entry: dict[str, Any] = {"score": max(-STRONGEST, min(STRONGEST, score)) or 0, "id": vote.id}
    if rater := rater_of(vote):
        entry["rater"] = rater
    if vote.chosen_came_first is not None:
        saw_chosen_first = vote.chosen_came_first == (_sides(vote)[0] == _sides(pair)[0])
        entry["shown_first"] = 1 if saw_chosen_first != swapped(pair) else 2
    columns = {name: value for name, value in vote.meta.items() if column_key(name) not in RATER_COLUMNS}
    differing = {name: value for name, value in columns.items() if pair.meta.get(name) != value}
    return entry | {"meta": differing} if differing else entry


def _rater_weights(groups: Sequence[Group]) -> dict[str, float]:
    """The log-odds of each rater, by `label_key`. Votes without a rater count as those of one more, named ""."""
    pairs, raters, sides = [], [], []
    for index, group in enumerate(groups):
        votes = annotations(group)
        for vote in votes if any(vote.rater for vote in votes) else ():
            pairs.append(index)
            raters.append(label_key(vote.rater or ""))
            sides.append(np.sign(vote.score))
    if not pairs:
        return {}
    log_odds = rater_log_odds(np.array(pairs), cluster_codes(raters, len(raters)), np.array(sides))
    weights = dict(zip(dict.fromkeys(raters), log_odds.tolist(), strict=True))
    lowest = sorted(weights, key=weights.__getitem__)[:LOGGED_RATERS]
    log.info("The raters' weights, from the lowest: %s", ", ".join(f"{name} {weights[name]:.2f}" for name in lowest))
    return weights


def _weighed(pair: Group, weights: dict[str, float]) -> Group:
    """The pair with the verdict of its weighted votes, and with each vote's weight as its `log_odds`."""
    votes = annotations(pair)
    if not any(vote.rater for vote in votes):
        return pair
    log_odds = [weights[label_key(vote.rater or "")] for vote in votes]
    preference = _verdict([vote.score for vote in votes], log_odds)
    entries = [
        vote.model_dump(exclude_none=True) | {"log_odds": weight} for vote, weight in zip(votes, log_odds, strict=True)
    ]
    meta = {name: value for name, value in pair.meta.items() if column_key(name) != "individual_preference"}
    meta |= {"overall_preference": preference, "individual_preference": entries}
    if (preference > 0) != swapped(pair):
        pair = replace(pair, responses=pair.responses[::-1], margin=None)
    return replace(pair, strength=abs(preference), meta=meta)
