"""How many words an answer shares with a reference, from 0 to 100, in any script and with no judge."""

from collections import Counter

from rapidfuzz.distance import LCSseq

from ...data.text.segmentation import words

ARTICLES = {"a", "an", "the"}


def f1(answer: str, reference: str) -> float:
    """The F-measure of shared words in any order, without English articles, as in SQuAD."""
    ours, theirs = (Counter(w for w in words(text.casefold()) if w not in ARTICLES) for text in (answer, reference))
    return _f_measure((ours & theirs).total(), ours.total(), theirs.total())


def rouge_l(answer: str, reference: str) -> float:
    """The F-measure of the longest sequence of words that both have in the same order."""
    ours, theirs = words(answer.casefold()), words(reference.casefold())
    return _f_measure(LCSseq.similarity(ours, theirs), len(ours), len(theirs))


def _f_measure(shared: int, ours: int, theirs: int) -> float:
    return 200 * shared / (ours + theirs) if shared else 0.0
