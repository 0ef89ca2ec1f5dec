"""Raw rows from a file, a folder or a hub data set, each with the place that it came from."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...core import bad_rows
from ...core.bad_rows import ColumnsError
from ...core.caching.held_inputs import hold_file, hold_folder, hold_value
from ...core.errors import UserError, first_line
from ..records import label_key
from .arrow import TOOL_COLUMNS, arrow_rows
from .recognition import KNOWN_COLUMNS, tidy_columns
from .tables import table_rows, typed, with_decimal_points

TEXT_SUFFIXES = tuple(kind + packed for kind in (".jsonl", ".json", ".csv", ".tsv") for packed in ("", ".gz"))
WORKBOOKS, SHEETS = (".xlsx", ".xlsm"), (".xls", ".xlsb", ".ods")
SUFFIXES = (*TEXT_SUFFIXES, ".parquet", *WORKBOOKS)
# Files that a folder of data may hold, and that must not be passed over in silence.
OTHER_DATA_SUFFIXES = (*SHEETS, ".arrow")
HEADINGS = KNOWN_COLUMNS | {"text"}
LARGEST_ROW, DEEPEST = 64 * 10**6, 64
TOO_LARGE, TOO_DEEP = f"has more than {LARGEST_ROW:,} characters", f"is nested more than {DEEPEST} levels deep"
HIDDEN = re.compile(r"(^|/)(\.|~\$)")  # Excel keeps ~$NAME beside a workbook that is open.
BATCH_ROWS = 256
SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])")
BEST_FILE, SHEET_FILE = "best.jsonl", "selected.csv"
RUN_FILES = ("pairs.jsonl", "records.jsonl", "prompts.jsonl", BEST_FILE, SHEET_FILE)
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class Row(NamedTuple):
    columns: dict[str, Any]
    where: str
    file: Path | None = None


class _Value(NamedTuple):
    """A row as its file has it, or the ValueError that it is, with its cause and its text."""

    value: Any
    where: str
    file: Path | None = None
    is_cells: bool = False


def read_rows(
    path: str, config: str | None = None, split: str | None = None, revision: str | None = None,
    columns: Mapping[str, str] | None = None,
) -> Iterator[Row]:  # fmt: skip
    """Read the rows at a path or hub id. `columns` gives, for each of our names, the one that the rows have."""
    local, columns = Path(path).expanduser(), columns or {}
    tools = {label_key(columns.get(name, name)) for name in TOOL_COLUMNS}
    if _has_dataset_card(local):
        hold_folder(local)
        return _rows(_hub_values(str(local), config, split, revision, tools), columns)
    if not local.exists():
        if (
            not HUB_ID.fullmatch(path)
            or path.startswith("runs/")
            or path.lower().endswith(SUFFIXES + OTHER_DATA_SUFFIXES)
        ):
            raise UserError(f"{path}: no such file or folder")
        return _rows(_hub_values(path, config, split, revision, tools), columns)
    sheet = split if local.is_file() else None
    if config or revision or (sheet and not path.lower().endswith(WORKBOOKS)):
        raise UserError(
            f"{path}: `config` and `revision` apply to hub data sets, and `split` also to folders and .xlsx"
        )
    if (local / "dataset_dict.json").is_file() or ((local / "state.json").is_file() and any(local.glob("*.arrow"))):
        hold_folder(local)
        return _rows(_saved_values(local, split, tools), columns)
    known = HEADINGS | {name.strip().lower() for name in columns.values()}
    files = [local] if local.is_file() else _files_in(local, split)
    hold_value(f"The list of files in {local.resolve()} ({split or 'all'})", str([file.name for file in files]))
    return _rows((value for file in files for value in _held(file, _file_values(file, known, tools, sheet))), columns)


def _held(file: Path, values: Iterator[_Value]) -> Iterator[_Value]:
    """A file's values, unless it is edited between the run's start and their end."""
    hold_file(file)
    yield from values
    hold_file(file)


def card_configs(path: str) -> list[str]:
    """The configurations of a folder in the hub's layout, and none for anything else."""
    if not _has_dataset_card(folder := Path(path).expanduser()):
        return []
    from datasets import get_dataset_config_names

    try:
        return get_dataset_config_names(str(folder))
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {first_line(error)}") from error


def _has_dataset_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _files_in(folder: Path, split: str | None) -> list[Path]:
    if (folder / "run.json").is_file():
        files = [file for file in map(folder.joinpath, RUN_FILES) if file.is_file()]
        if not files:
            raise UserError(f"{folder}: this run wrote none of {', '.join(RUN_FILES)}")
        return files
    splits: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix().lower()
        if file.is_file() and name.endswith(SUFFIXES + OTHER_DATA_SUFFIXES) and not HIDDEN.search(name):
            splits.setdefault(found[1] if (found := SPLIT_NAME.search(name)) else "unnamed", []).append(file)
    if not splits:
        raise UserError(f"{folder}: holds no {', '.join(SUFFIXES)} file")
    return splits[_choose_split(str(folder), list(splits), split)]


def _choose_split(path: str, splits: list[str], split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or splits[0]
    problem = f"has no split {split}" if split else "has several splits"
    raise UserError(f"{path}: {problem}. Set `split` to one of {', '.join(splits)}")


def _file_values(file: Path, known: set[str], tools: set[str], sheet: str | None) -> Iterator[_Value]:
    name = file.name.lower()
    if not name.endswith(SUFFIXES):
        advice = "Save it as .xlsx" if name.endswith(SHEETS) else f"Use one of {', '.join(SUFFIXES)}"
        raise UserError(f"{file}: is not a kind of file that can be read. {advice}")
    try:
        if name.endswith(".parquet"):
            from pyarrow.parquet import ParquetFile

            rows = arrow_rows(ParquetFile(file).iter_batches(BATCH_ROWS), tools)
            yield from (_Value(row, f"{file}, row {number}", file) for number, row in enumerate(rows, 1))
            return
        if name.endswith(WORKBOOKS):
            from .workbooks import workbook_rows

            rows = workbook_rows(file, sheet, known)
            yield from (_Value(row, f"{file}, {place}", file, is_cells=True) for place, row in rows)
            return
        with (gzip.open if name.endswith(".gz") else open)(file, "rt", encoding="utf-8-sig") as stream:
            if name.removesuffix(".gz").endswith((".csv", ".tsv")):
                rows = table_rows(_lines(stream), str(file), known, LARGEST_ROW)
                yield from (_Value(row, f"{file}, line {number}", file, is_cells=True) for number, row in rows)
            else:
                yield from (_Value(row, f"{file}, {place}", file) for place, row in _json_values(stream))
    except UnicodeError as error:
        raise UserError(f"{file}: is not UTF-8 text. Save it as UTF-8") from error
    except RecursionError as error:
        raise UserError(f"{file}: {TOO_DEEP}") from error
    except json.JSONDecodeError as error:
        raise UserError(f"{file}: is not valid JSON. {error}") from error
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{file}: {first_line(error)}") from error


def _lines(stream: Any) -> Iterator[str]:
    """The stream's lines. One that is too long is refused before the rest of it is read."""
    for number, line in enumerate(iter(partial(stream.readline, LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise ValueError(f"line {number} {TOO_LARGE}")
        yield line


def _json_values(stream: Any) -> Iterator[tuple[str, Any]]:
    """Each row of a JSON array or of JSON Lines, with its place. A line that is not JSON yields a ValueError."""
    start = next((text for text in iter(partial(stream.read, 4096), "") if text.strip()), "").lstrip()
    stream.seek(0)
    if start.startswith("{\n"):
        raise ValueError("has a JSON object over several lines. Save the rows as an array, or each on one line")
    if start.startswith("["):
        yield from ((f"row {number}", row) for number, row in enumerate(json.load(stream), 1))
        return
    for number, line in enumerate(_lines(stream), 1):
        try:
            if line.strip():
                yield f"line {number}", json.loads(line)
        except RecursionError:
            yield f"line {number}", ValueError(TOO_DEEP)
        except ValueError as error:
            yield (
                f"line {number}",
                ValueError(f"is not one JSON object ({getattr(error, 'msg', error)})", line.rstrip()),
            )


def _hub_values(
    path: str, config: str | None, split: str | None, revision: str | None, tools: set[str]
) -> Iterator[_Value]:
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    try:
        splits: Any = load_dataset(path, config, revision=revision)
    except (OSError, ValueError, DatasetsError) as error:
        cause = " ".join(str(error).split())[:400]
        advice = "For a gated or private one, run `hf auth login`. Without a network, give the path of a copy"
        raise UserError(f"{path}: is no local file, and did not load as a hub data set: {cause}\n{advice}") from error
    return _split_values(path, splits, split, tools)


def _saved_values(folder: Path, split: str | None, tools: set[str]) -> Iterator[_Value]:
    from datasets import load_from_disk

    try:
        saved = load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder}: {first_line(error)}") from error
    return _split_values(
        str(folder), saved if isinstance(saved, dict) else {str(saved.split or "unnamed"): saved}, split, tools
    )


def _split_values(path: str, splits: dict[Any, Any], split: str | None, tools: set[str]) -> Iterator[_Value]:
    split = _choose_split(path, list(splits), split)
    batches = splits[split].with_format("arrow").iter(BATCH_ROWS)
    for number, value in enumerate(arrow_rows(batches, tools), 1):
        yield _Value(value, f"{path}, {split} row {number}")


def _rows(values: Iterator[_Value], columns: Mapping[str, str]) -> Iterator[Row]:
    """Check each value and tidy its columns. One that is no row is handed to `bad_rows`."""
    for value, where, file, is_cells in values:
        try:
            if isinstance(value, ValueError):
                raise value
            if not isinstance(value, dict):
                raise ValueError("is not a JSON object")
            if value and all(isinstance(cell, dict) and next(iter(cell), "").isdigit() for cell in value.values()):
                raise ColumnsError("holds whole columns, by row number. In pandas, save it with orient='records'")
            row = tidy_columns(_renamed(value, columns))
            row = with_decimal_points(typed(row) if is_cells else row)
            _check_limits(row)
        except ValueError as error:
            bad_rows.reject(where, error, _to_show(value, error))
        else:
            yield Row(row, where, file)


def _to_show(value: Any, error: ValueError) -> Any:
    """What bad_rows.jsonl shows of a row: its text if it could not be parsed, and nothing if it is past a limit."""
    if len(error.args) > 1:
        return error.args[1]
    return None if error is value or str(error) in (TOO_DEEP, TOO_LARGE) else value


def _renamed(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    """Rename the columns. One that already has one of the new names keeps its values, as `original NAME`."""
    if not columns:
        return row
    theirs, ours = {label_key(name): name for name in row}, set(map(label_key, columns))
    # A column that is only renamed to get it out of the way, such as `images`, need not be in every row.
    columns = {new: old for new, old in columns.items() if not new.startswith("my_") or label_key(old) in theirs}
    if missing := [name for name in columns.values() if label_key(name) not in theirs]:
        raise ColumnsError(f"has no column {missing[0]}, which `columns` names. It has {', '.join(row):.300}")
    sources = {new: theirs[label_key(old)] for new, old in columns.items()}
    rest = {
        f"original {name}" if label_key(name) in ours else name: row[name]
        for name in row
        if name not in sources.values()
    }
    return {new: row[old] for new, old in sources.items()} | rest


def _check_limits(row: dict[str, Any]) -> None:
    """Refuse a row that is too large or too deeply nested. It is walked level by level, without recursion."""
    level: list[Any] = [row]
    size = 0
    for _ in range(DEEPEST + 1):
        below: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, str | bytes) else 1
            if isinstance(value, dict | list | tuple):
                below += value.values() if isinstance(value, dict) else value
        if size > LARGEST_ROW:
            raise ValueError(TOO_LARGE)
        if not below:
            return
        level = below
    raise ValueError(TOO_DEEP)
