"""Sequences whose items stay on disk until they are asked for, so that a data set need not fit in memory."""

import mmap
import pickle
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import Any, TypeVar

import xxhash

from .errors import RunError

# Pages that were read count as resident until they are given back.
READS_BETWEEN_RELEASES = 64

A = TypeVar("A")
B = TypeVar("B")
T = TypeVar("T")


class Lazy(Sequence[T]):
    """A sequence of `make(source)` for each source, computed anew at each access. A slice is a list."""

    def __init__(self, make: Callable[[Any], T], sources: Sequence[Any]) -> None:
        self._make, self._sources = make, sources

    def __len__(self) -> int:
        return len(self._sources)

    def __iter__(self) -> Iterator[T]:
        return map(self._make, self._sources)

    def __getitem__(self, index: Any) -> Any:
        found = self._sources[index]
        return list(map(self._make, found)) if isinstance(index, slice) else self._make(found)


def subset(items: Sequence[T], indices: Iterable[int]) -> Sequence[T]:
    return Lazy(items.__getitem__, array("q", indices))


def in_chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def stored(items: Iterable[tuple[A, B]]) -> Sequence[tuple[A, B]]:
    """Write the items to a temporary file, and read them from it by memory mapping.

    Each item has two halves. Equal first halves, such as a document with many questions, are written once.
    """
    offsets, written = array("q"), {}
    try:
        with tempfile.TemporaryFile() as file:
            for shared, rest in items:
                pickled = pickle.dumps(shared)
                if (key := xxhash.xxh3_128_intdigest(pickled)) not in written:
                    written[key] = file.tell()
                    file.write(pickled)
                offsets.append(file.tell())
                pickle.dump((written[key], rest), file)
            if not offsets:
                return []
            file.flush()
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise RunError(f"The data could not be stored in {tempfile.gettempdir()}: {error}. Set TMPDIR.") from error
    reads = count(1)

    def item(offset: int) -> tuple[A, B]:
        if next(reads) % READS_BETWEEN_RELEASES == 0:
            pages.madvise(mmap.MADV_DONTNEED)
        shared_offset, rest = pickle.loads(memoryview(pages)[offset:])
        return pickle.loads(memoryview(pages)[shared_offset:]), rest

    return Lazy(item, offsets)
