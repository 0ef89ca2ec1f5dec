from pathlib import Path

import pytest
import word

from prefloop.data.readers.documents import Documents, DocumentsConfig

TABLE = "| Port | Ships |\n| --- | --- |\n| 上海 | 12 |"


def read(path):
    return {row["name"]: row.get("text", row.get("error")) for row in Documents(DocumentsConfig(path=path)).texts}


def test_a_word_file_keeps_its_headings_and_tables_and_takes_its_tracked_changes():
    tracked = (
        "<w:p><w:del><w:r><w:delText>Old.</w:delText></w:r></w:del><w:ins><w:r><w:t>New.</w:t></w:r></w:ins></w:p>"
    )
    blocks = [word.paragraph("تقرير", "Heading1"), word.paragraph("5 * 3 &lt; a_b"), tracked]
    word.save("a.DOCX", *blocks, word.table([["Port", "Ships"], ["上海", "12"]]))
    assert read("a.DOCX") == {"a.DOCX": f"# تقرير\n\n5 * 3 < a_b\n\nNew.\n\n{TABLE}"}


def test_a_page_keeps_its_text_and_loses_what_is_around_it():
    Path("a.html").write_text(
        "<title>Tab</title><style>p {}</style><nav>Home</nav><div role=navigation>Menu</div><form><h2>Harbours</h2>"
        "<script>var x</script><p>Fish &amp; <a href=/chips><b>chips</b></a> <img src=a.png>for 10<sup>3</sup>"
        "<p hidden>Secret<ul><li>one<li>two</ul><table><tr><th>Port<th>Ships<tr><td>上海<td>12</table>"
        "<aside>A footnote.</aside></form><footer>Imprint</footer>",
        encoding="utf-8",
    )
    assert (
        read("a.html")["a.html"] == f"## Harbours\n\nFish & chips for 10^3^\n\n- one\n- two\n\n{TABLE}\n\nA footnote."
    )


def test_a_table_with_merged_cells_keeps_them_and_no_other_markup():
    cells = "<tr><td colspan=2 style='color: red'><span lang=en><a href=/x>Both</a></span><tr><td>a<td>b"
    Path("a.html").write_text(f"<table class=wide>{cells}</table>")
    assert read("a.html")["a.html"] == '<table><tr><td colspan="2">Both</td></tr><tr><td>a</td><td>b</td></tr></table>'


@pytest.mark.parametrize(
    ("text", "encoding", "declared"),
    [
        ("Маяк был построен в 1903 году из серого гранита.", "cp1251", "windows-1251"),
        ("Маяк был построен в 1903 году из серого гранита.", "cp1251", None),
        ("灯台は1903年に建てられました。", "shift_jis", "Shift_JIS"),
        ("灯塔建于1903年。", "gb18030", "gb2312"),
        ("بنيت المنارة عام 1903.", "utf-8", None),
        ("ประภาคารสร้างขึ้นในปี 1903", "utf-16", None),
    ],
)
def test_a_page_is_read_in_its_own_encoding(text, encoding, declared):
    Path("a.htm").write_text((f"<meta charset={declared}>" if declared else "") + f"<p>{text}", encoding=encoding)
    assert read("a.htm") == {"a.htm": text}


def test_files_without_text_say_why_and_words_lock_file_is_no_document():
    Path("docs").mkdir()
    word.save("docs/empty.docx")
    for name, text in {"old.docx": "\xd0\xcf", "~$old.docx": "lock", "app.html": "<script>draw()</script>"}.items():
        Path("docs", name).write_text(text, encoding="latin-1")
    assert {name: " ".join(error.split()[:6]) for name, error in read("docs").items()} == {
        "app.html": "is a page without text. If",
        "empty.docx": "is a Word file without text.",
        "old.docx": "cannot be read as a Word",
    }


def test_an_equation_is_not_left_out_in_silence(caplog):
    equation = '<w:p><oMath xmlns="http://schemas.openxmlformats.org/officeDocument/2006/math"/></w:p>'
    word.save("a.docx", word.paragraph("It holds that"), equation)
    assert read("a.docx") == {"a.docx": "It holds that"} and "a.docx: its equations" in caplog.text
