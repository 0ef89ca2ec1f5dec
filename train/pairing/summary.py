"""What a `pairs` run counts and averages."""

import logging
from collections.abc import Iterable
from typing import NotRequired, TypedDict

from ...data.records import Sample
from ...rewards.interface import Score
from ...rewards.saved_scores import is_unjudged
from ...stats.intervals import Estimate, mean

log = logging.getLogger(__name__)


class SampleCounts(TypedDict):
    responses: int
    sampling_failures: int
    cut_off: int
    truncated: int
    """Prompts that were shortened."""


class ScoringSummary(TypedDict, total=False):
    """What a run that pairs by scores adds to its summary."""

    failures: int
    scored_truncated: int
    no_statements: int
    unjudged: int
    """Responses that no judge was asked about, since their prompt could give no pair."""
    note: str
    score: Estimate
    dimensions: dict[str, Estimate]


class PairsSummary(SampleCounts, ScoringSummary):
    rows: int
    prompts: int
    samples_past_limit: NotRequired[int]
    winner: NotRequired[SampleCounts]
    pairs: int
    # The prompts that gave no pair, by their `Reason`.
    too_few_finished: int
    too_few_scores: int
    identical: int
    ties: int
    no_length_match: int
    small_gap: int
    score_gap: NotRequired[Estimate]
    length_gap: Estimate
    """In words."""


class ScoreTally:
    """Collects the counts and means of a `ScoringSummary`, one score at a time."""

    def __init__(self) -> None:
        self._failures = self._truncated = self._no_statements = self._unjudged = 0
        # By "score" or a dimension's name: the values, and the prompt of each, which is its cluster.
        self._figures: dict[str, tuple[list[float], list[int]]] = {"score": ([], [])}

    def add(self, score: Score, prompt_index: int) -> None:
        if is_unjudged(score):
            self._unjudged += 1
            return
        self._truncated += score.truncated
        if score.value is None:
            self._failures += 1
            return
        self._no_statements += bool(score.detail.get("no_statements"))
        for name, value in ({"score": score.value} | score.detail.get("dimensions", {})).items():
            values, clusters = self._figures.setdefault(name, ([], []))
            if value is not None:
                values.append(value)
                clusters.append(prompt_index)

    def summary(self) -> ScoringSummary:
        means = {name: mean(values, clusters) for name, (values, clusters) in self._figures.items()}
        summary = ScoringSummary(failures=self._failures, scored_truncated=self._truncated)
        if self._no_statements:
            summary["no_statements"] = self._no_statements
        if self._unjudged:
            summary["unjudged"] = self._unjudged
        summary["score"] = means.pop("score")
        if means:
            summary["dimensions"] = means
        return summary


def count_samples(sampled: Iterable[list[Sample]]) -> SampleCounts:
    """Count the samples, with a warning if any was cut off."""
    counts = SampleCounts(responses=0, sampling_failures=0, cut_off=0, truncated=0)
    for samples in sampled:
        written = [sample for sample in samples if not sample.error]
        counts["responses"] += len(written)
        counts["sampling_failures"] += len(samples) - len(written)
        counts["cut_off"] += sum(sample.finished is False for sample in written)
        counts["truncated"] += any(sample.truncated for sample in samples)
    if counts["cut_off"]:
        log.warning(
            "%d of %d responses were cut off at sampling.max_new_tokens.", counts["cut_off"], counts["responses"]
        )
    return counts
