"""The `compare` job's items: one answer of one policy, with all that was measured of it."""

from collections.abc import Sequence
from typing import TypedDict

from ...data.records import Sample
from ...data.turns import Response, as_text

BASELINE = "baseline"
EXAMPLES_FILE = "examples.jsonl"
Responses = dict[str, Sequence[list[Sample]]]
"""By policy, and then by prompt."""


class Rating(TypedDict, total=False):
    rating: float | None
    """The judge's, from 0 to 100."""
    error: str | None
    analysis: str


class Facts(TypedDict, total=False):
    supported: float | None
    """The percentage of its statements that the document supports."""
    statements: int | None
    supported_statements: float | None
    facts_error: str | None


class Judgment(Rating, Facts):
    """Empty without a judge."""


class Rewarded(TypedDict, total=False):
    """Empty without a reward."""

    reward: float | None
    reward_error: str | None
    reward_margin: float | None
    """Over the mean of the baseline's answers that were scored beside it."""
    reward_truncated: bool


class StyleCounts(TypedDict):
    """Also holds the count of each other style feature, by its name."""

    length: int


class Answer(StyleCounts, Judgment, Rewarded):
    """A line of items.jsonl."""

    policy: str
    id: int | str
    row: int
    """The number of its prompt."""
    task: str
    group: str
    language: str
    response: Response
    finished: bool | None
    prompt_truncated: bool
    f1: float | None
    rouge_l: float | None
    has_answer: float | None


class Example(TypedDict):
    """A line of examples.jsonl."""

    id: int | str
    query: str
    reference: str | None
    answers: list[Answer]
    """Each policy's first."""


def without_failures(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if not sample.error]


def distinct_texts(responses: Responses, row: int) -> list[str]:
    """The answers of all policies to one prompt."""
    samples = (sample for by_prompt in responses.values() for sample in without_failures(by_prompt[row]))
    return list(dict.fromkeys(as_text(sample.text) for sample in samples))
