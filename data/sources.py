"""The `data` key: which rows to read, as groups."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from . import bad_rows
from .config import STAGE_REFERENCE, Config, nested_identity
from .errors import UserError, explain
from .labels import as_pairs, domain_of
from .language_names import language_key
from .messages import ResponseField
from .records import Group, Message, Sample, digest, label_key, one_spelling
from .rows import Row, read_rows
from .schemas import ResponseLists, Schema, recognise, to_group
from .store import Lazy, stored, subset

log = logging.getLogger(__name__)

RM_BENCH_FILE = re.compile(r"(chat|code|math|safety-refuse|safety-response)(_filtered)?\b", re.IGNORECASE)

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Source(Config):
    path: str = Field(min_length=1)
    """A file, a folder, an earlier run's folder or a hub id."""
    config: str | None = None
    """The hub data set's configuration."""
    split: str | None = None
    """The split of a hub data set or folder; required where there are several."""
    revision: str | None = None
    """The hub data set's branch, tag or commit."""
    columns: dict[str, str] = {}
    """Your names for a format's columns, as in data.columns.prompt=Question."""
    limit: int | None = Field(default=None, ge=1)
    """Take only this many rows, from the start."""
    domains: Names = []
    """Take only the rows whose `domain` is one of these."""
    languages: Names = []
    """Take only the rows whose `language` is one of these."""
    weight: float = Field(default=1, gt=0, le=1000)
    """How often each row counts in a mixture: 2 is twice, and 0.25 is a fixed random quarter of the rows."""

    def rows(self) -> Iterator[Row]:
        documents: dict[Path, _Documents] = {}
        for row in read_rows(self.path, self.config, self.split, self.revision, self.columns):
            yield _with_domain(_with_document(row, documents))

    def identity(self) -> dict[str, Any]:
        if STAGE_REFERENCE.fullmatch(self.path):
            return super().identity()
        content = xxhash.xxh3_128()
        try:
            for row, _, taken in self.parsed():
                content.update(digest(row.columns).encode() if taken else b"-")
        except UserError as error:
            raise UserError(f"path: {error}") from error
        return {"path": f"xxh3:{content.hexdigest()}"} | ({} if self.weight == 1 else {"weight": self.weight})

    def weighted(self, rows: Sequence[int]) -> list[int]:
        if not rows:
            log.warning("%s: none of its rows is left.", self.path)
            return []
        places = repeated(rows, max(1, round(self.weight * len(rows))))
        if self.weight != 1:
            log.info("%s: %d rows count as %d.", self.path, len(rows), len(places))
        return places

    def parsed(self, first_id: int = 0) -> Iterator[tuple[Row, Group, bool]]:
        """Each row, and whether it passes the filters. Rows that have no id are numbered from `first_id`."""
        domains, languages = set(map(label_key, self.domains)), set(map(language_key, self.languages))
        seen: Counter[tuple[str, str]] = Counter()
        count = 0
        for row, group in self._groups(first_id):
            seen[domain := domain_of(group), group.language] += 1
            taken = not domains or label_key(domain) in domains
            taken &= not languages or language_key(group.language) in languages
            yield row, group, taken
            if (count := count + taken) == self.limit:
                return
        if not count:
            found = ", ".join(f"{domain} in {language}" for (domain, language), _ in seen.most_common(20))
            raise UserError(f"{self.path}: no row passes `domains` and `languages`. It has {found}")

    def report(self, taken: set[str], count: int, filtered: int) -> None:
        """`taken` is the domains and languages of the `count` rows that passed."""
        if bad := self._skipped():
            log.warning("%d bad rows are skipped, such as %s: %s", len(bad), bad[0]["where"], bad[0]["cause"])
        if self.domains or self.languages:
            log.info("%s: %d rows pass the filters, and %d do not.", self.path, count, filtered)
        present = set(map(language_key, taken))
        if missing := [name for name in (*self.domains, *self.languages) if language_key(name) not in present]:
            log.warning("%s: no row was taken for %s.", self.path, ", ".join(missing))

    def _groups(self, first_id: int) -> Iterator[tuple[Row, Group]]:
        first: tuple[Row, type[Schema]] | None = None
        count = 0
        for row in self.rows():
            try:
                schema = recognise(row.columns)
                if first and schema is not first[1]:
                    raise ValueError(f"its columns are of another format than those of {first[0].where}")
                group = to_group(row.columns, first_id + count)
            except ValueError as error:
                bad_rows.reject(row.where, str(error), row.columns)
            else:
                first, count = first or (row, schema), count + 1
                yield row, group
        bad = self._skipped()
        if len(bad) > count:
            cause = f"{bad[-1]['where']}: {bad[-1]['cause']}"
            raise UserError(
                f"{self.path}: {len(bad)} of its {len(bad) + count} rows are bad, too many to skip. {cause}"
            )
        if not count:
            raise UserError(f"{self.path}: holds no rows")

    def _skipped(self) -> list[dict[str, Any]]:
        own = str(Path(self.path).expanduser())
        return [row for where, row in bad_rows.so_far().items() if where.startswith((f"{own},", f"{own}/"))]


class Rows(NamedTuple):
    groups: Sequence[Group]
    spans: list[range]
    """Each source's part of the groups."""
    filtered: int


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
        """One group for each row, as often as its weight says."""
        rows = self.load()
        return subset(rows.groups, self.mixture(rows))

    def load(self) -> Rows:
        """One group for each row that passes the filters, memory-mapped. A prompt is stored once."""
        languages: list[str] = []
        spans: list[range] = []
        filtered: list[int] = []

        def halves() -> Iterator[tuple[list[Message], Group]]:
            for source in self.sources:
                first, labels, passed_over = len(languages), set(), 0
                for _, group, taken in source.parsed(first + sum(filtered)):
                    passed_over += not taken
                    if taken:
                        languages.append(sys.intern(group.language))
                        labels.update((domain_of(group), group.language))
                        yield group.prompt, replace(group, prompt=[])
                spans.append(range(first, len(languages)))
                filtered.append(passed_over)
                source.report(labels, len(spans[-1]), passed_over)

        rows = stored(halves())
        spelling = dict(zip(languages, one_spelling(languages, language_key), strict=True))
        groups = Lazy[Group](lambda row: replace(row[1], prompt=row[0], language=spelling[row[1].language]), rows)
        return Rows(groups, spans, sum(filtered))

    def mixture(self, rows: Rows, left_out: Container[int] = ()) -> list[int]:
        """The place of each row, as often as its source's weight says."""
        kept = ([index for index in span if index not in left_out] for span in rows.spans)
        return [index for source, own in zip(self.sources, kept, strict=True) for index in source.weighted(own)]

    def read_preferences(self) -> Sequence[Group]:
        """Labelled pairs, ties included: one for each row, or for any two responses of a ranked list."""
        rows = self.read()
        try:
            groups = as_pairs(rows)
        except UserError as error:
            raise UserError(f"{', '.join(source.path for source in self.sources)}: {error}") from error
        if not any(group.strength for group in groups):
            raise UserError(f"{self.sources[0].path}: every pair is a tie")
        return groups


def repeated(rows: Sequence[int], count: int) -> list[int]:
    """`count` of the rows: all as often as they fit, and a fixed random choice of them for the rest."""
    whole, rest = divmod(count, len(rows))
    return [*rows] * whole + sorted(Random(0).sample(rows, rest))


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


def _with_domain(row: Row) -> Row:
    """RM-Bench's files of one domain give it in their names alone."""
    found = row.file and "chosen" in row.columns and "domain" not in row.columns and RM_BENCH_FILE.match(row.file.name)
    if not found or recognise(row.columns) is not ResponseLists:
        return row
    return row._replace(columns=row.columns | {"domain": found[1].lower()})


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
