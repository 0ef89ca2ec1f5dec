"""Rows of an Excel workbook, with the cells that its sheet would have as CSV."""

import logging
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from ...core.errors import UserError, first_line
from ..records import label_key
from .tables import LINES_ABOVE_HEADER, by_heading, check_header, header_merit, is_data

log = logging.getLogger(__name__)
warnings.filterwarnings("ignore", module="openpyxl")  # It names each feature that it could not write back.

LARGEST_UNPACKED = 500 * 10**6
LAST_ROW, LONGEST_CELL = 1_048_576, 32_767  # Excel's own limits.
DAMAGED = "cannot be read as an Excel workbook. If it has a password or is damaged, open it and save a copy"


class _Line(NamedTuple):
    """A row of a sheet."""

    number: int
    cells: list[str]
    faults: dict[int, str]
    """By a cell's place, why it does not hold what its writer meant."""


class _Sheet(NamedTuple):
    """One sheet in two views, since openpyxl gives either a formula or its result."""

    values: Any
    formulas: Any

    def lines(self) -> Iterator[_Line]:
        for view in self:
            view.reset_dimensions()  # Some writers state a size that leaves rows out.
        try:
            for number, (cells, formulas) in enumerate(zip(self.values.rows, self.formulas.rows, strict=True), 1):
                if number > LAST_ROW:
                    raise ValueError(f"it has rows past {LAST_ROW:,}")
                faults = enumerate(map(_fault, cells, formulas))
                yield _Line(number, list(map(_text, cells)), {place: fault for place, fault in faults if fault})
        except Exception as error:  # A damaged file can fail in any way.
            raise ValueError(f"{DAMAGED} ({first_line(error)})") from error


def workbook_rows(file: Path, sheet_name: str | None, known: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row's place, with its cells by their headings, or with the ValueError that it is.

    Without a `sheet_name`, the sheet is the only one whose header has one of the `known` names.
    """
    with closing(_open(file, results=True)) as values, closing(_open(file, results=False)) as formulas:
        sheets = {sheet.title: _Sheet(sheet, formulas[sheet.title]) for sheet in values.worksheets}
        tops = {name: list(islice(sheet.lines(), LINES_ABOVE_HEADER)) for name, sheet in sheets.items()}
        filled = {name: top for name, top in tops.items() if any(is_data(line.cells, []) for line in top)}
        if not filled:
            return
        name = _named_sheet(file, list(filled), sheet_name) if sheet_name else _only_table(file, filled, known)
        header_line = max(filled[name], key=lambda line: header_merit(line.cells, line.number, known))
        header = _without_empty_end([cell.strip() for cell in header_line.cells])
        title = " ".join(cell for line in filled[name][: header_line.number - 1] for cell in line.cells if cell)
        check_header(header, known, f"{file}, sheet {name}", header_line.number, title)
        for line in islice(sheets[name].lines(), header_line.number, None):
            cells = _without_empty_end(line.cells)
            if is_data(cells, header) or line.faults:
                yield f"sheet {name}, row {line.number}", _row(header, cells, line.faults, known)


def _open(file: Path, results: bool) -> Any:
    try:
        with ZipFile(file) as archive:
            unpacked = sum(part.file_size for part in archive.infolist())
        if unpacked <= LARGEST_UNPACKED:
            return load_workbook(file, read_only=True, data_only=results, keep_links=False)
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(f"{DAMAGED} ({first_line(error)})") from error
    raise ValueError(f"holds more than {LARGEST_UNPACKED // 10**6} MB when unpacked. Save the sheet as CSV UTF-8")


def _named_sheet(file: Path, names: list[str], wanted: str) -> str:
    for name in names:
        if label_key(name) == label_key(wanted):
            return name
    raise UserError(f"{file}: has no sheet {wanted} with rows. Set `split` to one of {', '.join(names)}")


def _only_table(file: Path, tops: dict[str, list[_Line]], known: Collection[str]) -> str:
    """The one sheet with a known column among its first lines. Others, such as a page of notes, are warned of."""
    tables = []
    for name, top in tops.items():
        if any(cell.strip().lower() in known for line in top for cell in line.cells):
            tables.append(name)
    if len(tables) > 1:
        raise UserError(
            f"{file}: has several sheets with rows. Give this file by itself, and set `split` to one of "
            f"{', '.join(tables)}"
        )
    if not tables:  # The check of its header then says how to name the columns.
        return next(iter(tops))
    if others := [name for name in tops if name not in tables]:
        _warn_of_other_sheets(file, tables[0], ", ".join(others))
    return tables[0]


@cache  # A job reads its data more than once.
def _warn_of_other_sheets(file: Path, name: str, others: str) -> None:
    log.warning("%s: only the sheet %s is read. No known column is in %s.", file, name, others)


def _row(header: list[str], cells: list[str], faults: dict[int, str], known: Collection[str]) -> Any:
    """The cells by their headings, or a ValueError if a cell that we would use is faulty."""
    for place, heading in enumerate(header):
        if place in faults and (heading.lower() in known or not any(cells[place : place + 1])):
            return ValueError(f"{heading or f'column {place + 1}'}: {faults[place]}", cells)
    width = max(len(header), len(cells))  # Unlike a line of CSV, a sheet's row cannot have a cell out of place.
    return by_heading(header + [""] * (width - len(header)), cells + [""] * (width - len(cells)))


def _fault(cell: Any, formula: Any) -> str | None:
    if cell.data_type == "e":
        return f"holds the error {cell.value}"
    if formula.data_type == "f" and cell.value is None and cell.data_type != "str":  # "str" is an empty result.
        return "is a formula without a saved result. Open the file and save it, or store the cell as text"
    if isinstance(cell.value, str) and len(cell.value) == LONGEST_CELL:
        return f"has the {LONGEST_CELL:,} characters at which a cell is cut off. Save long texts as JSON Lines"
    return None


def _text(cell: Any) -> str:
    """A cell as text. Of its number format only a percent sign is kept, without which 50% would be 0.5."""
    match value := cell.value:
        case None:
            return ""
        case str():
            return unescape(value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float() if cell.number_format.endswith("0%"):
            return f"{100 * value:.15g}%"
        case float():
            return f"{value:.15g}"  # The digits that Excel shows.
        case datetime() if value.time() == time():
            return str(value.date())
    return str(value)


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)]
