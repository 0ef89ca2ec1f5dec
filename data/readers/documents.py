"""The `data` key of `questions`: text, Markdown, PDF, Word and HTML files as text."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TypedDict, final

from pydantic import Field, TypeAdapter, ValidationError

from ...core import bad_rows
from ...core.caching.held_inputs import hold_file
from ...core.config import OPERATIONAL, Config
from ...core.errors import UserError, explain, first_line, under_key
from ...core.files import digest, file_fingerprint
from ...core.store import Lazy, stored
from ..messages import TextField
from ..records import label_key
from .conversion import CONVERTERS, WORD_AND_HTML
from .rows import SUFFIXES, Row, read_rows

DOCUMENT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".pdf")
HIDDEN = re.compile(r"(^|/)(\.|~\$[^/]*\.docx$)", re.IGNORECASE)  # Word keeps ~$NAME beside a file that is open.
_TEXT = TypeAdapter(TextField)
LARGEST_FILE = 200 * 2**20
NOT_UTF8 = "is not UTF-8 text. Save it as UTF-8"


class DocumentsConfig(Config):
    path: str = Field(min_length=1)
    """A folder of text, Markdown, PDF, Word or HTML files, one such file, or a data file with `context` or `text`."""
    columns: dict[str, str] = {}
    """A data file's own name for the text, as in data.columns.text=Body."""
    limit: int | None = Field(default=None, ge=1)
    """Read only this many documents, from the start."""
    skip_unreadable: bool = False
    """Go on without files that cannot be read, such as scans. They are listed in skipped.jsonl."""
    word_and_html: Annotated[bool, OPERATIONAL] = True  # The files that are read are in the identity, under `path`.
    """Read .docx and .html files too. false lists them in skipped.jsonl."""

    def names(self) -> list[str]:
        """The names of the files that are read."""
        with under_key("data.path"):
            return list(Documents(self).files)

    def identity(self) -> dict[str, Any]:
        with under_key("path"):
            contents = {name: file_fingerprint(file) for name, file in Documents(self).files.items()}
        return super().identity() | {"path": f"xxh3:{digest(contents)}"}


@final
class Document(TypedDict):
    name: str
    text: str


@final
class Unreadable(TypedDict):
    name: str
    error: str


class Documents:
    """The files that a `DocumentsConfig` names, and their texts."""

    def __init__(self, config: DocumentsConfig) -> None:
        self._config, root = config, Path(config.path).expanduser()
        if not root.exists():
            raise UserError(f"{root}: no such file or folder")
        self._is_table = root.is_file() and root.name.lower().endswith(SUFFIXES)
        found = _files_by_name(root)
        suffixes = DOCUMENT_SUFFIXES + (WORD_AND_HTML if config.word_and_html else ())
        readable = [name for name in found if self._is_table or name.lower().endswith(suffixes)]
        if not readable:
            raise UserError(f"{root}: has no {', '.join(suffixes)} file")
        self.files = {name: found[name] for name in readable[: config.limit]}
        self.other_files = sorted(found.keys() - readable)

    @cached_property
    def texts(self) -> Sequence[Document | Unreadable]:
        if not self._is_table:
            return Lazy(lambda name: _read(name, self.files[name]), list(self.files))
        ((name, file),) = self.files.items()
        rows = enumerate(islice(read_rows(str(file), columns=self._config.columns), self._config.limit), 1)
        texts = stored((text, f"{name}, row {number}") for number, row in rows if (text := _text_of(row)) is not None)
        return Lazy(lambda item: Document(name=item[1], text=item[0]), texts)


def _files_by_name(root: Path) -> dict[str, Path]:
    """The one file, or all below a folder that are not hidden. Bytes of a name that are not UTF-8 are escaped."""
    if root.is_file():
        files = {root.name: root}
    else:
        below = {file.relative_to(root).as_posix(): file for file in sorted(root.rglob("*")) if file.is_file()}
        files = {name: file for name, file in below.items() if not HIDDEN.search(name)}
    return {os.fsencode(name).decode(errors="backslashreplace"): file for name, file in files.items()}


def _text_of(row: Row) -> str | None:
    """The document in a data file's row, or None for a bad row that is skipped."""
    columns = {label_key(name): value for name, value in row.columns.items()}
    try:
        return _TEXT.validate_python(columns.get("context", columns.get("text"))).strip()
    except ValidationError as error:
        fault = ValueError(f"`context` or `text` {explain(error)}")
        if not columns.keys() & {"context", "text"}:
            fault = bad_rows.ColumnsError("has no `context` or `text`. Name its column, as in data.columns.text=NAME")
        bad_rows.reject(row.where, fault, row.columns)


def _read(name: str, file: Path) -> Document | Unreadable:
    try:
        if file.stat().st_size > LARGEST_FILE:
            return Unreadable(name=name, error=f"is larger than {LARGEST_FILE // 2**20} MiB. Split it")
        convert = CONVERTERS.get(file.suffix.lower())
        hold_file(file)
        text = convert(file) if convert else file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        return Unreadable(name=name, error=NOT_UTF8)
    except (OSError, ValueError) as error:
        return Unreadable(name=name, error=first_line(error))
    return Unreadable(name=name, error=NOT_UTF8) if "\0" in text else Document(name=name, text=text.strip())
