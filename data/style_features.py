"""How a response looks, apart from what it says."""

from icu4py.breakers import WordBreaker
from markdown_it import MarkdownIt

FEATURES = ("length", "headings", "bold", "lists")

_MARKDOWN = MarkdownIt("commonmark")


def count_words(text: str) -> int:
    """Words by ICU's rules, which also find them in scripts that are written without spaces."""
    return sum(any(map(str.isalnum, piece)) for piece in WordBreaker(text, "und"))


def style_features(text: str) -> dict[str, int]:
    """The numbers of words, headings, bold spans and list items."""
    kinds = [token.type for block in _MARKDOWN.parse(text) for token in (block, *(block.children or ()))]
    return {
        "length": count_words(text),
        "headings": kinds.count("heading_open"),
        "bold": kinds.count("strong_open"),
        "lists": kinds.count("list_item_open"),
    }
