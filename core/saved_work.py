"""Results that the ranks of a job share out, and that survive an interruption."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from . import ranks
from .files import digest
from .progress import progress
from .store import Lazy, subset

Item = TypeVar("Item")


class Place(NamedTuple):
    """Where a result is saved."""

    file: Path
    line_offset: int
    index_in_line: int


class SavedWork:
    """The saved results of one stage of a job. Each rank appends lines of `items` and `results` to its own file.

    Version 1 was one file, whose lines are bare lists of results in the items' order.
    """

    def __init__(self, folder: Path, label: str) -> None:
        self._folder, self._label, self._name = folder, label, digest(label)

    def results(
        self, items: Sequence[Item], work: Callable[[Sequence[Item]], Iterable[list[Any]]], cost: Callable[[Item], int]
    ) -> Sequence[Any]:
        """Each item's result. Those that are not yet saved are computed by all ranks together.

        `work` takes items, and yields their results in order, in lists of any length. Each list is saved at once.
        """
        saved = self._places()
        # All ranks go by the first one's view of the folder, and none writes before all have read.
        missing = ranks.from_first([index for index in range(len(items)) if index not in saved])

        def compute(share: list[int]) -> list[None]:
            self._compute([missing[place] for place in share], items, work, done=len(saved) // ranks.count())
            return [None] * len(share)  # The results reach the other ranks through the files.

        # A cost takes reading its item, which a process alone can skip.
        ranks.share_out([cost(items[index]) if ranks.count() > 1 else 1 for index in missing], compute)
        places, read_line = self._places(), lru_cache(maxsize=1)(_results_in_line)

        def result(place: Place) -> Any:
            return read_line(place.file, place.line_offset)[place.index_in_line]

        return Lazy(result, [places[index] for index in range(len(items))])

    def has_any(self) -> bool:
        return bool(self._files())

    def forget(self) -> None:
        ranks.wait()
        for file in self._files():
            file.unlink(missing_ok=True)

    def _compute(self, share: list[int], items: Sequence[Item], work: Callable, done: int) -> None:
        file, indices = self._folder / f"{self._name}.v2.{ranks.index()}.jsonl", iter(share)
        if file.exists():
            with file.open("r+b") as stream:  # A killed run may have left half of its last line.
                stream.truncate(sum(len(line) for line in stream if line.endswith(b"\n")))
        with progress(self._label, done + len(share), done) as advance:
            for results in work(subset(items, share)) if share else ():
                self._folder.mkdir(exist_ok=True)
                with file.open("ab") as stream:
                    line = {"items": list(islice(indices, len(results))), "results": results}
                    stream.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
                advance(len(results))

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob(f"{self._name}*.jsonl"))

    def _places(self) -> dict[int, Place]:
        """The place of each saved result, by its item's index."""
        places: dict[int, Place] = {}
        for file in self._files():
            offset, in_order = 0, count()
            with file.open("rb") as stream:
                for line in stream:
                    saved = orjson.loads(line) if line.endswith(b"\n") else []
                    indices = saved["items"] if isinstance(saved, dict) else islice(in_order, len(saved))
                    places |= {index: Place(file, offset, place) for place, index in enumerate(indices)}
                    offset += len(line)
        return places


def _results_in_line(file: Path, offset: int) -> list[Any]:
    with file.open("rb") as stream:
        stream.seek(offset)
        saved = orjson.loads(stream.readline())
    return saved["results"] if isinstance(saved, dict) else saved
