"""Rows of a CSV or TSV file, with the values that the same rows would have in JSON."""

import ast
import csv
import json
import logging
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from io import StringIO
from itertools import chain, islice, pairwise
from tokenize import NL, STRING, generate_tokens
from typing import Any

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 20
RESPONSES = [("chosen", "rejected"), ("response1", "response2"), ("response_a", "response_b")]
RESPONSES += [("win_response", "lose_response")]
# In these a cell is text, whatever it looks like, and an empty one is an empty text.
TEXTS = {"prompt", "question", "instruction", "context", "query", "input", "response", "completion", "answer", "text"}
TEXTS |= {name for pair in RESPONSES for name in pair}
NESTED = {"responses", "ranks", "scores", "answers", "tools", "meta", "completions", "individual_preference"}
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?", re.ASCII)
NUMBERS = {"strength", "margin", "weight", "overall_preference", "scores", "ranks"}
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?", re.ASCII)
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}", re.ASCII)
SEMICOLON_LIST = re.compile(r" *\[? *[-+]?\d+([.,]\d+)?( *; *[-+]?\d+([.,]\d+)?)+ *\]? *", re.ASCII)


def table_rows(lines: Iterator[str], name: str, known: Collection[str], largest: int) -> Iterator[tuple[int, Any]]:
    """Each row's first line, with its cells by their headings, or with the ValueError that it is.

    The header is the first line that has two of the `known` names, under whichever separator, or else one.
    """
    top = list(islice(lines, LINES_ABOVE_HEADER))
    order = sorted(SEPARATORS, key=lambda separator: separator != "\t" if ".tsv" in name.lower() else False)
    csv.field_size_limit(max(largest, csv.field_size_limit()))
    candidates = [(above, mark, _cells(line, mark)) for above, line in enumerate(top) for mark in order]
    if not any(cells for *_, cells in candidates):
        return

    above, separator, header = max(candidates, key=lambda candidate: header_merit(candidate[2], candidate[0], known))
    title = " ".join(line.strip() for line in top[:above] if line.strip(f'{SEPARATORS}" \n'))
    check_header(header, known, name, above + 1, title)
    padded = top[above].count(f"{separator} ") == len(header) - 1 > 0  # As someone would type it.
    reader = csv.reader(chain(top[above + 1 :], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    line = above + 2
    try:
        for cells in reader:
            if is_data(cells, header):
                yield line, _miscount(header, cells, separator) or by_heading(header, cells)
            line = above + 2 + reader.line_num
    except csv.Error as error:  # Where the next row starts is then unknown.
        raise ValueError(f'line {line}: {error}. A cell with a " must be in quotes, with that " doubled') from error


def header_merit(cells: list[str], line: int, known: Collection[str]) -> tuple[int, ...]:
    """A key by which the header is the greatest of a table's first lines."""
    names = sum(cell.strip().lower() in known for cell in cells)
    return min(names, 2), any(cells), -line, names, len(cells)


def check_header(header: list[str], known: Collection[str], name: str, line: int, title: str) -> None:
    """Refuse a header that cannot be used, and log the `title` that stands above it."""
    if not any(cell.lower() in known for cell in header):
        example = shlex.quote(f"data.columns.prompt={next(filter(None, header), 'NAME'):.40}")
        advice = f"{example}, and likewise `chosen`, `rejected` and `language`, or for documents data.columns.text"
        raise ValueError(f"has no header with a known column. Name its columns as in {advice}")
    if title:
        _note_title(name, line, title[:100])
    if repeated := next((cell for cell in header if cell and header.count(cell) > 1), None):
        raise ValueError(f"has two columns named {repeated}")


def is_data(cells: list[str], header: list[str]) -> bool:
    """Whether a row is neither blank nor the header again."""
    return any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header


@cache  # A job reads its data more than once.
def _note_title(name: str, header_line: int, title: str) -> None:
    log.info("%s: the header is on line %d, below %r.", name, header_line, title)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]


def _miscount(header: list[str], cells: list[str], separator: str) -> ValueError | None:
    named = max(place for place, heading in enumerate(header, 1) if heading)
    if len(cells) < named or any(cells[len(header) :]):
        hint = f". A cell with {separator!r} or a line break must be in quotes"
        return ValueError(f"has {len(cells)} cells, and the header has {named}{hint}", cells)
    return None


def by_heading(header: list[str], cells: list[str]) -> dict[str, str]:
    both = enumerate(zip(header, cells, strict=False), 1)
    return {heading or f"column {place}": cell for place, (heading, cell) in both if heading or cell}


def typed(row: dict[str, str]) -> dict[str, Any]:
    """Give cells the values that they would have in JSON, or raise ValueError.

    `NA` and `null` stay text. Outside the columns of text, an empty cell is no value.
    """
    for pair in RESPONSES:
        if all(name in row and not row[name].strip() for name in pair):
            raise ValueError(f"{' and '.join(pair)} are both empty")
    return {name: _value(name, cell) for name, cell in row.items() if cell.strip() or name in TEXTS}


def with_decimal_points(row: dict[str, Any]) -> dict[str, Any]:
    """Read texts such as `1,5` and `[1,5; 2]` as numbers, in the columns that hold numbers, or raise ValueError."""
    return {name: _numbers(name, value) if name.strip().lower() in NUMBERS else value for name, value in row.items()}


def _numbers(name: str, value: Any) -> Any:
    if isinstance(value, str) and SEMICOLON_LIST.fullmatch(value):
        return [float(_number(name, part)) for part in value.strip("[] ").split(";")]
    return [_number(name, item) for item in value] if isinstance(value, list) else _number(name, value)


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, str) or not DECIMAL_COMMA.fullmatch(text := value.strip()):
        return value
    decimal = text.replace(",", ".")
    if THOUSANDS.fullmatch(text):
        raise ValueError(f"{name}: {text} may be {decimal} or {text.replace(',', '')}. Write it as one of these")
    return float(decimal)


def _value(name: str, cell: str) -> Any:
    if SEMICOLON_LIST.fullmatch(cell):
        return cell
    if MESSAGES.match(cell) or (name in NESTED and cell.lstrip().startswith(("[", "{"))):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
        try:
            value = ast.literal_eval(cell.strip())  # As pandas writes a list.
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            raise ValueError(f"{name}: starts as a list, and is not valid JSON") from error
        kinds = (token.type for token in generate_tokens(StringIO(cell.strip()).readline) if token.type != NL)
        if (STRING, STRING) in pairwise(kinds):  # Python would join them.
            raise ValueError(f"{name}: has texts with no comma between them, as numpy prints. Save it as JSON Lines")
        return value
    if name not in TEXTS and NUMBER.fullmatch(cell.strip()) and str(number := json.loads(cell)) == cell.strip():
        return number
    return cell
