"""Small .docx files, written as the XML that Word keeps in them."""

from zipfile import ZipFile

NAMESPACE = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def paragraph(text, style=None):
    properties = f'<w:pPr><w:pStyle w:val="{style}"/></w:pPr>' if style else ""
    return f'<w:p>{properties}<w:r><w:t xml:space="preserve">{text}</w:t></w:r></w:p>'


def table(rows):
    cells = ("".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) for row in rows)
    return "<w:tbl>" + "".join(f"<w:tr>{row}</w:tr>" for row in cells) + "</w:tbl>"


def save(path, *blocks):
    with ZipFile(path, "w") as file:
        body = f"<w:body>{''.join(blocks)}</w:body>"
        file.writestr("word/document.xml", f'<w:document xmlns:w="{NAMESPACE}">{body}</w:document>')
