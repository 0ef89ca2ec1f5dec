"""PDF files as plain text, and Word and HTML files as Markdown, which keeps their headings, lists and tables."""

import logging
from collections.abc import Callable
from pathlib import Path

from ...core.errors import first_line

log = logging.getLogger(__name__)

# What a page marks as no part of its text. Guessing at the main article instead could drop text in silence.
NOT_CONTENT = (
    "head, script, style, noscript, template, img, svg, iframe, annotation, rt, rp, colgroup, "
    "nav, dialog, button, select, a.headerlink, "
    "[hidden]:not([hidden=until-found]), body > footer, "
    "[role=navigation], [role=search], [role=banner], [role=contentinfo]"
)
ONLY_TEXT = "a, span, font, b, strong, i, em, u, thead, tbody, tfoot"
WORD_STYLES = "p[style-name='Title'] => h1:fresh"


def _pdf_text(file: Path) -> str:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # It reports every flaw that it has worked around.
    try:
        text = "\n\n".join(page.extract_text() for page in PdfReader(file).pages)
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(f"cannot be read as a PDF: {first_line(error)}") from error
    if not text.strip():
        raise ValueError("is a PDF without text, such as a scan. Run OCR on it first")
    return text.replace("\0", "").encode(errors="replace").decode()


def _word_text(file: Path) -> str:
    import mammoth

    try:
        with file.open("rb") as stream:
            no_image = mammoth.images.img_element(lambda image: {})
            converted = mammoth.convert_to_html(stream, style_map=WORD_STYLES, convert_image=no_image)
    except Exception as error:  # A damaged file can fail in any way.
        advice = "If it has a password or is an old .doc, save it as a plain .docx"
        raise ValueError(f"cannot be read as a Word file: {first_line(error)}. {advice}") from error
    if any("oMath" in warning.message for warning in converted.messages):
        log.warning("%s: its equations cannot be read, and are left out.", file)
    return _markdown(converted.value, if_empty="is a Word file without text. If it holds scans, run OCR on them first")


def _html_text(file: Path) -> str:
    return _markdown(file.read_bytes(), if_empty="is a page without text. If scripts write it, save it from a browser")


def _markdown(html: str | bytes, if_empty: str) -> str:
    """Convert a page. The library finds the encoding of bytes as a browser does."""
    from turbohtml import Markdown, parse
    from turbohtml.clean import collapse_whitespace_node

    style = Markdown(
        inline=Markdown.Inline(sup="^"),
        tables=Markdown.Tables(cell_blocks="text"),
        escaping=Markdown.Escaping(mode="none", asterisks=False, underscores=False),
    )
    page = parse(html, detect_encoding=True).remove(NOT_CONTENT).strip_tags(ONLY_TEXT)
    # Markdown has no merged cells, so such a table stays HTML, whose styles would be noise.
    for element in page.select("table, table *"):
        for name in set(element.attrs) - {"colspan", "rowspan"}:
            del element.attrs[name]
    text = collapse_whitespace_node(page).to_markdown(style)
    if not text.strip():
        raise ValueError(if_empty)
    return text


WORD_AND_HTML = (".docx", ".html", ".htm", ".xhtml")
CONVERTERS: dict[str, Callable[[Path], str]] = dict.fromkeys(WORD_AND_HTML, _html_text) | {
    ".docx": _word_text,
    ".pdf": _pdf_text,
}
"""By a file's ending. Each raises ValueError for a file that it cannot read."""
