"""Raw rows from a file, a folder or a hub data set, each with the place that it came from."""

import gzip
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UserError, first_line
from .schemas import tidy_columns

SUFFIXES = (".jsonl", ".json", ".jsonl.gz", ".json.gz", ".parquet")
# Files that a folder of data may hold, and that must not be passed over in silence.
OTHER_DATA_SUFFIXES = (".csv", ".tsv", ".xlsx", ".arrow")
SPLIT_NAME = re.compile(r"(?<![a-z])(train|validation|valid|val|dev|test|eval)(?![a-z])")
RUN_FILES = ("pairs.jsonl", "records.jsonl", "prompts.jsonl")
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


class Row(NamedTuple):
    columns: dict[str, Any]
    where: str
    file: Path | None = None


def read_rows(
    path: str, config: str | None = None, split: str | None = None, revision: str | None = None
) -> Iterator[Row]:
    local = Path(path).expanduser()
    if _has_dataset_card(local):
        return _hub_rows(str(local), config, split, revision)
    if not local.exists():
        if not HUB_ID.fullmatch(path) or path.lower().endswith(SUFFIXES + OTHER_DATA_SUFFIXES):
            raise UserError(f"{path}: no such file or folder")
        return _hub_rows(path, config, split, revision)
    if config or revision or (split and local.is_file()):
        raise UserError(f"{path}: `config` and `revision` apply to hub data sets, and `split` also to folders")
    files = [local] if local.is_file() else _files_in(local, split)
    return (row for file in files for row in _file_rows(file))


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
        if file.is_file() and name.endswith(SUFFIXES + OTHER_DATA_SUFFIXES) and "/." not in f"/{name}":
            splits.setdefault(found[1] if (found := SPLIT_NAME.search(name)) else "unnamed", []).append(file)
    if not splits:
        raise UserError(f"{folder}: holds no {', '.join(SUFFIXES)} file")
    return splits[_choose_split(str(folder), list(splits), split)]


def _choose_split(path: str, splits: list[str], split: str | None) -> str:
    if split in splits or (split is None and len(splits) == 1):
        return split or splits[0]
    problem = f"has no split {split}" if split else "has several splits"
    raise UserError(f"{path}: {problem}. Set `split` to one of {', '.join(splits)}")


def _file_rows(file: Path) -> Iterator[Row]:
    if not file.name.lower().endswith(SUFFIXES):
        raise UserError(f"{file}: only {', '.join(SUFFIXES)} files can be read")
    try:
        for place, value in _values(file):
            yield _row(value, f"{file}, {place}", file)
    except UnicodeError as error:
        raise UserError(f"{file}: is not UTF-8 text. Save it as UTF-8") from error
    except (OSError, EOFError, ValueError, RecursionError) as error:
        raise UserError(f"{file}: {first_line(error)}") from error


def _values(file: Path) -> Iterator[tuple[str, Any]]:
    name = file.name.lower()
    if name.endswith(".parquet"):
        from pyarrow.parquet import ParquetFile

        rows = (row for batch in ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
        return
    with (gzip.open if name.endswith(".gz") else open)(file, "rt", encoding="utf-8-sig") as stream:
        is_array = next((line for line in stream if line.strip()), "").lstrip().startswith("[")
        stream.seek(0)
        if is_array:
            yield from ((f"row {number}", row) for number, row in enumerate(json.load(stream), 1))
            return
        for number, line in enumerate(stream, 1):
            try:
                if line.strip():
                    yield f"line {number}", json.loads(line)
            except json.JSONDecodeError as error:
                raise UserError(f"{file}, line {number}: is not one JSON object ({error.msg})") from error


def _hub_rows(path: str, config: str | None, split: str | None, revision: str | None) -> Iterator[Row]:
    from datasets import load_dataset
    from datasets.exceptions import DatasetsError

    try:
        splits: Any = load_dataset(path, config, revision=revision)
    except (OSError, ValueError, DatasetsError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UserError(f"{path}: is no local file, and did not load as a hub data set: {cause}") from error
    split = _choose_split(path, list(splits), split)
    for number, value in enumerate(splits[split], 1):
        yield _row(value, f"{path}, {split} row {number}")


def _row(value: Any, where: str, file: Path | None = None) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where}: is not a JSON object")
    try:
        return Row(tidy_columns(value), where, file)
    except ValueError as error:
        raise UserError(f"{where}: {error}") from error
