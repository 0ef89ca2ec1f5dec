"""Excel workbooks. XlsxWriter, which shares no code with the reader, writes them."""

import zipfile
from datetime import date, datetime
from pathlib import Path

import openpyxl
import pytest
import tiny
import xlsxwriter

from prefloop.core.errors import UserError
from prefloop.data.readers import workbooks
from prefloop.data.readers.documents import Documents, DocumentsConfig
from prefloop.data.sources import DataConfig

HEADER = ["prompt", "chosen", "rejected"]
VOTES = [HEADER, ["Q", "yes", "no"]]


def save(name="votes.xlsx", **sheets):
    """Write each sheet's rows. A cell may be (formula, result), or (value, number format)."""
    with xlsxwriter.Workbook(name, {"strings_to_formulas": False}) as workbook:
        for title, rows in sheets.items():
            sheet = workbook.add_worksheet(title)
            for row, cells in enumerate(rows):
                for column, cell in enumerate(cells):
                    if not isinstance(cell, tuple):
                        sheet.write(row, column, cell)
                    elif isinstance(cell[0], str):
                        sheet.write_formula(row, column, cell[0], None, cell[1])
                    else:
                        sheet.write(row, column, cell[0], workbook.add_format({"num_format": cell[1]}))
    return name


def rewritten(name, old, new):
    """The workbook with a change to its sheet's XML."""
    with zipfile.ZipFile(name) as source, zipfile.ZipFile("changed.xlsx", "w") as changed:
        assert old in source.read("xl/worksheets/sheet1.xml")
        for part in source.namelist():
            changed.writestr(part, source.read(part).replace(old, new) if "sheet1" in part else source.read(part))
    return "changed.xlsx"


def records(data):
    return [group.to_row() for group in DataConfig.model_validate(data).read()]


def test_a_sheet_gives_the_rows_of_its_csv():
    header = [None, "ID", " Prompt", "Chosen", "Rejected", "strength", "checked", "day"]
    rows = [
        [],
        ["Our prompt study"],
        [],
        header,
        [None, 7, "二加二？\r\nSay", 4, 0.1 + 0.2, 1.5, True, (date(2024, 1, 2), "dd/mm/yyyy")],
        [None, (None, "0.00")],
        ["see", "009", " 007 ", (0.5, "0%"), "=1+1", ("=1+1", 2), False, (datetime(2024, 1, 2, 3, 4), "m/d/yy h:mm")],
        header,
        [None, 9, ('="a"&"b"', "ab"), "NA", None, "0,5", ("=1/0", "#DIV/0!")],
    ]
    Path("votes.csv").write_text(
        "\nOur prompt study\n\n;ID; Prompt;Chosen;Rejected;strength;checked;day\n"
        ';7;"二加二？\r\nSay";4;0.3;1.5;TRUE;2024-01-02\n'
        "see;009; 007 ;50%;=1+1;2;FALSE;2024-01-02 03:04:00\n"
        ";9;ab;NA;;0,5;#DIV/0!;\n",
        encoding="utf-8",
    )
    found = records(save("Votes.XLSX", Votes=rows, Empty=[]))
    assert found == records("votes.csv")
    assert [(row["id"], row["chosen"], row["rejected"], row["strength"]) for row in found] == [
        (7, "4", "0.3", 1.5),
        ("009", "50%", "=1+1", 2),
        (9, "NA", "", 0.5),
    ]


def test_cells_that_do_not_hold_what_was_meant_are_bad_rows(run):
    rows = [*VOTES, ["Q", ("=-x", "#NAME?"), "no"], ["Q", "yes", "n" * 32_767], *[["R", "yes", "no"]] * 2]
    skipped = tiny.read_rows(run("inspect", data=save(Votes=rows), on_bad_row="skip").folder / "bad_rows.jsonl")
    assert [(row["where"], row["cause"][:30]) for row in skipped] == [
        ("votes.xlsx, sheet Votes, row 3", "chosen: holds the error #NAME?"),
        ("votes.xlsx, sheet Votes, row 4", "rejected: has the 32,767 chara"),
    ]


def test_a_formula_without_a_result_is_not_an_empty_text():
    workbook = openpyxl.Workbook()  # As pandas saves a text that starts with =.
    for row in [HEADER, ["Q", "yes", "=1+1"]]:
        workbook.active.append(row)
    workbook.save("pandas.xlsx")
    with pytest.raises(UserError, match="row 2: rejected: is a formula without a saved result"):
        records("pandas.xlsx")
    empty_result = rewritten(save(Votes=[HEADER, ["Q", "yes", ('=""', "x")]]), b"<v>x</v>", b"<v></v>")
    assert records(empty_result)[0]["rejected"] == ""


def test_no_sheet_is_passed_over_in_silence(caplog):
    name = save(Notes=[["Ask Ada"]], May=VOTES, June=[HEADER, ["R", "a", "b"]])
    with pytest.raises(UserError, match=r"has several sheets with rows.* `split` to one of May, June"):
        records(name)
    assert [row["chosen"] for row in records([{"path": name, "split": month} for month in ("june", "May")])] == [
        "a",
        "yes",
    ]
    with pytest.raises(UserError, match=r"has no sheet July with rows\. Set `split` to one of Notes, May, June"):
        records({"path": name, "split": "July"})
    assert len(records(save("noted.xlsx", Notes=[["Ask Ada"]], May=VOTES))) == 1
    assert "only the sheet May is read. No known column is in Notes" in caplog.text


def test_other_names_folders_and_documents():
    name = save(Votes=[[None, "Frage", "Gut", "Schlecht"], [None, "Q", "yes", "no"]])
    with pytest.raises(UserError, match=r"data\.columns\.prompt=Frage"):
        records(name)
    Path("~$votes.xlsx").write_text("Excel's lock")
    names = {"prompt": "Frage", "chosen": "Gut", "rejected": "Schlecht"}
    assert [row["rejected"] for row in records({"path": ".", "columns": names})] == ["no"]
    assert [row["text"] for row in Documents(DocumentsConfig(path=name, columns={"text": "Gut"})).texts] == ["yes"]


def test_a_wrongly_stated_size_loses_no_row():
    assert len(records(rewritten(save(Votes=[*VOTES, ["R", "a", "b"]]), b'ref="A1:C3"', b'ref="A1"'))) == 2


def test_damage_and_input_past_the_limits_are_refused(monkeypatch):
    name = save(Votes=VOTES)
    Path("cut.xlsx").write_bytes(Path(name).read_bytes()[:-200])
    for damaged in ("cut.xlsx", rewritten(name, b"</sheetData>", b"<")):
        with pytest.raises(UserError, match=f"{damaged}: cannot be read as an Excel workbook"):
            records(damaged)
    with pytest.raises(UserError, match="holds no rows"):
        records(save("empty.xlsx", Votes=[]))
    monkeypatch.setattr(workbooks, "LAST_ROW", 100)
    with pytest.raises(UserError, match="rows past 100"):
        records(rewritten(name, b'<row r="2"', b'<row r="99999999999"'))
    monkeypatch.setattr(workbooks, "LARGEST_UNPACKED", 1000)
    with pytest.raises(UserError, match="MB when unpacked"):
        records(name)
