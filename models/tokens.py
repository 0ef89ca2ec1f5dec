"""Measuring documents in a model's tokens."""

from functools import cache

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from ..data.errors import UserError, first_line
from .locations import locate

MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def token_starts(model: str, text: str) -> list[int]:
    # Unlike `encode`, this lets other threads run meanwhile.
    (encoding,) = _tokenizer(locate(model)).encode_batch([text], add_special_tokens=False)
    return [start for start, _ in encoding.offsets]


@cache
def _tokenizer(model: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False).backend_tokenizer
    except (OSError, ValueError) as error:
        raise UserError(f"{model}: {first_line(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
