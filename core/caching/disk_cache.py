"""A folder of results that can be computed again, with a limit on its size. Losing one only costs time."""

import logging
import os
import shutil
import tempfile
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from ..context import changed_context, current_context
from .cache import cache_folder

log = logging.getLogger(__name__)

CHECKSUM_BYTES = 16
LEAST_FREE_BYTES = 2**30  # A disk with less room than this is left to the run's own files.
MOST_FILES = 50_000
PRUNINGS_PER_LIMIT = 32  # The folder is pruned each time that a process has written this part of its limit.


def read_only(enabled: bool = True) -> AbstractContextManager[None]:
    """Within this block, such as a dry run, caches are read and nothing is written to them."""
    return changed_context(read_only_caches=enabled or _is_read_only())


def _is_read_only() -> bool:
    return current_context().read_only_caches


class DiskCache:
    """Bytes by key, one file each, in a subfolder of the cache. The least recently used files make room for new ones.

    A file is the checksum of its key and value, and then the value. It takes its name only when it is whole, so
    processes share the folder without locks. No fault of the disk is raised: a value is then simply not known.
    """

    def __init__(self, name: str, limit: int) -> None:
        """Use the subfolder `name`, which holds the format's version, for at most `limit` bytes."""
        self._folder, self._limit = cache_folder() / name, limit
        self._bytes_until_pruning = 0
        self._has_failed = False

    def get(self, key: str) -> bytes | None:
        try:
            content = (self._folder / key).read_bytes()
        except OSError:
            return None
        value = content[CHECKSUM_BYTES:]
        if content[:CHECKSUM_BYTES] != _checksum(key, value):
            log.info("%s is damaged, so it is computed again.", self._folder / key)
            return None
        if not _is_read_only():
            with suppress(OSError):
                os.utime(self._folder / key)  # Marks it as recently used.
        return value

    def put(self, key: str, value: bytes) -> None:
        if _is_read_only() or self._has_failed:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._write(key, value)
            self._bytes_until_pruning -= len(value)
            if self._bytes_until_pruning <= 0:
                self._bytes_until_pruning = self._limit // PRUNINGS_PER_LIMIT
                self._prune()
        except OSError as error:
            self._has_failed = True
            log.warning(
                "Nothing is kept in %s for the next start: %s. PREFLOOP_CACHE names another folder.",
                self._folder,
                error.strerror or error,
            )

    @contextmanager
    def turn(self, key: str, patience: float) -> Generator[None]:
        """Wait for any other process that is computing this key, for at most `patience` seconds."""
        with ExitStack() as held:
            if not _is_read_only():
                with suppress(OSError, NotImplementedError):  # Without a lock, the work may just be done twice.
                    self._folder.mkdir(parents=True, exist_ok=True)
                    held.enter_context(FileLock(self._folder / f"{key}.lock").acquire(timeout=patience))
            yield

    def _write(self, key: str, value: bytes) -> None:
        # Some network file systems report a size of zero.
        if (disk := shutil.disk_usage(self._folder)).total and disk.free < LEAST_FREE_BYTES:
            raise OSError("its disk is nearly full")
        handle, partial = tempfile.mkstemp(".partial", dir=self._folder)  # Only its owner can read it.
        try:
            with os.fdopen(handle, "wb") as stream:
                stream.write(_checksum(key, value) + value)
            Path(partial).replace(self._folder / key)
        finally:
            Path(partial).unlink(missing_ok=True)

    def _prune(self) -> None:
        """Keep the most recently used files that fit the limit. What killed writers have left ages out likewise."""
        files = []
        for file in self._folder.iterdir():
            with suppress(OSError):  # Another process may be pruning too.
                status = file.stat()
                files.append((status.st_mtime_ns, status.st_size, file))
        total = 0
        for count, (_, size, file) in enumerate(sorted(files, reverse=True), 1):
            total += size
            if total > self._limit or count > MOST_FILES:
                with suppress(OSError):
                    file.unlink()


def _checksum(key: str, value: bytes) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(value)
    return checksum.digest()
