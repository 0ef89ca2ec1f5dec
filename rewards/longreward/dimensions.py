"""Helpfulness, logicality and completeness: each is one rating of a response, from 0 to 10."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from ...llm.judges import Judge, Question, Reply, filler
from ...llm.verdicts import answer_all, last_verdict, scale, whole_text
from .prompts import Prompts, placed
from .retrieval import Document

RATINGS = scale(0, 10)
NOTHING = re.compile(r"<none\s*/?>|^\W*No relevant information\W*$", re.IGNORECASE)
TYPICAL_NOTE_TOKENS = 150


@dataclass(frozen=True)
class Case:
    """One query on one document, with all the distinct responses to it."""

    judge: Judge
    prompts: Prompts
    document: Document
    query: str
    responses: Sequence[str]


@dataclass(frozen=True)
class Rating:
    """One dimension of one response. With neither value nor error, the dimension does not apply to it."""

    value: float | None = None
    error: str | None = None
    analysis: str = ""
    detail: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False
    """A guided judge's reply was cut off and used as far as it went, so statements or notes may be missing."""


async def rate(name: str, case: Case, **more: str) -> list[Rating]:
    """Ask the judge to rate each response on the dimension `name`. `more` fills the prompt's other fields."""
    questions = [
        Question(case.prompts.messages(name, query=case.query, **more, response=response), RATINGS)
        for response in case.responses
    ]
    answers = await answer_all(case.judge, questions, last_verdict)
    return [Rating(answer.value, answer.error, answer.reply.text) for answer in answers]


async def completeness(case: Case, part_tokens: int) -> list[Rating]:
    """Have the judge take notes on each part of the document, and rate each response against those notes."""
    parts = await case.document.chunks(part_tokens)
    typical = partial(filler, TYPICAL_NOTE_TOKENS)
    questions = [
        Question(case.prompts.messages("extract", passage=part, query=case.query), typical_reply=typical)
        for part in parts
    ]
    extracts = await answer_all(case.judge, questions, _note)
    if error := next((extract.error for extract in extracts if extract.error), None):
        return [Rating(error=f"notes on the document: {error}")] * len(case.responses)
    # In very long documents, whole percentages would give two parts one place.
    ends, digits = list(accumulate(map(len, parts), initial=0)), 0 if len(parts) < 20 else 2
    places = [f"{start / ends[-1]:.{digits}%} to {end / ends[-1]:.{digits}%}" for start, end in pairwise(ends)]
    notes = {place: extract.value for place, extract in zip(places, extracts, strict=True) if extract.value}
    truncated = not all(extract.reply.finished for extract in extracts)
    return [
        Rating(rating.value, rating.error, rating.analysis, {"notes": notes}, truncated)
        for rating in await rate("completeness", case, notes=placed(notes))
    ]


def _note(question: Question, reply: Reply) -> str:
    return NOTHING.sub("", whole_text(question, reply)).strip()
