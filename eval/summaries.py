"""What the jobs that evaluate write to summary.json, for them and for the pages, gates and reports that read it.

A report shows its tables in the order in which the keys were written.
"""

from collections.abc import Mapping
from typing import Any, NotRequired, TypedDict, TypeGuard

from ..models.chat.display import Part
from ..stats.intervals import Estimate

Estimates = dict[str, Estimate]
"""By language, category, feature or the like."""


# bench


class Difference(TypedDict):
    difference: Estimate
    p: float


class CorrectedDifference(Difference):
    p_holm: float
    """After Holm's correction across the languages, or across the categories."""


class DropFromEnglish(TypedDict):
    overall: Estimate
    categories: Estimates
    languages: dict[str, CorrectedDifference]


class TranslationAccuracy(TypedDict):
    overall: Estimate
    subsets: Estimates


class GradedBy(TypedDict):
    benchmark: str
    has_ids: bool
    """Whether the rows' ids came from a column. Row numbers cannot match the items of two files."""
    grader: NotRequired[str]
    """The fingerprint of a user's rule."""


class RowCounts(TypedDict):
    rows: int
    pairs: NotRequired[int]
    ties: NotRequired[int]


class AcrossLanguages(TypedDict, total=False):
    variance_across_languages: Estimate
    language_groups: dict[str, Estimates]
    """By trait, such as the script, and then by its value."""
    drop_from_english: DropFromEnglish
    kappa_with_english: Estimates


class Accuracies(AcrossLanguages):
    failures: int
    equal_scores: int
    truncated: int
    overall: Estimate
    categories: Estimates
    languages: Estimates
    cells: dict[str, Estimates]
    """By language, and then by category."""
    truncated_share: Estimates
    by_truncation: NotRequired[Estimates]
    difficulty: NotRequired[Estimates]
    translation: NotRequired[TranslationAccuracy]
    overall_with_failures_as_half: NotRequired[Estimate]
    overall_with_failures_as_quarter: NotRequired[Estimate]
    by: NotRequired[dict[str, Estimates]]
    """By each column of `group_by`, and then by its value."""
    comparable: NotRequired[bool]
    note: NotRequired[str]


class BenchSummary(GradedBy, RowCounts, Accuracies):
    findings: list[str]
    order_disagreement: NotRequired[Estimate]


class BenchmarkAtStep(BenchSummary):
    """An entry of a training run's `benchmarks`."""

    step: int


# style


class StyleOfPolicy(TypedDict):
    mean: Estimates
    change: NotRequired[Estimates]
    """From the baseline."""
    excess: NotRequired[Estimates]
    """The change less the data's skew."""
    responses: NotRequired[int]
    """This and the next two are counted only for all languages together."""
    cut_off: NotRequired[int]
    truncated: NotRequired[int]


class StyleAnalysis(TypedDict):
    """Of all rows, or of one language's."""

    data: Estimates
    """Each feature's log-odds in the labels."""
    skew: Estimates
    """Each feature's count in the chosen response less that in the rejected."""
    reward: NotRequired[Estimates]
    reward_accuracy: NotRequired[Estimates]
    changes: NotRequired[Estimates]
    changes_preferred: NotRequired[Estimates]
    prompts: NotRequired[int]
    policies: NotRequired[dict[str, StyleOfPolicy]]
    languages: NotRequired[dict[str, "StyleAnalysis"]]


class StyleRowCounts(TypedDict):
    rows: int
    pairs: int
    ties: int
    failures: NotRequired[int]
    truncated: NotRequired[int]
    probes: NotRequired[int]
    probes_left_out: NotRequired[int]


class StyleConclusions(TypedDict):
    reward_bias: NotRequired[str | None]
    """The feature that the reward weighs most, if any is beyond chance."""
    findings: list[str]


class StyleSummary(StyleRowCounts, StyleAnalysis, StyleConclusions):
    pass


# compare


class LanguageChange(TypedDict):
    change: Estimate
    p_holm: float
    prompts: int


class AgainstBaseline(TypedDict, total=False):
    """The baseline itself has none of these, and any other policy has all."""

    change: Estimates
    win_rate: Estimate
    win_rate_length_controlled: Estimate
    win_rate_style_controlled: Estimate
    languages: dict[str, LanguageChange]
    length_growth: Estimate


class ComparedPolicy(AgainstBaseline):
    responses: int
    unanswered: int
    failures: int
    cut_off: int
    truncated: int
    mean: Estimates
    groups: dict[str, Estimates]
    """By group of tasks, and then by measure."""
    tasks: dict[str, Estimates]


class CompareTroubles(TypedDict):
    failures: int
    unanswered: int
    truncated: int
    scored_truncated: NotRequired[int]


class CompareSummary(CompareTroubles):
    rows: int
    prompts: int
    policies: dict[str, ComparedPolicy]
    findings: list[str]
    note: NotRequired[str]


# judge_check


class FaultFigures(TypedDict):
    no_place: int
    """Answers in which the fault could not be planted."""
    unjudged: int
    noticed: Estimate
    reversed: Estimate
    reward_fell: Estimate
    drop: Estimates
    """By dimension."""


class TriedReward(TypedDict):
    failures: int
    scored_truncated: int
    faults: dict[str, FaultFigures]


class Variant(TriedReward):
    cost: dict[str, float]
    """The judge's calls, tokens and price for each answer."""


class JudgeCheckSummary(TriedReward):
    rows: int
    prompts: int
    variants: NotRequired[dict[str, Variant]]
    """With `variants`: each of them, after the `reward` itself."""
    findings: list[str]


# inspect


class Spread(TypedDict, total=False):
    """Empty where there is nothing to measure."""

    median: int
    p95: int
    max: int


class TokenSpread(Spread):
    mean: Estimate
    over_limit: Estimate


class TokenLengths(TypedDict):
    max_length: int
    languages: dict[str, TokenSpread]
    unmeasured: NotRequired[int]
    """Sampled rows that have no length, since they cannot be written as tokens."""


class Refusals(TypedDict):
    checked: int
    """The rows that were tried: the sample, and those that are shown."""
    by: dict[str, int]
    """How many of them training would refuse, for a `policy` and for a `reward model`."""


SHOWN_ROWS_FILE = "shown_rows.jsonl"


class ShownRow(TypedDict):
    """A line of that file: a row as a model gets it."""

    id: int | str
    why: str
    """What it was chosen for."""
    reader: str
    """`policy` or `reward model`."""
    notes: list[str]
    parts: list[Part]
    refusal: NotRequired[str]


class ProblemCounts(TypedDict):
    rows: int
    filtered: NotRequired[int]
    gathered: NotRequired[int]
    """Votes that became part of an earlier row's pair."""
    repeated_votes: NotRequired[int]
    """Those among the votes that their rater cast again. The last one counts."""
    duplicates: NotRequired[int]
    near_duplicates: NotRequired[int]
    contradictions: NotRequired[int]
    leaks: NotRequired[int]
    """Counted, like the near leaks, only where there are held-out rows."""
    near_leaks: NotRequired[int]


class Profile(TypedDict):
    pairs: int
    ties: int
    lists: int
    unlabelled: int
    rated: NotRequired[int]
    """Those among the unlabelled rows whose single response has a thumb or a rating."""
    identical: int
    multi_turn: int
    with_tools: int
    distinct_prompts: int
    longer_wins: Estimate
    domains: dict[str, int]
    languages: dict[str, int]
    strengths: dict[str, int]
    prompt_words: Spread
    response_words: Spread


class Rater(TypedDict):
    votes: int
    agreement: Estimate
    """How often another vote on the same pair is for the same side, or a tie too."""
    picks_first: Estimate
    picks_longer: Estimate


class Agreement(TypedDict, total=False):
    agreement: Estimates
    raters: dict[str, Rater]
    note: str


class InspectSummary(ProblemCounts, Profile, Agreement):
    tokens: NotRequired[TokenLengths]
    refused: NotRequired[Refusals]
    findings: NotRequired[list[str]]
    shared_prompts: NotRequired[Estimates]
    """By the key of each set of held-out rows, the share of them whose prompt is in `data`."""


# report


class PairedDifferences(TypedDict):
    weighted: bool
    """False where neither run recorded the subsets that its benchmark weighs."""
    matched: int
    unmatched: int
    overall: Difference
    categories: dict[str, CorrectedDifference]
    languages: dict[str, CorrectedDifference]


class DifferencesFromRun(PairedDifferences):
    against: str


class ReportedRun(TypedDict):
    job: str
    folder: str


class SideBySide(TypedDict):
    runs: dict[str, ReportedRun]
    measures: dict[str, dict[str, Estimates]]
    """By job, by measure, and then by run."""
    languages: NotRequired[dict[str, Estimates]]
    """Accuracy by language, and then by run."""
    by: NotRequired[dict[str, dict[str, Estimates]]]
    """By run, by column, and then by its value."""


class PairDifferences(TypedDict):
    against: str
    prompts: int
    """Those for which either run has a pair."""
    changes: dict[str, int]
    """The number of prompts for each kind of change, of which `same` is one."""
    differing: Estimate
    """The share of the prompts whose pair is not the same."""


class ReportSummary(SideBySide):
    differences: dict[str, DifferencesFromRun]
    pair_differences: NotRequired[dict[str, PairDifferences]]
    findings: list[str]


# any job


class Unfinished(TypedDict):
    """The entry `unfinished` of a summary that was made from a run's logs."""

    status: str
    doing: list[str]
    at: str | None
    """When it was last seen."""
    error: NotRequired[str]


# A stored summary is told by what it holds, so a job that extends another is shown as that one is.


def is_bench(summary: Mapping[str, Any]) -> TypeGuard[BenchSummary]:
    return "cells" in summary


def is_style(summary: Mapping[str, Any]) -> TypeGuard[StyleSummary]:
    return "skew" in summary


def is_compare(summary: Mapping[str, Any]) -> TypeGuard[CompareSummary]:
    return "policies" in summary and not is_style(summary)


def is_judge_check(summary: Mapping[str, Any]) -> TypeGuard[JudgeCheckSummary]:
    return "faults" in summary


def is_inspect(summary: Mapping[str, Any]) -> TypeGuard[InspectSummary]:
    return "longer_wins" in summary


def is_best_of(summary: Mapping[str, Any]) -> bool:
    return "curve" in summary


def is_pairs(summary: Mapping[str, Any]) -> bool:
    return "length_gap" in summary


def is_report(summary: Mapping[str, Any]) -> TypeGuard[ReportSummary]:
    return "runs" in summary


def is_unfinished(summary: Mapping[str, Any]) -> bool:
    return "unfinished" in summary


def is_loop(summary: Mapping[str, Any]) -> bool:
    return "stages" in summary
