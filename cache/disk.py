"""The tier that outlasts Redis's memory. Safe for several processes at once."""

import contextlib
import errno
import os
import shutil
import sqlite3
import time
from collections.abc import Iterable
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import diskcache

from ..configs.errors import SetupError
from .disk_folder import RECORD_FOLDER, DiskFolder, holds_cache
from .eviction import INDEXES, Eviction
from .schema.entry import Entry, pack, unpack
from .schema.keys import RECORD_PREFIX, Key

_FAULTS = (OSError, sqlite3.Error, diskcache.Timeout)
_RESERVE_BYTES = 256 << 20  # or a hundredth of a small disk; it is left free for outputs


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
