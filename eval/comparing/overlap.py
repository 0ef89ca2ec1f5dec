"""How many words an answer shares with a reference, from 0 to 100, in any script and with no judge."""

from collections import Counter
from collections.abc import Sequence

import regex
from rapidfuzz.distance import LCSseq

from ...data.text.segmentation import words

ARTICLES = {"a", "an", "the"}
SHORT_WORDS = 10
# Where these scripts' words end depends on the text around them.
UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")


def f1(answer: str, reference: str) -> float:
    """The F-measure of shared words in any order, without English articles, as in SQuAD."""
    ours, theirs = (Counter(w for w in words(text.casefold()) if w not in ARTICLES) for text in (answer, reference))
    return _f_measure((ours & theirs).total(), ours.total(), theirs.total())


def rouge_l(answer: str, reference: str) -> float:
    """The F-measure of the longest sequence of words that both have in the same order."""
    ours, theirs = words(answer.casefold()), words(reference.casefold())
    return _f_measure(LCSseq.similarity(ours, theirs), len(ours), len(theirs))


def has_answer(answer: str, references: Sequence[str]) -> float | None:
    """100 if the answer has all the words of a short reference in a row, and else 0. None if no reference is short."""
    if not (short := list(filter(is_short, references))):
        return None
    return 100.0 * any(_holds(answer, reference) for reference in short)


def is_short(reference: str) -> bool:
    return 0 < len(words(reference)) <= SHORT_WORDS


def _holds(answer: str, reference: str) -> bool:
    if len(letter := reference.strip(" .()")) == 1 and letter.isupper():  # The choice "A" is not the article "a".
        return letter in words(answer)
    first, *rest = words(reference.casefold())
    wanted = rest if rest and first in ARTICLES else [first, *rest]
    return _spelt_out(wanted) in _spelt_out(words(answer.casefold()))


def _spelt_out(found: Sequence[str]) -> str:
    """The words, each between spaces and without an English possessive. In an unspaced script, each character is."""
    plain = (word.removesuffix("'s").removesuffix("’s") for word in found)
    return " " + " ".join(" ".join(word) if UNSPACED.match(word) else word for word in plain) + " "


def _f_measure(shared: int, ours: int, theirs: int) -> float:
    return 200 * shared / (ours + theirs) if shared else 0.0
