"""Reads and clears a cache folder with no need for room on its disk. diskcache cannot even open one without writing."""

import contextlib
import sqlite3
from pathlib import Path
from typing import Any

from diskcache.core import DBNAME, MODE_BINARY, MODE_RAW

from .schema.entry import Entry, unpack
from .schema.keys import RECORD_PREFIX, Key, kind_and_producer

RECORD_FOLDER = "record"
_VALUE_FILES = "[0-9a-f][0-9a-f]/[0-9a-f][0-9a-f]/" + "[0-9a-f]" * 28 + ".val"
_NO_ROOM = ("SQLITE_FULL", "SQLITE_IOERR")


class DiskFolder:
    """Small values lie in the index itself, and large ones in files.

    The record bounds itself, and has a folder of its own so that it outlasts the entries that it explains.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def get(self, key: Key) -> Entry | None:
        return unpack(key, self.value(key) or b"")

    def value(self, key: Key) -> bytes | None:
        folder = self.folder_of(key)
        query = f"SELECT filename, value FROM Cache WHERE key = ? AND mode IN ({MODE_RAW}, {MODE_BINARY})"
        for filename, value in _execute(folder, query, key) if holds_cache(folder) else ():
            with contextlib.suppress(FileNotFoundError):
                return (folder / str(filename)).read_bytes() if filename else value
        return None

    def folder_of(self, key: Key) -> Path:
        return self.path / RECORD_FOLDER if key.startswith(RECORD_PREFIX) else self.path

    def sizes(self) -> list[tuple[Key, int]]:
        """Our entries, each with its size in bytes."""
        query = "SELECT key, size + coalesce(length(value), 0) FROM Cache WHERE is_ours(key)"
        return [row for folder in self._folders() for row in _execute(folder, query)]

    def clear(self) -> int:
        """Returns the bytes that it freed. The files go first, since a change to the index needs room."""
        freed_bytes = sum(size_bytes for _, size_bytes in self.sizes())
        for folder in self._folders():
            foreign = {name for (name,) in _execute(folder, "SELECT filename FROM Cache WHERE NOT is_ours(key)")}
            for file in list(folder.glob(_VALUE_FILES)):  # The index does not list one that a full disk cut short.
                if str(file.relative_to(folder)) not in foreign:
                    file.unlink(missing_ok=True)
                    with contextlib.suppress(OSError):
                        file.parent.rmdir()
                        file.parent.parent.rmdir()
            try:
                _execute(folder, "DELETE FROM Cache WHERE is_ours(key)")
            except sqlite3.OperationalError as error:
                if foreign or not error.sqlite_errorname.startswith(_NO_ROOM):
                    raise
                for ending in ("-wal", "-shm", ""):
                    (folder / f"{DBNAME}{ending}").unlink(missing_ok=True)
        return freed_bytes

    def _folders(self) -> list[Path]:
        return list(filter(holds_cache, [self.path, self.path / RECORD_FOLDER]))


def holds_cache(folder: Path) -> bool:
    """An empty index is all that a first use leaves on a full disk."""
    index = folder / str(DBNAME)
    return index.is_file() and index.stat().st_size > 0


def _execute(folder: Path, query: str, *parameters: object, locking: str = "NORMAL") -> list[Any]:
    """Processes share an index through a further file. Without room for that file, they take turns."""
    try:
        with contextlib.closing(sqlite3.connect(folder / DBNAME, isolation_level=None)) as index:
            index.create_function("is_ours", 1, lambda key: isinstance(key, str) and bool(kind_and_producer(key)))
            index.execute(f"PRAGMA locking_mode = {locking}")
            return index.execute(query, parameters).fetchall()
    except sqlite3.OperationalError as error:
        if str(error) == "no such table: Cache":  # The disk filled while the index was being made.
            return []
        if locking == "NORMAL" and error.sqlite_errorname.startswith(_NO_ROOM):
            return _execute(folder, query, *parameters, locking="EXCLUSIVE")
        raise
