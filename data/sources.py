"""The `data` key: which rows to read, as groups."""

import logging
import sys
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Annotated, Any, NamedTuple

import xxhash
from pydantic import BeforeValidator, Field, model_validator

from ..core import bad_rows, shorthands
from ..core.config import STAGE_REFERENCE, Config, nested_identity
from ..core.errors import UserError, under_key
from ..core.files import digest
from ..core.store import Lazy, stored, subset
from .labels import as_pairs, domain_of
from .readers.completion import completed
from .readers.lengthening import lengthened
from .readers.recognition import family, to_group
from .readers.rows import Row, read_rows
from .records import Group, label_key, one_spelling
from .sampling import even_sample
from .text.language_names import covers, language_key
from .turns import Message

log = logging.getLogger(__name__)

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
    sample: int | None = Field(default=None, ge=1)
    """Take a fixed sample of this many items, with each subset in proportion and the same ids in every language."""
    domains: Names = []
    """Take only the rows whose `domain` is one of these."""
    languages: Names = []
    """Take only the rows whose `language` is one of these."""
    weight: float = Field(default=1, gt=0, le=1000)
    """How often each row counts in a mixture: 2 is twice, and 0.25 is a fixed random quarter of the rows."""
    join_to_words: int | None = Field(default=None, ge=1)
    """Make long documents of short passages: join each `context` with its neighbours, to at least this many words."""

    def rows(self) -> Iterator[Row]:
        rows = completed(read_rows(self.path, self.config, self.split, self.revision, self.columns))
        return lengthened(rows, self.join_to_words) if self.join_to_words else rows

    def identity(self) -> dict[str, Any]:
        if STAGE_REFERENCE.fullmatch(self.path):
            return super().identity()
        content = xxhash.xxh3_128()
        with under_key("path"):
            for row, _, taken in self.parsed():
                content.update(digest(row.columns).encode() if taken else b"-")
        return {"path": f"xxh3:{content.hexdigest()}"} | ({} if self.weight == 1 else {"weight": self.weight})

    def weighted_count(self, count: int) -> int:
        return max(1, round(self.weight * count))

    def weighted(self, rows: Sequence[int]) -> list[int]:
        """Repeat or thin out these rows of the source, as its weight says."""
        if not rows:
            log.warning("%s: none of its rows is left.", self.path)
            return []
        places = repeated(rows, self.weighted_count(len(rows)))
        if self.weight != 1:
            log.info("%s: %d rows count as %d.", self.path, len(rows), len(places))
        return places

    def parsed(self, first_id: int = 0) -> Iterator[tuple[Row, Group, bool]]:
        """Each row with its group, and whether it is taken. Rows without an id count from `first_id`."""
        if self.limit or not self.sample:
            return self._filtered(first_id)
        passing = ((number, group) for number, (_, group, taken) in enumerate(self._filtered(0)) if taken)
        chosen = even_sample(passing, self.sample)
        return ((row, group, number in chosen) for number, (row, group, _) in enumerate(self._filtered(first_id)))

    def _filtered(self, first_id: int) -> Iterator[tuple[Row, Group, bool]]:
        """Each row up to the `limit`, with its group and whether it passes the filters."""
        domains = set(map(label_key, self.domains))
        seen: Counter[tuple[str, str]] = Counter()
        count = 0
        for row, group in self._groups(first_id):
            domain = domain_of(group)
            seen[domain, group.language] += 1
            taken = not domains or label_key(domain) in domains
            taken &= not self.languages or any(covers(name, group.language) for name in self.languages)
            yield row, group, taken
            count += taken
            if count == self.limit:
                return
        if not count:
            found = ", ".join(f"{domain} in {language}" for (domain, language), _ in seen.most_common(20))
            raise UserError(f"{self.path}: no row passes `domains` and `languages`. It has {found}")

    def report(self, labels: set[str], count: int, filtered: int, bad: bad_rows.Skipped) -> None:
        """Log what was skipped and filtered. `labels` is the domains and languages of the `count` rows that passed."""
        if places := {row["where"] for row in bad}:  # A sample reads its source twice.
            log.warning("Bad rows skipped: %d, such as %s: %s", len(places), bad[0]["where"], bad[0]["cause"])
        if self.sample and self.limit:
            log.warning("%s: `limit` takes the place of `sample`, since both are set.", self.path)
        if self.sample and not self.limit:
            log.info("%s: the sample has %d of %d rows.", self.path, count, count + filtered)
        elif self.domains or self.languages:
            log.info("%s: %d rows pass the filters, and %d do not.", self.path, count, filtered)
        wanted = self.domains + self.languages
        if missing := [name for name in wanted if not any(covers(name, label) for label in labels)]:
            log.warning("%s: no row was taken for %s.", self.path, ", ".join(missing))

    def _groups(self, first_id: int) -> Iterator[tuple[Row, Group]]:
        """Each row that can be read, with its group. All must have the format of the first."""
        first: tuple[Row, set[object]] | None = None
        count, skipped = 0, bad_rows.from_now()
        for row in self.rows():
            try:
                formats = family(row.columns)
                if first and formats.isdisjoint(first[1]):
                    raise ValueError(f"its columns are of another format than those of {first[0].where}")
                group = to_group(row.columns, first_id + count)
            except ValueError as error:
                bad_rows.reject(row.where, error, row.columns)
            else:
                first, count = first or (row, formats), count + 1
                yield row, replace(group, file=str(row.file or (self.path, self.config, self.split)))
        bad = skipped()
        if len(bad) > count:
            cause = f"{bad[-1]['where']}: {bad[-1]['cause']}"
            raise UserError(
                f"{self.path}: {len(bad)} of its {len(bad) + count} rows are bad, too many to skip. {cause}"
            )
        if not count:
            raise UserError(f"{self.path}: holds no rows")


class Rows(NamedTuple):
    groups: Sequence[Group]
    spans: list[range]
    """Each source's part of the groups."""
    filtered: int
    """How many rows did not pass `domains` and `languages`, or were not in the `sample`."""


class DataConfig(Config):
    sources: list[Source] = Field(min_length=1)
    """What to read, in order."""

    @model_validator(mode="before")
    @classmethod
    def _write_out(cls, value: Any) -> Any:
        return shorthands.sources(value)

    def identity(self) -> dict[str, Any]:
        if len(self.sources) == 1:  # An error then names the key as it was typed: data.path.
            return {f"sources.0.{key}": value for key, value in self.sources[0].identity().items()}
        keys: dict[str, Any] = {}
        for index, source in enumerate(self.sources):
            keys |= nested_identity(f"sources.{index}", source)
        return keys

    @property
    def is_partial(self) -> bool:
        """Whether `limit` or `sample` may leave rows unread."""
        return any(source.limit or source.sample for source in self.sources)

    def lots(self) -> list[str]:
        """A name for each source, shared by those whose rows may be duplicates of one another, or votes on one pair.

        A source that is listed again, or has another weight, repeats rows on purpose.
        """
        names = [(source.path, source.config, source.split) for source in self.sources]
        return [f"{names[:place].count(names[place])} {source.weight}" for place, source in enumerate(self.sources)]

    def refuse_repeats(self, key: str) -> None:
        """Refuse a weight above 1, where each distinct prompt is taken once. `key` is this config's, for messages.

        A job calls this when it reads the data, and no validator does, so that a finished run is still recognised.
        """
        for index, source in enumerate(self.sources):
            if source.weight > 1:
                place = f".sources.{index}" if len(self.sources) > 1 else ""
                raise UserError(
                    f"{source.weight:g} would have no effect, since each prompt is taken once here. For a mixture, "
                    "give the other sources less than 1: weights 1 and 0.2 mix as 5 and 1 do",
                    key=f"{key}{place}.weight",
                )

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
            for place, source in enumerate(self.sources):
                first, labels, passed_over, skipped = len(languages), set(), 0, bad_rows.from_now()
                for _, group, taken in source.parsed(first + sum(filtered)):
                    passed_over += not taken
                    if taken:
                        languages.append(sys.intern(group.language))
                        labels.update((domain_of(group), group.language))
                        yield group.prompt, replace(group, prompt=[], source=place)
                spans.append(range(first, len(languages)))
                filtered.append(passed_over)
                source.report(labels, len(spans[-1]), passed_over, skipped())

        rows = stored(halves())
        spelling = dict(zip(languages, one_spelling(languages, language_key), strict=True))

        def whole(row: tuple[list[Message], Group]) -> Group:
            prompt, group = row
            return replace(group, prompt=prompt, language=spelling[group.language])

        return Rows(Lazy(whole, rows), spans, sum(filtered))

    def mixture(self, rows: Rows, left_out: Container[int] = (), merged: Container[int] = ()) -> list[int]:
        """The place of each row, as often as its source's weight says. `merged` rows are now part of others."""
        places: list[int] = []
        for source, span in zip(self.sources, rows.spans, strict=True):
            if separate := [index for index in span if index not in merged]:
                places += source.weighted([index for index in separate if index not in left_out])
        return places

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


def weighted_prompts(data: DataConfig) -> tuple[Sequence[Group], list[int]]:
    """The distinct prompts of `data.read()`, and an epoch's draws as indices into them.

    A source gets as many draws as its weight times its distinct prompts, however many rows a prompt has. A prompt that
    is in several sources is drawn as often as the one that draws it most says.
    """
    rows = data.load()
    keys = [group.prompt_key() for group in rows.groups]
    mixture = data.mixture(rows)
    first_row: dict[str, int] = {}
    for row in mixture:
        first_row.setdefault(keys[row], row)
    prompt_index = {key: index for index, key in enumerate(first_row)}

    kept_rows = set(mixture)  # A weight below 1 leaves rows out.
    draws: Counter[int] = Counter()
    for source, span in zip(data.sources, rows.spans, strict=True):
        kept_prompts = sorted({prompt_index[keys[row]] for row in span if row in kept_rows})
        count = source.weighted_count(len({keys[row] for row in span}))
        draws |= Counter(repeated(kept_prompts, count))  # The union keeps the higher count.
    return subset(rows.groups, first_row.values()), sorted(draws.elements())


def repeated(rows: Sequence[int], count: int) -> list[int]:
    """`count` of the rows: all as often as they fit, and a fixed random choice of them for the rest."""
    whole, rest = divmod(count, len(rows))
    return [*rows] * whole + sorted(Random(0).sample(rows, rest))
