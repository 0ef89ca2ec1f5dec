"""Results that outlive a run, so that none is paid for twice."""

import os
import sqlite3
from pathlib import Path
from typing import Any

import orjson
import xxhash
from filelock import FileLock

from ..errors import RunError

FORMAT_VERSION = 1


def cache_key(*parts: Any) -> str:
    """Hash the parts. Stored replies are found by this hash, so any change to it would have users pay again."""
    return xxhash.xxh3_128_hexdigest(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))


def cache_folder() -> Path:
    return Path(os.environ.get("PREFLOOP_CACHE") or "~/.cache/prefloop").expanduser()


class ReplyCache:
    """JSON values by key, in an SQLite file that the jobs of one machine share. A value survives SIGKILL once put."""

    def __init__(self, enabled: bool = True) -> None:
        # SQLite cannot share a file between machines, so each further node of a job has its own.
        node = os.environ.get("GROUP_RANK") or os.environ.get("CROSS_RANK") or "0"
        name = f"replies-v{FORMAT_VERSION}{'' if node == '0' else f'.node{node}'}.sqlite"
        self._path = cache_folder() / name if enabled else None
        self._connection: sqlite3.Connection | None = None

    def get(self, key: str) -> Any:
        rows = self._execute("SELECT value FROM replies WHERE key = ?", key)
        return orjson.loads(rows[0][0]) if rows else None

    def put(self, key: str, value: Any) -> None:
        self._execute("INSERT OR IGNORE INTO replies VALUES (?, ?)", key, orjson.dumps(value).decode())

    def replace(self, key: str, value: Any) -> None:
        self._execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", key, orjson.dumps(value).decode())

    def is_empty(self) -> bool:
        return not self._execute("SELECT 1 FROM replies LIMIT 1")

    def delete(self, key: str) -> None:
        self._execute("DELETE FROM replies WHERE key = ?", key)

    def _execute(self, statement: str, *values: str) -> list[Any]:
        if self._path is None:
            return []
        try:
            self._connection = self._connection or _connect(self._path)
            return self._connection.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            raise RunError(f"{self._path} cannot be used: {error}. Set PREFLOOP_CACHE to another folder.") from error


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    # SQLite does not wait for another process that is switching the journal, as ranks that start together would be.
    with FileLock(path.with_suffix(".lock")):
        connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 10000;"
            "CREATE TABLE IF NOT EXISTS replies (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID"
        )
    return connection
