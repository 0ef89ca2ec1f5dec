"""Hashes of files' contents. A large file, such as a model's weights, is read once for all ranks and starts."""

import hashlib
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import xxhash

from .cache import cache_key
from .disk_cache import DiskCache

FOLDER, FOLDER_BYTES = "hashes-v1", 2**17  # About 2,700 hashes.
LARGE_BYTES = 2**23
# A file's times advance in ticks of up to 2 seconds, and a second edit within one tick would not show in them.
SETTLING_SECONDS = 3
SLOWEST_BYTES_PER_SECOND = 10**7  # A process that seems to read more slowly than this is no longer waited for.


class _State(NamedTuple):
    """What an edit or a replacement of a file changes. No program can set `changed_ns` back."""

    path: str
    size: int
    inode: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path) -> "_State":
        status = file.stat()
        return cls(str(file), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def content_hash(file: Path) -> str:
    """The XXH3-128 of a file, in hexadecimal. It is remembered unless the file has only just been written."""
    state = _State.of(file.resolve())
    if time.time() - state.changed_ns / 1e9 < SETTLING_SECONDS:
        return _read_and_hash(file)
    return _remembered(state)


@lru_cache(maxsize=4096)  # A job names the same weights several times.
def _remembered(state: _State) -> str:
    file = Path(state.path)
    if state.size < LARGE_BYTES:
        return _read_and_hash(file)
    cache, key = DiskCache(FOLDER, FOLDER_BYTES), cache_key(repr(state))
    with cache.turn(key, patience=10 + state.size / SLOWEST_BYTES_PER_SECOND):
        if known := cache.get(key):
            return known.decode()
        found = _read_and_hash(file)
        if _State.of(file) == state:
            cache.put(key, found.encode())
        return found


def _read_and_hash(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]
