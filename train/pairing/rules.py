"""Which two of a prompt's candidates make its pair."""

from collections.abc import Iterable, Sequence
from itertools import permutations
from math import isclose
from typing import Literal, NamedTuple

from pydantic import Field

from ...core.config import Config
from ...data.records import Sample
from ...data.text.segmentation import words
from ...data.turns import as_text

# Why a prompt gave no pair, in the order in which they are tested.
Reason = Literal["too_few_finished", "too_few_scores", "identical", "ties", "no_length_match", "small_gap"]


class PairingRules(Config):
    min_scored: int = Field(default=2, ge=2)
    """A prompt needs this many candidates that have a score and may be paired. LongReward asks for 5."""
    min_gap: float = Field(default=0, ge=0)
    """The chosen response must score at least this much above the rejected one. Ties never make a pair."""
    allow_cut_off: bool = False
    """Also pair candidates that were cut off at sampling.max_new_tokens."""
    max_length_ratio: float | None = Field(default=None, ge=1)
    """Take the largest gap among pairs whose longer response has at most this many times the shorter one's words."""

    def may_pair(self, sample: Sample) -> bool:
        return sample.error is None and (self.allow_cut_off or sample.finished is not False)


class Choice(NamedTuple):
    """The places of a pair's two responses among the candidates."""

    chosen: int
    rejected: int


class Pair(NamedTuple):
    chosen: Sample
    rejected: Sample
    scores: dict[str, float]
    """`chosen_score` and `rejected_score`, for the row's `meta`. A winner's answer is not scored."""


Outcome = Pair | Reason
"""A prompt's pair, or why it has none."""


def choose(samples: Sequence[Sample], scores: Sequence[float | None], rules: PairingRules) -> Choice | Reason:
    """The pair with the largest gap that the rules allow, or the reason why there is none."""
    scored = {index: score for index, score in enumerate(scores) if score is not None}
    if isinstance(pairs := _distinct_pairs(samples, list(scored), rules), str):
        return pairs
    # Equal means of other terms can differ in their last bit.
    gaps = {(a, b): scored[a] - scored[b] for a, b in pairs if not isclose(scored[a], scored[b], rel_tol=1e-12)}
    if not (pairs := [pair for pair in pairs if gaps.get(pair, 0) > 0]):
        return "ties"
    if not (pairs := _of_like_length(samples, pairs, rules)):
        return "no_length_match"
    best = max(pairs, key=gaps.__getitem__)
    return best if gaps[best] >= rules.min_gap or isclose(gaps[best], rules.min_gap) else "small_gap"


def obstacle(samples: Sequence[Sample], rules: PairingRules) -> Reason | None:
    """Why these candidates give no pair whatever their scores, or None if they may give one."""
    if isinstance(pairs := _distinct_pairs(samples, range(len(samples)), rules), str):
        return pairs
    return None if _of_like_length(samples, pairs, rules) else "no_length_match"


def against_winner(winners: Iterable[Sample], candidates: Iterable[Sample], rules: PairingRules) -> Outcome:
    """Pair the winner's first usable answer with the policy's first."""
    chosen = next(filter(rules.may_pair, winners), None)
    rejected = next(filter(rules.may_pair, candidates), None)
    if chosen is None or rejected is None:
        return "too_few_finished"
    return "identical" if _whole_text(chosen) == _whole_text(rejected) else Pair(chosen, rejected, {})


def length(sample: Sample) -> int:
    """The words of a response, without its reasoning."""
    return len(words(as_text(sample.text)))


def _distinct_pairs(samples: Sequence[Sample], scored: Sequence[int], rules: PairingRules) -> list[Choice] | Reason:
    """Any two of the `scored` candidates that may be paired and differ, in both orders."""
    texts = {index: _whole_text(samples[index]) for index in scored if rules.may_pair(samples[index])}
    if len(texts) < rules.min_scored:
        return "too_few_scores" if len(scored) < rules.min_scored else "too_few_finished"
    return [Choice(a, b) for a, b in permutations(texts, 2) if texts[a] != texts[b]] or "identical"


def _of_like_length(samples: Sequence[Sample], pairs: list[Choice], rules: PairingRules) -> list[Choice]:
    if not (ratio := rules.max_length_ratio):
        return pairs
    lengths = list(map(length, samples))
    return [Choice(a, b) for a, b in pairs if max(lengths[a], lengths[b]) <= ratio * min(lengths[a], lengths[b])]


def _whole_text(sample: Sample) -> str:
    return as_text(sample.text, reasoning=True).strip()
