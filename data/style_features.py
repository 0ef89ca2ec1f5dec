"""How a response looks, apart from what it says."""

from markdown_it import MarkdownIt

from .segmentation import words

FEATURES = ("length", "headings", "bold", "lists")

_MARKDOWN = MarkdownIt("commonmark")


def style_features(text: str) -> dict[str, int]:
    """The numbers of words, headings, bold spans and list items."""
    kinds = [token.type for block in _MARKDOWN.parse(text) for token in (block, *(block.children or ()))]
    return {
        "length": len(words(text)),
        "headings": kinds.count("heading_open"),
        "bold": kinds.count("strong_open"),
        "lists": kinds.count("list_item_open"),
    }
