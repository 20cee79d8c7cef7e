"""The tier that outlasts Redis's memory. Safe for several processes at once."""

import contextlib
import sqlite3
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import diskcache

from ..configs.errors import SetupError
from .entry import Entry, pack, unpack
from .keys import RECORD_PREFIX, Key, kind_and_producer

_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)
_RECORD_FOLDER = "record"


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        return b"" if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, filename, value, read)


class DiskTier:
    """Drops the least recently used entries past `max_bytes`. A full or failing disk is a counted miss.

    The record bounds itself, and has a folder of its own so that it outlasts the entries that it explains.
    """

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.errors, self._record_folder = 0, Path(folder, _RECORD_FOLDER)
        try:
            self._cache = diskcache.Cache(
                folder, timeout=5, disk=_BytesOnly, size_limit=int(max_bytes), eviction_policy="least-recently-used"
            )
        except _FAULTS as error:
            raise SetupError(f"cannot use the cache folder {folder}: {error}") from None

    def get(self, key: Key) -> Entry | None:
        try:
            if key.startswith(RECORD_PREFIX) and not holds_cache(self._record_folder):
                return None
            if (value := self._cache_of(key).get(key)) is None:
                return None
            if isinstance(value, bytes) and (entry := unpack(key, value)):
                return entry
        except _FAULTS:
            pass
        self.errors += 1
        return None

    def put(self, key: Key, entry: Entry, replace: bool = True) -> None:
        try:
            if replace or key not in self._cache_of(key):
                self._cache_of(key).set(key, pack(key, entry))
        except _FAULTS:
            self.errors += 1

    def sizes(self) -> list[tuple[Key, int]]:
        """Of our entries, in bytes. Small values lie in the index itself, and large ones in files."""
        sizes = []
        for folder in filter(holds_cache, [Path(self._cache.directory), self._record_folder]):
            with contextlib.closing(sqlite3.connect(folder / diskcache.core.DBNAME)) as index:
                rows = index.execute("SELECT key, size + coalesce(length(value), 0) FROM Cache")
                sizes += [(key, size) for key, size in rows if isinstance(key, str) and kind_and_producer(key)]
        return sizes

    def delete(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._cache_of(key).delete(key, retry=True)

    def _cache_of(self, key: Key) -> Any:
        return self._record if key.startswith(RECORD_PREFIX) else self._cache

    @cached_property
    def _record(self) -> Any:
        return diskcache.Cache(self._record_folder, timeout=5, disk=_BytesOnly, eviction_policy="none")


def holds_cache(folder: Path) -> bool:
    return (folder / str(diskcache.core.DBNAME)).is_file()
