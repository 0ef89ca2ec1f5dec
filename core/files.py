"""Files that appear whole or not at all, and fingerprints of files."""

import json
import os
import shutil
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from .caching.file_hashes import content_hash
from .caching.held_inputs import hold_file
from .errors import DamagedFileError, RunError, UserError


@contextmanager
def replacing(path: Path) -> Generator[Path]:
    """Yields a temporary name for a file or folder, which takes the place of `path` once the block has ended well."""
    partial = path.with_name(f".{path.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        flush(partial)
    except OSError as error:
        if error.errno and not error.filename:  # A failed write does not say of which file.
            error.filename = str(path)
        raise
    if path.is_dir():
        shutil.rmtree(path)
    partial.replace(path)


def flush(path: Path) -> None:
    """Have a file, or all in a folder, reach the disk. Some file systems report a lack of room only now."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())


def json_line(row: Any) -> str:
    return json.dumps(row, ensure_ascii=False, default=str) + "\n"


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False, indent=2, allow_nan=False)
    except ValueError as error:
        raise RunError(f"{path} cannot be written, since one of its figures is not finite.") from error
    write_text(path, text + "\n")


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as stream:
        stream.writelines(map(json_line, rows))


def read_text(path: Path) -> str:
    """Read a text file that the user named, with a message if that fails."""
    try:
        hold_file(path.expanduser())
        return path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
    except UnicodeError as error:
        raise UserError(f"{path}: is not UTF-8 text. Save it as UTF-8") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedFileError(path) from error


def read_jsonl(path: Path, limit: int | None = None) -> list[Any]:
    return list(islice(jsonl_rows(path), limit))


def jsonl_rows(path: Path) -> Iterator[Any]:
    """The whole lines of a file that a run appends to: a killed run may have left half of its last one."""
    if not path.exists():
        return
    with path.open("rb") as stream:
        for number, line in enumerate(stream, 1):
            try:
                if line.endswith(b"\n"):
                    yield json.loads(line)
            except ValueError as error:
                raise DamagedFileError(f"{path}, line {number},") from error


def file_fingerprint(path: str | Path) -> str:
    file = Path(path).expanduser()
    if not file.is_file():
        raise UserError(f"{path}: no such file")
    hold_file(file)
    return f"xxh3:{content_hash(file)}"


def digest(value: Any) -> str:
    """A hash of a value that JSON can hold. The order of its keys does not count."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
