"""Results that the ranks of a job share out, and that survive an interruption."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import orjson

from . import ranks
from .errors import BudgetError, DamagedFileError, RunError
from .files import digest, replacing
from .progress import progress
from .store import Lazy, subset

log = logging.getLogger(__name__)

# The endings of the empty files that say something about a stage's results.
HAS_RETRIES, IS_SAMPLES, WAS_WHOLE = ".retry", ".samples", ".whole"

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Chunk(Generic[Result]):
    """The results of consecutive items, from the one at `start` on. Chunks may come in any order."""

    start: int
    results: list[Result]


Chunks = Iterable[list[Result] | Chunk[Result]]
"""All items' results: as `Chunk`s, or else as plain lists in the items' order."""


def as_chunks(chunks: Chunks[Result]) -> Iterator[Chunk[Result]]:
    """Give each plain list its `start`."""
    start = 0
    for chunk in chunks:
        if isinstance(chunk, Chunk):
            yield chunk
        else:
            yield Chunk(start, chunk)
            start += len(chunk)


def in_item_order(chunks: Chunks[Result]) -> Iterator[Result]:
    """Each result, as soon as all before it have come."""
    early: dict[int, Result] = {}
    turn = 0
    for chunk in as_chunks(chunks):
        early.update(enumerate(chunk.results, chunk.start))
        while turn in early:
            yield early.pop(turn)
            turn += 1


class Place(NamedTuple):
    """Where a result is saved, and whether the next start should compute it again."""

    file: Path
    line_offset: int
    index_in_line: int
    retry: bool


class SavedWork:
    """The saved results of one stage of a job. Each rank appends lines of `items` and `results` to its own file.

    `retry` picks the results that hold a failure which another start may not meet.
    Version 1 was one file, whose lines are bare lists of results in the items' order.
    """

    def __init__(self, folder: Path, label: str, retry: Callable[[Any], bool] = lambda _: False) -> None:
        self._folder, self._label, self._name, self._retry = folder, label, digest(label), retry

    def results(
        self, items: Sequence[Item], work: Callable[[Sequence[Item]], Chunks[Any]], cost: Callable[[Item], int]
    ) -> Sequence[Any]:
        """Each item's result. Those that are not yet saved are computed by all ranks together.

        `work` takes items, and yields their results in chunks of any length. Each chunk is saved at once.
        """
        saved = self._places()
        missing = [index for index in range(len(items)) if index not in saved]
        failed = sorted(index for index, place in saved.items() if place.retry)
        # All ranks go by the first one's view of the folder, and none writes before all have read.
        missing, failed = ranks.from_first((missing, failed))

        def among_ranks(indices: list[int], compute: Callable[..., None]) -> None:
            def run(share: list[int]) -> list[None]:
                done = (len(items) - len(indices)) // ranks.count()
                compute([indices[place] for place in share], items, work, done)
                return [None] * len(share)  # The results reach the other ranks through the files.

            # A cost takes reading its item, which a process alone can skip.
            ranks.share_out([cost(items[index]) if ranks.count() > 1 else 1 for index in indices], run)

        among_ranks(missing, self._compute)
        if failed:
            log.info("%s: trying the failures of %d prompts again.", self._label, len(failed))
            among_ranks(failed, self._compute_again)
        places, read_line = self._places(), lru_cache(maxsize=1)(_results_in_line)
        self._mark(WAS_WHOLE, bool(items))
        self._mark(HAS_RETRIES, any(place.retry for place in places.values()))

        def result(place: Place) -> Any:
            return read_line(place.file, place.line_offset)[place.index_in_line]

        return Lazy(result, [places[index] for index in range(len(items))])

    def has_lost_results(self, count: int) -> bool:
        """Whether it once had the results of all its items, and no longer has."""
        return (self._folder / f"{self._name}{WAS_WHOLE}").exists() and len(self._places()) < count

    def forget(self) -> None:
        ranks.wait()
        for file in self._folder.glob(f"{self._name}*"):
            file.unlink(missing_ok=True)

    def files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._name}*.jsonl"))

    def mark_as_samples(self) -> None:
        self._mark(IS_SAMPLES, True)

    def copy_from(self, other: "SavedWork") -> None:
        self._folder.mkdir(exist_ok=True)
        for file in other.files():
            with replacing(self._folder / file.name) as partial:
                shutil.copyfile(file, partial)

    def _mark(self, ending: str, holds: bool) -> None:
        if not ranks.is_first():
            return
        marker = self._folder / f"{self._name}{ending}"
        if not holds:
            marker.unlink(missing_ok=True)
        elif not marker.exists():  # To Slurm's script, a new time would look like saved work.
            self._folder.mkdir(exist_ok=True)
            marker.touch()

    def _compute(self, share: list[int], items: Sequence[Item], work: Callable, done: int) -> None:
        file = self._folder / f"{self._name}.v2.{ranks.index()}.jsonl"
        if file.exists():
            with file.open("r+b") as stream:  # A killed run may have left half of its last line.
                stream.truncate(sum(len(line) for line in stream if line.endswith(b"\n")))
        with progress(self._label, done + len(share), done) as advance:
            for chunk in as_chunks(work(subset(items, share)) if share else ()):
                self._folder.mkdir(exist_ok=True)
                with file.open("ab") as stream:
                    line = {"items": share[chunk.start : chunk.start + len(chunk.results)], "results": chunk.results}
                    stream.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
                advance(len(chunk.results))

    def _compute_again(self, share: list[int], items: Sequence[Item], work: Callable, done: int) -> None:
        """Items that fail at every start would look like an outage, and must not keep the run from finishing."""
        try:
            self._compute(share, items, work, done)
        except BudgetError:
            raise
        except RunError as error:
            log.warning("%s: the earlier failures stay. %s", self._label, error.message)

    def _places(self) -> dict[int, Place]:
        """The place of each saved result, by its item's index. A result replaces one that was to be tried again."""
        places: dict[int, Place] = {}
        for file in self.files():
            offset, in_order = 0, count()
            with file.open("rb") as stream:
                for line in stream:
                    saved = _saved_in(line, file)
                    if isinstance(saved, list):
                        saved = {"items": islice(in_order, len(saved)), "results": saved}
                    for place, (index, result) in enumerate(zip(saved["items"], saved["results"], strict=True)):
                        if index not in places or places[index].retry:
                            places[index] = Place(file, offset, place, self._retry(result))
                    offset += len(line)
        return places


def _saved_in(line: bytes, file: Path) -> Any:
    """What a line holds. Half a line, or a damaged one that names its items, holds nothing: they are computed again."""
    try:
        return orjson.loads(line) if line.endswith(b"\n") else []
    except ValueError as error:
        if ".v2." not in file.name:
            raise DamagedFileError(file, "Remove it, and its results are computed again") from error
        return []


def forget_all_but_samples(folder: Path, kept_labels: Iterable[str]) -> None:
    kept = set(map(digest, kept_labels)) | {marker.stem for marker in folder.glob(f"*{IS_SAMPLES}")}
    for file in folder.iterdir():
        if file.name.partition(".")[0] not in kept:
            file.unlink()


def has_results(folder: Path) -> bool:
    return any(folder.glob("*.jsonl"))


def has_retries(folder: Path) -> bool:
    """Whether any stage has saved a failure that the next start will try again."""
    return any(folder.glob(f"*{HAS_RETRIES}"))


def holds_only_samples(folder: Path) -> bool:
    return all((folder / f"{file.name.partition('.')[0]}{IS_SAMPLES}").exists() for file in folder.glob("*.jsonl"))


def _results_in_line(file: Path, offset: int) -> list[Any]:
    with file.open("rb") as stream:
        stream.seek(offset)
        saved = orjson.loads(stream.readline())
    return saved["results"] if isinstance(saved, dict) else saved
