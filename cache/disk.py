"""The tier that outlasts Redis's memory. Safe for several processes at once.

Under LRU, a pass over more than the cache holds drops each entry just before the next pass needs it. So an entry is
tagged with the last run that used it. The earliest run's entries go first, and of one run's entries the newest. A run
thus takes all the room that earlier runs had, and then keeps its beginning for the next pass.
"""

import contextlib
import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import diskcache
from cachetools import FIFOCache

from ..configs.errors import SetupError
from .disk_folder import RECORD_FOLDER, DiskFolder, holds_cache
from .schema.entry import Entry, pack, unpack
from .schema.keys import RECORD_PREFIX, Key

_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)
_RESERVE_BYTES = 256 << 20  # or a hundredth of a small disk; it is left free for outputs
INDEXES = (
    "CREATE INDEX IF NOT EXISTS Cache_run ON Cache (tag, rowid DESC)",
    "CREATE INDEX IF NOT EXISTS Cache_access_time ON Cache (access_time)",
)
_PAUSE_S = 60  # that ends a run in a process that lives on, such as a server
_REMEMBERED_KEYS = 20_000
_VICTIMS = 10  # at most, for one new entry
_FEWEST_SPARED, _MOST_SPARED = 20, 4096  # A photo takes up to 18 entries.

Sql = Callable[..., sqlite3.Cursor]


class _BytesOnly(diskcache.Disk):  # type: ignore[misc]
    def fetch(self, mode: int, filename: str | None, value: Any, read: bool) -> Any:
        return b"" if mode == diskcache.core.MODE_PICKLE else super().fetch(mode, filename, value, read)


class _Cache(diskcache.Cache):  # type: ignore[misc]
    """Opening writes, so on a full disk it fails, and the tier tries it again at each use."""

    def __init__(self, folder: Path, indexes: Iterable[str]) -> None:
        try:
            super().__init__(folder, timeout=5, disk=_BytesOnly, eviction_policy="none")
            for index in indexes:
                self._sql_retry(index)
        except _FAULTS:
            self.close()  # Its lock would keep out the reader that needs no room.
            raise


class DiskTier(DiskFolder):
    """Evicts past `max_bytes`. A full or failing disk is a counted error, and what it holds is still read."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        super().__init__(Path(folder))
        self.errors, self._max_bytes, self._eviction = 0, max_bytes, Eviction()
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, "it cannot be written")
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError(f"cannot use the cache folder {folder}: {error.strerror}") from None

    def get(self, key: Key) -> Entry | None:
        if (entry := self.peek(key)) and not key.startswith(RECORD_PREFIX):
            with contextlib.suppress(*_FAULTS):
                self._eviction.note_hit(self._cache._sql, key, time.time())
        return entry

    def peek(self, key: Key) -> Entry | None:
        """Unlike `get`, it does not count as a use."""
        with contextlib.suppress(*_FAULTS):
            if (value := self._read(key)) is None:
                return None
            if isinstance(value, bytes) and (entry := unpack(key, value)):
                return entry
        self.errors += 1
        return None

    def put(self, key: Key, entry: Entry, replace: bool = True) -> None:
        try:
            if not replace and key in self._cache_of(key):
                return
            value, disk = pack(key, entry), shutil.disk_usage(self.path)
            if disk.free - len(value) < min(_RESERVE_BYTES, disk.total // 100):
                self.errors += 1
            elif key.startswith(RECORD_PREFIX):
                self._record.set(key, value)
            else:
                self._store(key, value)
        except _FAULTS:
            self.errors += 1

    def delete(self, keys: Iterable[Key]) -> None:
        for key in keys:
            self._cache_of(key).delete(key)

    def _store(self, key: Key, value: bytes) -> None:
        cache, now_s = self._cache, time.time()
        was_absent = key not in cache
        cache.set(key, value, tag=self._eviction.run(cache._sql, now_s))
        earlier_s = self._eviction.note_stored(key, now_s)
        if cache.volume() > self._max_bytes:
            victims = self._eviction.victims(cache._sql, len(cache), earlier_s if was_absent else None)
            self.delete(takewhile(lambda _: cache.volume() > self._max_bytes, victims))

    def _read(self, key: Key) -> object:
        if not holds_cache(self.folder_of(key)):
            return None
        try:
            return self._cache_of(key).get(key)
        except _FAULTS:
            return self.value(key)

    def _cache_of(self, key: Key) -> Any:
        return self._record if key.startswith(RECORD_PREFIX) else self._cache

    @cached_property
    def _cache(self) -> Any:
        return _Cache(self.path, INDEXES)

    @cached_property
    def _record(self) -> Any:
        return _Cache(self.path / RECORD_FOLDER, ())


class Eviction:
    """The policy has no clock of its own, and works on the table that diskcache keeps."""

    def __init__(self) -> None:
        self._began_s = self._used_s = 0.0
        self._stored_s: FIFOCache[Key, float] = FIFOCache(_REMEMBERED_KEYS)

    def run(self, sql: Sql, now_s: float) -> float:
        """The current run's tag, which is when it began. Processes that work side by side share the latest."""
        if now_s - self._used_s > _PAUSE_S:
            self._began_s = now_s
        self._used_s = now_s
        [(latest_s,)] = sql("SELECT max(tag) FROM Cache WHERE tag < ''")  # Numbers sort before other programs' tags.
        return max(self._began_s, float(latest_s or 0))

    def note_hit(self, sql: Sql, key: Key, now_s: float) -> None:
        sql("UPDATE Cache SET tag = ?, access_time = ? WHERE key = ?", (self.run(sql, now_s), now_s, key))

    def note_stored(self, key: Key, now_s: float) -> float | None:
        """Returns when this process last stored the same entry."""
        earlier_s, self._stored_s[key] = self._stored_s.pop(key, None), now_s
        return earlier_s

    def victims(self, sql: Sql, count: int, earlier_s: float | None) -> list[Key]:
        """The entries that should make room for a new one, in order.

        If the new one was here before, what has lain unused ever since goes first, so that even a run that never
        pauses comes to hold what it now repeats. The newest tenth is spared, since requests in progress need it.
        """
        query = "SELECT key FROM Cache WHERE access_time < ? ORDER BY access_time LIMIT ?"
        unused = sql(query, (earlier_s, _VICTIMS)).fetchall() if earlier_s else []
        spared = min(max(count // 10, _FEWEST_SPARED), _MOST_SPARED, count - 1)
        query = """SELECT key FROM Cache INDEXED BY Cache_run
                   WHERE rowid <= (SELECT rowid FROM Cache ORDER BY rowid DESC LIMIT 1 OFFSET ?)
                   ORDER BY tag, rowid DESC LIMIT ?"""
        oldest = "SELECT key FROM Cache ORDER BY rowid LIMIT ?"  # for a cache so small that it can spare none
        return [key for (key,) in [*unused, *sql(query, (spared, _VICTIMS)), *sql(oldest, (_VICTIMS,))]]
