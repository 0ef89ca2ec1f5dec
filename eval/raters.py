"""Each rater's agreement with the others, and their bias to one side or to length."""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from ..data.labels import annotations, swapped
from ..data.records import Group, one_spelling
from ..data.turns import as_text
from ..stats.intervals import Estimate, cluster_codes, difference, mean, rate
from ..stats.significance import holm, p_value, sign_beyond_chance
from ..stats.wording import listed, percent
from .summaries import Rater

FEWEST_VOTES = 20  # That a test of a rater needs.
LEVEL = 0.02  # Stricter than elsewhere, since a finding is about a person.
FIRST = "the response that is shown first"

Test = tuple[float, str]
"""A p-value, and what to say of the rater if it is low."""
NOTHING: Test = (1, "")


class Votes:
    """The votes on pairs that name a rater. A side is 1 for response 1, -1 for response 2, and 0 for neither."""

    def __init__(self, pairs: Sequence[Group], clusters: NDArray) -> None:
        """`clusters` is [pairs]."""
        names, languages, table, couples = [], [], [], []
        for pair, cluster in zip(pairs, clusters, strict=True):
            votes = annotations(pair)
            if not any(vote.rater for vote in votes):
                continue
            chosen, rejected = (len(as_text(response)) for response in pair.responses)
            longer = np.sign(chosen - rejected) * (-1 if swapped(pair) else 1)
            couples += permutations(range(len(table), len(table) + len(votes)), 2)
            for vote in votes:
                names.append(vote.rater or "")
                languages.append(pair.language)
                table.append((-np.sign(vote.score), {1: 1, 2: -1, None: 0}[vote.shown_first], longer, cluster))
        self._names = one_spelling(names)
        self._rater, self._language = cluster_codes(self._names, len(names)), cluster_codes(languages, len(names))
        self._side, self._first, self._longer, self._cluster = np.array(table, dtype=int).reshape(-1, 4).T
        # Each vote with every other vote on its pair.
        self._vote, self._other = np.array(couples, dtype=int).reshape(-1, 2).T
        self._agree = self._side[self._vote] == self._side[self._other]

    def raters(self) -> dict[str, Rater]:
        """Each rater's figures, from the lowest agreement to the highest."""
        raters = {name: self._figures(code) for name, code in self._codes().items()}
        agreements = {name: rater["agreement"]["value"] for name, rater in raters.items()}
        known = {name: value for name, value in agreements.items() if value is not None}
        return {name: raters[name] for name in sorted(known, key=known.__getitem__)} | raters

    def findings(self, raters: dict[str, Rater]) -> Iterator[str]:
        """Name the raters who may guess or who are biased. Holm's correction is over all raters and tests."""
        tests: dict[tuple[str, str], Test] = {}
        for name, code in self._codes().items():
            figures = raters[name]
            if figures["agreement"]["n"] >= FEWEST_VOTES:
                if guessing := self._guessing(code, figures["agreement"]):
                    tests[name, "agreement"] = guessing
                tests[name, "side"] = self._bias(code, self._first, figures["picks_first"], FIRST)
                tests[name, "length"] = self._bias(code, self._longer, figures["picks_longer"], "the longer response")
            elif figures["picks_first"]["n"] >= FEWEST_VOTES:
                tests[name, "side"] = _side_alone(figures["picks_first"])
        adjusted = holm({key: p for key, (p, _) in tests.items()})
        found = [f"Rater {key[0]} {sentence}" for key, (_, sentence) in tests.items() if adjusted[key] < LEVEL]
        yield from found
        if tests and not found:
            yield f"No rater stands out beyond chance. Tested: {listed(sorted({kind for _, kind in tests}))}."
        if all(kind != "agreement" for _, kind in tests):
            yield f"To tell who guesses, three raters need {FEWEST_VOTES} votes each on pairs that others voted on too."

    def _codes(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(dict.fromkeys(self._names)) if name}

    def _figures(self, code: int) -> Rater:
        is_theirs = self._rater == code
        picks = {}
        for name, cue in {"first": self._first, "longer": self._longer}.items():
            decided = is_theirs & (self._side != 0) & (cue != 0)
            picks[name] = rate(self._side[decided] == cue[decided], self._cluster[decided].tolist())
        agreement = rate(*self._by_vote(is_theirs[self._vote], self._agree))
        return Rater(
            votes=int(is_theirs.sum()), agreement=agreement, picks_first=picks["first"], picks_longer=picks["longer"]
        )

    def _by_vote(self, couples: NDArray, values: NDArray) -> tuple[NDArray, list[int]]:
        """For each vote that is in these `couples`, the mean of their `values` and its cluster. Both are [couples]."""
        votes, places = np.unique(self._vote[couples], return_inverse=True)
        return np.bincount(places, values[couples]) / np.bincount(places), self._cluster[votes].tolist()

    def _guessing(self, code: int, agreement: Estimate) -> Test | None:
        """Test whether the rater agrees less than the others do among themselves, in the rater's languages.

        Honest raters differ too, so it counts only if the agreement is nearer to chance than to the others'.
        """
        is_theirs = self._rater == code
        in_their_languages = np.isin(self._language, self._language[is_theirs])
        without_them = (in_their_languages & ~is_theirs)[self._vote] & ~is_theirs[self._other]
        others = mean(*self._by_vote(without_them, self._agree))
        if others["value"] is None or agreement["value"] is None:
            return None
        their_ties, other_ties = (np.mean(self._side[part] == 0) for part in (is_theirs, ~is_theirs))
        chance = their_ties * other_ties + (1 - their_ties) * (1 - other_ties) / 2
        p = p_value(difference(mean(*self._by_vote(is_theirs[self._vote], self._agree)), others))
        if p is None or agreement["value"] >= min(others["value"], (chance + others["value"]) / 2):
            return NOTHING
        return p, (
            f"may be guessing, or judging by another standard. They agree with the others on {percent(agreement)} of "
            f"their votes, where the others agree on {others['value']:.1%} and a coin would on {chance:.0%}."
        )

    def _bias(self, code: int, cue: NDArray, picks: Estimate, wording: str) -> Test:
        """Test whether the rater follows a cue more, or less, than the others do on the same pairs."""
        side, other_side, vote_cue = self._side[self._vote], self._side[self._other], cue[self._vote]
        couples = (self._rater[self._vote] == code) & (side * other_side * vote_cue != 0)
        values, clusters = self._by_vote(couples, vote_cue * (side - other_side) / 2)
        excess = mean(values, clusters)
        p, sign = p_value(excess, len(set(clusters))), sign_beyond_chance(excess)
        # Beside one biased rater, all the others lean the other way. So the rater must lean by themselves too.
        if p is None or not sign or sign != sign_beyond_chance(picks, 0.5):
            return NOTHING
        size = f"{100 * abs(excess['value'] or 0):.0f} points {'more' if sign > 0 else 'less'}"
        return p, f"picks {wording} in {percent(picks)} of their votes, {size} than the others do on the same pairs."


def _side_alone(picks_first: Estimate) -> Test:
    """Where nobody else voted on a rater's pairs, test their share against one half."""
    firsts = round((picks_first["value"] or 0) * picks_first["n"])
    return float(binomtest(firsts, picks_first["n"]).pvalue), (
        f"picks {FIRST} in {percent(picks_first)} of their votes. That is a bias if the sides came in a random order."
    )
