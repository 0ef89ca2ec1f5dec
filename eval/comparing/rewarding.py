"""`compare`'s answers as a reward scores them. A policy meets the baseline alone, since a reward may compare."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from ...core.store import Lazy
from ...data.records import Group
from ...rewards.interface import Score, Scorer
from .records import BASELINE, Responses, Rewarded, without_failures

SampleKey = tuple[int, str, int]  # The prompt's number, the policy, and the answer's place among that policy's.


class Match(NamedTuple):
    """A prompt whose answers a reward scores together: one policy's and the baseline's, where each has any."""

    row: int
    policies: list[str]


def matches(prompts: Sequence[Group], responses: Responses) -> tuple[list[Match], Sequence[Group]]:
    """List the matches, and make the group that the reward scores for each."""
    pairings = [[name, BASELINE] for name in responses if name != BASELINE] or [[BASELINE]]
    listed = []
    for row in range(len(prompts)):
        for pairing in pairings:
            if answering := [name for name in pairing if without_failures(responses[name][row])]:
                listed.append(Match(row, answering))

    def group(match: Match) -> Group:
        texts = [sample.text for name in match.policies for sample in without_failures(responses[name][match.row])]
        return prompts[match.row].with_responses(texts)

    return listed, Lazy(group, listed)


def rewards(scorer: Scorer, prompts: Sequence[Group], responses: Responses) -> dict[SampleKey, Rewarded]:
    """Score every answer."""
    listed, groups = matches(prompts, responses)
    scored: dict[SampleKey, list[Score]] = {}  # An answer of the baseline has a score from each match.
    baseline_means: dict[SampleKey, float] = {}
    for (row, names), scores in zip(listed, scorer.score_all(groups), strict=True):
        keys = [(row, name, place) for name in names for place in range(len(without_failures(responses[name][row])))]
        by_key = dict(zip(keys, scores, strict=True))
        baseline = _values(score for (_, name, _), score in by_key.items() if name == BASELINE)
        for key, score in by_key.items():
            scored.setdefault(key, []).append(score)
            if baseline and key[1] != BASELINE:
                baseline_means[key] = fmean(baseline)
    rewarded: dict[SampleKey, Rewarded] = {}
    for key, scores in scored.items():
        values = _values(scores)
        rewarded[key] = {
            "reward": fmean(values) if values else None,
            "reward_error": None if values else scores[0].error,
            "reward_margin": values[0] - baseline_means[key] if values and key in baseline_means else None,
            "reward_truncated": scores[0].truncated,
        }
    return rewarded


def _values(scores: Iterable[Score]) -> list[float]:
    return [score.value for score in scores if score.value is not None]
