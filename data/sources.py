"""The `data` key: which rows to read, as groups."""

import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Any

import xxhash
from pydantic import BaseModel, Field, ValidationError, model_validator

from .config import STAGE_REFERENCE, Config, nested_identity
from .errors import UserError, explain
from .messages import ResponseField
from .records import Group, Message, Sample, digest, one_spelling
from .rows import Row, read_rows
from .schemas import Schema, recognise, to_group
from .store import Lazy, stored, subset

log = logging.getLogger(__name__)


class Source(Config):
    path: str = Field(min_length=1)
    """A file, a folder, an earlier run's folder or a hub id."""
    config: str | None = None
    """The hub data set's configuration."""
    split: str | None = None
    """The split of a hub data set or folder; required where there are several."""
    revision: str | None = None
    """The hub data set's branch, tag or commit."""
    limit: int | None = Field(default=None, ge=1)
    """Read only this many rows, from the start."""
    weight: float = Field(default=1, gt=0, le=1000)
    """How often each row counts in a mixture: 2 is twice, and 0.25 is a fixed random quarter of the rows."""

    def rows(self) -> Iterator[Row]:
        documents: dict[Path, _Documents] = {}
        for row in islice(read_rows(self.path, self.config, self.split, self.revision), self.limit):
            yield _with_document(row, documents)

    def identity(self) -> dict[str, Any]:
        if STAGE_REFERENCE.fullmatch(self.path):
            return super().identity()
        content = xxhash.xxh3_128()
        try:
            for row, _ in self.parsed():
                content.update(digest(row.columns).encode())
        except UserError as error:
            raise UserError(f"path: {error}") from error
        return {"path": f"xxh3:{content.hexdigest()}"} | ({} if self.weight == 1 else {"weight": self.weight})

    def weighted(self, rows: range) -> list[int]:
        whole, rest = divmod(max(1, round(self.weight * len(rows))), len(rows))
        if self.weight != 1:
            log.info("%s: %d rows count as %d.", self.path, len(rows), whole * len(rows) + rest)
        return [*rows] * whole + sorted(Random(0).sample(rows, rest))

    def parsed(self, first_id: int = 0) -> Iterator[tuple[Row, Group]]:
        """Rows that have no id are numbered from `first_id`."""
        first: tuple[Row, type[Schema]] | None = None
        for number, row in enumerate(self.rows(), first_id):
            try:
                first = first or (row, recognise(row.columns))
                if recognise(row.columns) is not first[1]:
                    raise ValueError(f"its columns are of another format than those of {first[0].where}")
                yield row, to_group(row.columns, number)
            except ValueError as error:
                raise UserError(f"{row.where}: {error}") from error
        if first is None:
            raise UserError(f"{self.path}: holds no rows")


class DataConfig(Config):
    sources: list[Source] = Field(min_length=1)
    """What to read, in order."""

    @model_validator(mode="before")
    @classmethod
    def expand(cls, value: Any) -> Any:
        """A path, or one source's keys, stands for a list of that one source."""
        if isinstance(value, str | Path):
            value = {"path": str(value)}
        if isinstance(value, list):
            value = {"sources": value}
        if not isinstance(value, dict):
            return value
        sources = value.get("sources", [{}])
        if not isinstance(sources, list):
            return value
        sources = [{"path": source} if isinstance(source, str) else source for source in sources]
        if keys := {key: item for key, item in value.items() if key != "sources"}:
            if len(sources) != 1 or not isinstance(sources[0], dict):
                raise ValueError(f"there are several sources, so say which: sources.0.{next(iter(keys))}")
            sources = [sources[0] | keys]
        return {"sources": sources}

    def identity(self) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for index, source in enumerate(self.sources):
            keys |= nested_identity(f"sources.{index}", source)
        return keys

    def read(self) -> Sequence[Group]:
        """One group for each row, as often as its weight says, memory-mapped. A prompt is stored once."""
        languages: list[str] = []
        mixture: list[int] = []

        def halves() -> Iterator[tuple[list[Message], Group]]:
            for source in self.sources:
                first = len(languages)
                for _, group in source.parsed(first):
                    languages.append(sys.intern(group.language))
                    yield group.prompt, replace(group, prompt=[])
                mixture.extend(source.weighted(range(first, len(languages))))

        rows = subset(stored(halves()), mixture)
        spelling = dict(zip(languages, one_spelling(languages), strict=True))
        return Lazy(lambda row: replace(row[1], prompt=row[0], language=spelling[row[1].language]), rows)

    def read_preferences(self) -> Sequence[Group]:
        """One labelled pair for each row, ties included."""
        groups = self.read()
        if unlabelled := next((group for group in groups if group.strength is None), None):
            paths = ", ".join(source.path for source in self.sources)
            raise UserError(f"{paths}: row {unlabelled.id} is not a preference pair, with a chosen and a rejected")
        if not any(group.strength for group in groups):
            raise UserError(f"{self.sources[0].path}: every pair is a tie")
        return groups


def read_samples(prompts: Sequence[Group], path: str, limited: bool = False) -> tuple[list[list[Sample]], int]:
    """The responses that a file holds for each prompt, and how many it holds for prompts past a limit.

    The file is LongReward's sampled_responses.jsonl (`idx` "11-7" and `answer`), or has `id` and `response`.
    """
    samples: dict[str, list[Sample]] = {str(group.id): [] for group in prompts}
    if len(samples) < len(prompts):
        raise UserError(f"{path}: the prompts in `data` must have distinct ids, by which samples are matched to them")
    unused = 0
    for columns, where, _ in read_rows(path):
        if {"id", "response"} <= columns.keys():
            prompt_id, response = _id_text(columns["id"]), columns["response"]
        elif {"idx", "answer"} <= columns.keys():
            prompt_id, response = _prompt_id(columns["idx"]), columns["answer"]
        else:
            raise UserError(f"{where}: a sample needs `id` and `response`, or `idx` and `answer`")
        if prompt_id not in samples and limited:
            unused += 1
            continue
        if prompt_id not in samples:
            raise UserError(f"{where}: `data` has no prompt with the id {prompt_id}")
        try:
            row = _SampleRow(response=response, finished=columns.get("finished"))
        except ValidationError as error:
            raise UserError(f"{where}: {explain(error)}") from error
        samples[prompt_id].append(Sample(row.response, row.finished))
    if not unused and not any(samples.values()):
        raise UserError(f"{path}: holds no rows")
    return list(samples.values()), unused


class _SampleRow(BaseModel):
    response: ResponseField
    finished: bool | None


def _prompt_id(sample_id: Any) -> str:
    return _id_text(sample_id).rsplit("-", 1)[0]


def _id_text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)  # As pandas saves ids.


class _Documents:
    """The contexts of an sft.jsonl, by `idx`."""

    def __init__(self, file: Path) -> None:
        rows = read_rows(str(file)) if file.is_file() else ()
        self._rows = stored((row.columns.get("context"), str(row.columns.get("idx"))) for row in rows)
        self._places = {idx: place for place, (_, idx) in enumerate(self._rows)}

    def get(self, idx: str) -> Any:
        return self._rows[self._places[idx]][0] if idx in self._places else None


def _with_document(row: Row, documents: dict[Path, _Documents]) -> Row:
    """Fill in the `context` of a row that only points to its document."""
    columns = row.columns
    if "query" not in columns or columns.keys() & {"context", "prompt", "messages"}:
        return row
    if "pydoc_topic" in columns:
        context = topics.get(str(columns["pydoc_topic"]))
        missing = "this Python's documentation has no such `pydoc_topic`"
    elif "-" in str(columns.get("idx")) and row.file:  # LongReward's sampled_responses.jsonl.
        sft = row.file.with_name("sft.jsonl")
        if sft not in documents:
            documents[sft] = _Documents(sft)
        context = documents[sft].get(_prompt_id(columns["idx"]))
        missing = f"this sample has no `context`, and none was found for idx {_prompt_id(columns['idx'])} in {sft}"
    else:
        return row
    if context is None:
        raise UserError(f"{row.where}: {missing}")
    return row._replace(columns=columns | {"context": context})
