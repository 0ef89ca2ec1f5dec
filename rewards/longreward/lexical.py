"""BM25 over ICU's words, for all of a prompt's statements in one sparse product."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, count

import numpy as np
from scipy.sparse import csr_array

from ...data.text.segmentation import words

K1, B = 1.5, 0.75


class Bm25:
    def __init__(self, chunks: Sequence[str]) -> None:
        terms = list(map(_terms, chunks))
        self._columns = dict(zip(dict.fromkeys(chain.from_iterable(terms)), count()))
        tf = self._counts(terms).tocoo()
        df, length = np.bincount(tf.col), np.bincount(tf.row, tf.data)
        idf = np.log1p((len(chunks) - df + 0.5) / (df + 0.5))
        tf.data = idf[tf.col] * tf.data / (tf.data + K1 * (1 - B + B * length[tf.row] / length.mean()))
        self._weights = tf.T.tocsr()

    def scores(self, statements: Sequence[str]) -> np.ndarray:
        """How well each chunk matches each statement: [statements, chunks]."""
        known = [list(filter(self._columns.__contains__, _terms(statement))) for statement in statements]
        return (self._counts(known) @ self._weights).toarray()

    def _counts(self, texts: Sequence[list[str]]) -> csr_array:
        """How often each text has each term: [texts, terms]."""
        rows = np.repeat(np.arange(len(texts)), list(map(len, texts)))
        columns = np.fromiter(map(self._columns.__getitem__, chain.from_iterable(texts)), int)
        return csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(texts), len(self._columns)))


def _terms(text: str) -> list[str]:
    return list(chain.from_iterable(map(_words, text.casefold().split()))) or ["-"]  # No text may be empty.


_words = lru_cache(2**16)(words)  # Between spaces, most pieces recur.
