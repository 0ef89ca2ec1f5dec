"""A document in chunks, and the chunks that are nearest to a statement."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import Field

from ...data.config import Config
from ...models.loading import default_device
from ...models.locations import ModelName, locate


class RetrieverConfig(Config):
    model: ModelName = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    """A sentence-transformers model. Its tokenizer also measures the chunks."""
    chunk_tokens: int = Field(default=128, ge=8)
    """Tokens in one chunk of evidence."""
    top_k: int = Field(default=5, ge=1)
    """Chunks that are shown for each statement."""


class Retriever:
    def __init__(self, config: RetrieverConfig) -> None:
        from sentence_transformers import SentenceTransformer

        self.config = config
        self._model: Any = SentenceTransformer(locate(config.model), device=str(default_device()))
        # A chunk with its special tokens must fit, or its end would not count.
        wanted = max(self._model.max_seq_length, config.chunk_tokens + 8)
        self._model.max_seq_length = min(wanted, getattr(self._model[0].config, "max_position_embeddings", wanted))

    def token_starts(self, text: str) -> list[int]:
        encoding = self._model.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return [start for start, _ in encoding["offset_mapping"]]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        return self._model.encode(list(texts), normalize_embeddings=True, show_progress_bar=False)


class Document:
    """Tokenised once and embedded once, however many responses are checked against it."""

    def __init__(self, text: str, retriever: Retriever) -> None:
        self._text, self._retriever = text, retriever
        self._starts = retriever.token_starts(text)
        self._evidence = self.chunks(retriever.config.chunk_tokens)

    def chunks(self, tokens: int) -> list[str]:
        """Slices of the text itself, so that no character is lost in any script."""
        cuts = [0, *self._starts[tokens::tokens], len(self._text)]
        return [self._text[start:end] for start, end in pairwise(cuts)]

    def evidence(self, statements: Sequence[str]) -> list[list[str]]:
        """The nearest chunks for each statement, in document order."""
        if not statements:
            return []
        similarity = self._retriever.embed(statements) @ self._embeddings.T
        nearest = np.argsort(-similarity, axis=1, kind="stable")[:, : self._retriever.config.top_k]
        return [[self._evidence[index] for index in sorted(row)] for row in nearest]

    @cached_property
    def _embeddings(self) -> np.ndarray:
        return self._retriever.embed(self._evidence)
