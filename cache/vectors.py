"""Each file's vector, by its name and status, so that a second search neither reads the file nor asks a worker.

It lies on the machine that lists the files. Like every cache it only saves work, so all of its faults are misses.
"""

import contextlib
import sqlite3
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from blake3 import blake3

_FILE_NAME = "vectors.sqlite"
_PAGE_BYTES = 16384  # Five vectors fill one.
_CACHED_PAGES = 6000  # They hold the index of a million names.

# A name has one value for each producer, which a changed file's replaces. The checksum covers the other columns.
_SCHEMA = f"""PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;
             PRAGMA cache_size = {_CACHED_PAGES};
             CREATE TABLE IF NOT EXISTS vectors (name BLOB, producer TEXT, status TEXT, checksum INTEGER, value BLOB);
             CREATE UNIQUE INDEX IF NOT EXISTS by_name ON vectors (name, producer)"""


class VectorIndex:
    """Safe across processes, and for one thread. Once it has `max_bytes`, it keeps what it has."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._database = sqlite3.connect(":memory:")  # It has no table, so all of it misses.
        with contextlib.suppress(OSError, sqlite3.Error):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(folder / _FILE_NAME, isolation_level=None)
            self._database.executescript(f"{_SCHEMA}; PRAGMA max_page_count = {max(8, max_bytes // _PAGE_BYTES)}")

    def __len__(self) -> int:
        return next((count or 0 for (count,) in self._query("SELECT max(rowid) FROM vectors")), 0)

    def knows(self, url: str) -> bool:
        return bool(self._query("SELECT 1 FROM vectors WHERE name = ?", _name(url)))

    def get(self, urls: Sequence[str], producers: Collection[str]) -> list[tuple[str, bytes] | None]:
        """For each URL, the status that its file had and its value, from any of these producers."""
        names, found, wanted = list(map(_name, urls)), {}, {producer[:32] for producer in producers}
        places = f"SELECT rowid FROM vectors WHERE name IN ({','.join('?' * len(names))})"
        query = f"SELECT * FROM vectors WHERE rowid IN ({places}) ORDER BY rowid"  # It reads the file in sequence.
        for name, producer, status, checksum, value in self._query(query, *names):
            if producer in wanted and checksum == _checksum(name, producer, status, value):
                found[name] = status, value
        return list(map(found.get, names))

    def put(self, url: str, producer: str, status: str, value: bytes) -> None:
        key = _name(url), producer[:32], status
        self._query("REPLACE INTO vectors VALUES (?, ?, ?, ?, ?)", *key, _checksum(*key, value), value)

    def close(self) -> None:
        self._database.close()

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            return self._database.execute(query, values).fetchall()
        except sqlite3.Error:
            return []


def index_files(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_FILE_NAME}*"))


def _name(url: str) -> bytes:
    """A URL may hold a secret, so only its hash is kept."""
    return blake3(url.encode(errors="surrogatepass")).digest(16)


def _checksum(name: bytes, producer: str, status: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(f"{producer} {status}".encode(), zlib.crc32(name)))
