"""Measuring documents in a model's tokens."""

from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from ...core.store import Lazy
from ..loading.hub import is_trusted, not_loaded
from ..loading.locations import locate

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def token_starts(tokenizer: Tokenizer, text: str) -> Sequence[int]:
    """The index of the character at which each token starts."""
    # Unlike `encode`, `encode_batch` lets other threads run meanwhile.
    encoding: Any = tokenizer.encode_batch([text], add_special_tokens=False)[0]
    return Lazy(lambda token: encoding.token_to_chars(token)[0], range(len(encoding)))


def load_tokenizer(model: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(
            locate(model), trust_remote_code=is_trusted()
        ).backend_tokenizer
    except (OSError, ValueError) as error:
        raise not_loaded(model, error) from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
