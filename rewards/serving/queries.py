"""Finding where the response starts in an OpenRLHF query.

A query is decoded from the prompt's and the response's tokens, while the prompt is sent as it was before tokenising.
So the query may spell the prompt differently, and of a prompt that was too long it has only the end.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import islice

SHORTEST_OVERLAP = 8  # The characters of a prompt that a query must have kept. Fewer could agree by chance.
MOST_REPEATS = 64
BROKEN_CHARACTER = "\ufffd"  # What is decoded where a cut falls between the tokens of one character.
REPEATS = "the prompt was cut and repeats itself, so the response could start at several places"


class UnclearQuery(Exception):
    """It cannot be told where a query's response starts."""


def spellings_of(prompt: str, decoded: str | None = None) -> list[str]:
    """The ways in which a query may spell a prompt. `decoded` is what the policy's tokenizer gives back for it."""
    normalised = [unicodedata.normalize(form, prompt) for form in ("NFC", "NFKC")]
    return [spelling for spelling in dict.fromkeys([prompt, decoded, *normalised]) if spelling]


def response_in(query: str, spellings: Sequence[str], ending: re.Pattern[str] | None = None) -> str:
    """The text that follows the prompt in the query. `ending` matches the tokens at which sampling stops."""
    for prompt in spellings:
        if query.startswith(prompt):
            return query[len(prompt) :]
    # A cut is tried before a search for the whole prompt, which would also find a response's quotation of it.
    cut = query.lstrip(BROKEN_CHARACTER)
    if lengths := max(list(islice(_overlaps(prompt, cut), 2)) for prompt in spellings):
        if len(lengths) == 2 and _could_be_sampled(cut, lengths[1], lengths[0], ending):
            raise UnclearQuery(REPEATS)
        return cut[lengths[0] :]
    for prompt in spellings:
        if prompt in query:  # After padding, or a start token.
            return query.partition(prompt)[2]
    raise UnclearQuery("neither the prompt nor its end is there")


def _overlaps(prompt: str, query: str) -> Iterator[int]:
    """Yield the length of each end of the prompt that the query starts with, the longest first.

    An overlap of n to 2n characters ends with the prompt's last n. Searching for those, and halving n, takes linear
    time, where trying every length would take quadratic time.
    """
    longest = min(len(prompt), len(query))
    while longest >= SHORTEST_OVERLAP:
        shortest = max(SHORTEST_OVERLAP, longest // 2)
        tail, start, candidates = prompt[-shortest:], -1, []
        while (start := query.find(tail, start + 1, longest)) >= 0:
            candidates.append(start + shortest)
            if len(candidates) > MOST_REPEATS:
                raise UnclearQuery(REPEATS)
        yield from (length for length in reversed(candidates) if prompt.endswith(query[:length]))
        longest = shortest - 1


def _could_be_sampled(query: str, start: int, end: int, ending: re.Pattern[str] | None) -> bool:
    """Whether `query[start:end]`, which is the prompt's end, could as well be a response that carries on a repetition.

    A response does not go on past a stop token, and is not taken to repeat more text than the policy was shown.
    """
    return end - start <= start and not (ending and ending.search(query, start, end))
