"""A stand-in for LongReward's completeness, for where no judge is at hand. It does not read the row's answer."""

from typing import Any

from prefloop.data.text.segmentation import sentences, words
from prefloop.rewards.longreward.lexical import Bm25


def completeness(prompt: list[dict[str, Any]], responses: list[str], meta: dict[str, Any]) -> list[float]:
    """The share of the note's words that each response has.

    The note is the document's sentence that is nearest to the query. Repeating the query earns nothing.
    """
    query = meta["query"]
    document = sentences(prompt[-1]["content"].removesuffix(query))
    note = document[Bm25(document).scores([query]).argmax()]
    wanted = _distinct_words(note) - _distinct_words(query)
    return [len(wanted & _distinct_words(response)) / max(len(wanted), 1) for response in responses]


def _distinct_words(text: str) -> set[str]:
    return set(words(text.casefold()))
