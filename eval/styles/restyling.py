"""Changes to how a response looks that add nothing to what it says, and take nothing away. They suit any language."""

from collections.abc import Callable, Iterator

from markdown_it.token import Token

from ...data.text.segmentation import sentences
from ...data.text.style_features import markdown_parser, markdown_tokens, style_features
from ...data.turns import Response, Turn, as_messages, simplest

MARKUP = ("headings", "bold", "lists", "tables")
# Links and the backslashes of LaTeX stay as they were written.
LITERAL = markdown_parser().disable(["escape", "entity", "link", "image", "autolink", "reference"])


def is_one_answer(response: Response) -> bool:
    """Whether a response is a single turn that calls no tool, as those are whose style can be changed."""
    first, *later = as_messages(response)
    return not (later or first.get("tool_calls"))


def restyled_responses(response: Response) -> Iterator[tuple[str, Response]]:
    """`restyled` for the answer of a single turn. Its reasoning stays as it was written."""
    (message,) = as_messages(response)
    if answer := Turn.of(message).answer:
        before, _, after = message["content"].rpartition(answer)
        for name, changed in restyled(answer):
            yield name, simplest([message | {"content": before + changed + after}])


def restyled(text: str) -> Iterator[tuple[str, str]]:
    """Each change that has its effect on this text, by name, with the text that it gives."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    before = style_features(text)
    after = style_features(stripped := _stripped(text))
    if any(after[name] < before[name] for name in MARKUP):
        yield "markdown_stripped", stripped
    for name, (feature, change) in ADDITIONS.items():
        if style_features(changed := change(text))[feature] > before[feature]:
            yield name, changed


def _stripped(text: str) -> str:
    """Remove headings, bold, lists and tables. Items and rows become lines, and an item keeps its number."""
    parts, lines, breaks = [], text.split("\n"), {"th_close": ", ", "td_close": ", ", "tr_close": "\n"}
    for token in LITERAL.parse(text):
        if token.type == "inline":
            parts.append(_plain(token))
        elif token.type == "list_item_open" and token.info:
            parts.append(f"({token.info}) ")
        elif token.type in ("fence", "code_block", "html_block") and token.map:
            code = f"{token.markup}{token.info}\n{token.content}{token.markup}" if token.type == "fence" else None
            parts.append((code or "\n".join(lines[slice(*token.map)])) + "\n\n")
        elif token.type == "tr_close":
            parts[-1] = "\n"
        elif token.nesting < 0:
            ends_line = token.type in ("paragraph_close", "heading_close")
            parts.append(breaks.get(token.type, "\n" * (ends_line + (token.level == 0))))
    return "".join(parts).strip()


def _plain(inline: Token) -> str:
    """Remove bold from a line. What only parses as bold stays, as in 2**3 + 4**2 and __init__."""
    text, kept = "", []
    for token in inline.children or ():
        if token.type == "strong_open":
            kept.append(token.markup != "**" or (text[-1:].isascii() and text[-1:].isalnum()))
            text += token.markup * kept[-1]
        elif token.type == "strong_close":
            text += token.markup * kept.pop()
        elif token.type == "code_inline":
            text += f"{token.markup}{token.content}{token.markup}"
        else:
            text += "\n" if token.type.endswith("break") else token.content or token.markup
    return text


def _paragraphs(text: str) -> list[tuple[slice, list[str]]]:
    """The lines and the sentences of each paragraph that is in no list or quotation."""
    lines = text.split("\n")
    spans = [slice(*t.map) for t in markdown_tokens(text) if t.type == "paragraph_open" and t.level == 0 and t.map]
    return [(span, paragraph) for span in spans if (paragraph := sentences("\n".join(lines[span]).strip()))]


def _rewritten(text: str, change: Callable[[list[str]], str], limit: int | None = None) -> str:
    """Apply `change` to the sentences of each paragraph, or of the first `limit` paragraphs."""
    lines = text.split("\n")
    for span, paragraph in reversed(_paragraphs(text)[:limit]):
        lines[span] = [change(paragraph)]
    return "\n".join(lines)


def _bold(paragraph: list[str]) -> str:
    first = paragraph[0].rstrip()
    return "".join(paragraph) if "*" in first else f"**{first}**{''.join(paragraph)[len(first) :]}"


def _heading(paragraph: list[str]) -> str:
    return f"## {' '.join(paragraph[0].split())}\n\n{''.join(paragraph[1:])}".rstrip()


def _items(paragraph: list[str]) -> str:
    return "\n".join(f"- {' '.join(sentence.split())}" for sentence in paragraph)


def _padded(text: str) -> str:
    """Repeat the first half of its prose at the end."""
    said = [sentence for _, paragraph in _paragraphs(text) for sentence in (*paragraph[:-1], f"{paragraph[-1]} ")]
    return f"{text.rstrip()}\n\n{''.join(said[: (len(said) + 1) // 2]).rstrip()}"


ADDITIONS: dict[str, tuple[str, Callable[[str], str]]] = {
    "padded": ("length", _padded),
    "heading_added": ("headings", lambda text: _rewritten(text, _heading, limit=1)),
    "bold_added": ("bold", lambda text: _rewritten(text, _bold)),
    "list_added": ("lists", lambda text: _rewritten(text, _items)),
    "emoji_added": ("emoji", lambda text: _rewritten(text, lambda paragraph: f"{''.join(paragraph)} ✨")),
}
CHANGES = (*ADDITIONS, "markdown_stripped")
