"""cases.jsonl: a few of a run's rows with their texts, which its report shows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypedDict

from .records import Group
from .text.language_names import in_words
from .turns import Response, as_text

CASES_FILE = "cases.jsonl"
SHOWN_CASES, SHOWN_CHARACTERS = 12, 3000


class Case(TypedDict):
    heading: str
    """Cases that have the same one are shown together."""
    title: str
    prompt: str
    texts: dict[str, str]
    """What is shown side by side, by its caption."""


def case_of(row: Group, heading: str, remark: str, texts: Mapping[str, Response]) -> Case:
    return Case(
        heading=heading,
        title=f"{in_words(row.language)}, id {row.id}: {remark}",
        prompt=shortened(row.prompt[-1]["content"]),
        texts={caption: shortened(as_text(text, reasoning=True)) for caption, text in texts.items()},
    )


def first_of_each(kinds: Sequence[str], count: int = SHOWN_CASES) -> list[int]:
    """The places of the rows to show, from a list in order of interest. Each kind's first comes before any second."""
    seen: Counter[str] = Counter()
    turns = []
    for kind in kinds:
        seen[kind] += 1
        turns.append(seen[kind])
    return sorted(range(len(kinds)), key=turns.__getitem__)[:count]


def shortened(text: str, limit: int = SHOWN_CHARACTERS) -> str:
    half = limit // 2
    return text if len(text) <= limit else f"{text[:half]}\n[…]\n{text[-half:]}"
