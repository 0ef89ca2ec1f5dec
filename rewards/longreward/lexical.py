"""BM25 over ICU's words, for all of a prompt's statements in one sparse product."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

from ...data.segmentation import words

K1, B = 1.5, 0.75


class Bm25:
    def __init__(self, chunks: Sequence[str]) -> None:
        self._counter: Any = CountVectorizer(analyzer=_terms)  # pyright: ignore[reportArgumentType]
        tf = self._counter.fit_transform(chunks).astype(float).tocoo()  # [chunks, terms]
        df, length = np.bincount(tf.col), np.bincount(tf.row, tf.data)
        idf = np.log1p((len(chunks) - df + 0.5) / (df + 0.5))
        tf.data = idf[tf.col] * tf.data / (tf.data + K1 * (1 - B + B * length[tf.row] / length.mean()))
        self._weights = tf.T.tocsr()

    def scores(self, statements: Sequence[str]) -> np.ndarray:
        """[statements, chunks]."""
        return (self._counter.transform(statements) @ self._weights).toarray()


def _terms(text: str) -> list[str]:
    return [word for piece in text.casefold().split() for word in _words(piece)] or ["-"]  # No text may be empty.


_words = lru_cache(2**16)(words)  # Between spaces, most pieces recur.
