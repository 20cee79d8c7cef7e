"""The tier that outlasts Redis's memory. Safe for several processes at once."""

import contextlib
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import diskcache

from ..configs.errors import SetupError
from .entry import Entry, pack, unpack
from .keys import Key, kind_and_producer

_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        return b"" if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, filename, value, read)


class DiskTier:
    """Drops the least recently used entries past `max_bytes`. A full or failing disk is a counted miss."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.errors = 0
        try:
            self._cache = diskcache.Cache(
                folder, timeout=5, disk=_BytesOnly, size_limit=int(max_bytes), eviction_policy="least-recently-used"
            )
        except _FAULTS as error:
            raise SetupError(f"cannot use the cache folder {folder}: {error}") from None

    def get(self, key: Key) -> Entry | None:
        try:
            if (value := self._cache.get(key)) is None:
                return None
            if isinstance(value, bytes) and (entry := unpack(key, value)):
                return entry
        except _FAULTS:
            pass
        self.errors += 1
        return None

    def put(self, key: Key, entry: Entry, replace: bool = True) -> None:
        try:
            if replace or key not in self._cache:
                self._cache.set(key, pack(key, entry))
        except _FAULTS:
            self.errors += 1

    def sizes(self) -> list[tuple[Key, int]]:
        """Of our entries, in bytes. Small values lie in the index itself, and large ones in files."""
        with contextlib.closing(sqlite3.connect(Path(self._cache.directory, diskcache.core.DBNAME))) as index:
            rows = index.execute("SELECT key, size + coalesce(length(value), 0) FROM Cache")
            return [(key, size) for key, size in rows if isinstance(key, str) and kind_and_producer(key)]

    def delete(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._cache.delete(key, retry=True)


def holds_cache(folder: Path) -> bool:
    return (folder / str(diskcache.core.DBNAME)).is_file()
