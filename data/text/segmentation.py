"""Words, sentences and chunks in any script. Sentences and chunks are slices, which join to give the text again."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from icu4py.breakers import SentenceBreaker, WordBreaker

# ICU would end a sentence at every line break of wrapped text, and after a list item's number.
WRAPPED_LINE = re.compile(r"\n(?<=[^\n]\n)(?=[a-zà-öø-ÿа-я])")
ITEM_NUMBER = re.compile(r"^([ \t]*\d{1,3})\.(?= )", re.MULTILINE)
ITEM_MARK = re.compile(r"^\s*(?:[-*•]|\d{1,2}[.)])\s+")
# Thai has no full stop. A space ends a sentence or a clause, and also sets off names and numbers, so short runs join.
THAI_SENTENCE = re.compile(r".{30,}?[\u0e01-\u0e2e\u0e30-\u0e45\u0e47-\u0e4e] +(?=[\u0e01-\u0e44].{14})|.+", re.DOTALL)
THAI = re.compile(r"[\u0e01-\u0e4e] ")
CONTEXT_CHARACTERS = 200


def words(text: str) -> list[str]:
    """Split into words by ICU's rules, which also find them in scripts that are written without spaces."""
    return [piece for piece in WordBreaker(text, "und") if piece.isalnum() or any(map(str.isalnum, piece))]


def sentences(text: str) -> list[str]:
    unwrapped = ITEM_NUMBER.sub(r"\1)", WRAPPED_LINE.sub(" ", text))
    lengths: list[int] = []  # ICU's own offsets count UTF-16 units.
    for sentence in SentenceBreaker(unwrapped, "en@ss=standard"):
        if sentence.isspace() and lengths:
            lengths[-1] += len(sentence)
        else:
            lengths += map(len, THAI_SENTENCE.findall(sentence) if THAI.search(sentence) else [sentence])
    return [text[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def is_claim(sentence: str) -> bool:
    """Whether a sentence states something. A heading does not, nor does what introduces a list."""
    text = sentence.strip().rstrip("*")
    return bool(words(text)) and not text.startswith("#") and not text.endswith((":", "："))


def claims(text: str) -> list[str]:
    """The sentences that state something, each without a list item's bullet or number."""
    return [ITEM_MARK.sub("", sentence).strip() for sentence in sentences(text) if is_claim(sentence)]


def chunks(text: str, token_starts: Sequence[int], tokens: int) -> list[str]:
    """Split into chunks of at most `tokens`. Each ends with a sentence if its last quarter allows, or else a word."""
    sentence_ends = list(accumulate(map(len, sentences(text)), initial=0))
    cuts, first = [0], 0
    while first + tokens < len(token_starts):
        earliest, latest = max(token_starts[first + tokens * 3 // 4], cuts[-1] + 1), token_starts[first + tokens]
        # Some tokenizers count a word's leading space as its start.
        cut = sentence_ends[bisect_right(sentence_ends, latest + text[latest].isspace()) - 1]
        if cut < earliest:
            start = max(cuts[-1], latest - CONTEXT_CHARACTERS)
            word_ends = accumulate(map(len, WordBreaker(text[start : latest + CONTEXT_CHARACTERS], "und")))
            cut = max((start + end for end in word_ends if earliest <= start + end <= latest), default=latest)
        cuts.append(max(cut, cuts[-1] + 1))
        first = max(first + 1, bisect_right(token_starts, cuts[-1]) - 1)
    return [text[start:end] for start, end in pairwise([*cuts, len(text)]) if start < end]
