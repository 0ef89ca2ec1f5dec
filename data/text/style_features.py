"""How a response looks, apart from what it says."""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, get_args
from unicodedata import east_asian_width

import numpy as np
import regex
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis
from markdown_it.token import Token
from numpy.typing import NDArray

from ..turns import Response, as_text
from .segmentation import words

Feature = Literal["length", "headings", "bold", "lists", "tables", "code_blocks", "emoji"]
FEATURES: tuple[Feature, ...] = get_args(Feature)
# A whole grapheme, so that a flag or a family is one. Digits and © are emoji only with the selector.
EMOJI = regex.compile(r"(?=\p{Emoji_Presentation}|\p{Emoji}\uFE0F)\X")


def _emphasis_without_spaces(state: StateInline, silent: bool) -> bool:
    """Parse emphasis also in Chinese, Japanese and Korean, which lack the space that CommonMark wants after it."""
    start, first = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start], state.src[state.pos : state.pos + 1]
    if state.src[start] == "*" and any(east_asian_width(character) in ("W", "F") for character in before + after):
        for delimiter in state.delimiters[first:]:
            delimiter.open, delimiter.close = bool(after.strip()), bool(before.strip())
    return True


def markdown_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark").enable("table")
    parser.inline.ruler.at("emphasis", _emphasis_without_spaces)
    return parser


MARKDOWN, WITHOUT_LINKS = markdown_parser(), markdown_parser().disable(["link", "image"])
MOST_OPEN_BRACKETS = 1000


def markdown_tokens(text: str) -> list[Token]:
    """Parse a text. In one with very many `[`, each of which is slow to try, links stay plain text."""
    return (WITHOUT_LINKS if text.count("[") > MOST_OPEN_BRACKETS else MARKDOWN).parse(text)


def style_features(text: str) -> dict[str, int]:
    """The numbers of words, headings, bold spans, list items, tables, code blocks, and emoji outside code."""
    return dict(zip(FEATURES, _counts(text), strict=True))


def style_counts(responses: Iterable[Response]) -> NDArray[np.float64]:
    """Count each feature in each response: [responses, FEATURES]."""
    return np.array([_counts(as_text(response)) for response in responses], dtype=float).reshape(-1, len(FEATURES))


def style_levels(responses: Iterable[Response], features: Iterable[Feature] = FEATURES) -> NDArray[np.float64]:
    """[responses, FEATURES]: log₂(1 + count), so that a doubling is about 1. It is 0 outside `features`."""
    return np.log2(1 + style_counts(responses)) * np.isin(FEATURES, list(features))


@lru_cache(maxsize=64)  # A ranked list's responses come again in each of its pairs.
def _counts(text: str) -> tuple[int, ...]:
    tokens = [token for block in markdown_tokens(text) for token in (block, *(block.children or ()))]
    kinds = Counter(token.type for token in tokens)
    return (
        len(words(text)),
        kinds["heading_open"],
        kinds["strong_open"],
        kinds["list_item_open"],
        kinds["table_open"],
        kinds["fence"] + kinds["code_block"],
        sum(len(EMOJI.findall(token.content)) for token in tokens if token.type == "text"),
    )
