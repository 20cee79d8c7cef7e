"""Where each member of an archive lies. All indexes share one temporary database, so that memory stays flat."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count

from .members import Damaged, HardLink, Member

_PAGE_ROWS = 1000
_FIELDS = "offset, size_bytes, packed_bytes, method, crc, is_file, fault"

_lock = threading.Lock()
_numbers = count()
_dropped: list[int] = []  # indexes whose rows can go


class ArchiveIndex:
    """Of one version of an archive. Where a name is repeated the last member counts, as it does on unpacking."""

    def __init__(self, members: Iterable[Member | HardLink]) -> None:
        self._number = next(_numbers)
        self.entries = 0
        self.fault: str | None = None  # why there may be members that it lacks
        weakref.finalize(self, _dropped.append, self._number)  # which may run anywhere, and so must take no lock
        with _database() as database:
            while _dropped:
                database.execute("DELETE FROM members WHERE archive = ?", (_dropped.pop(),))
        try:
            for member in members:
                self._add(self._follow(member) if isinstance(member, HardLink) else member)
        except Damaged as error:
            self.fault = str(error)

    def find(self, name: str) -> Member | None:
        with _database() as database:
            query = f"SELECT {_FIELDS} FROM members WHERE archive = ? AND name = ?"
            row = database.execute(query, (self._number, _stored(name))).fetchone()
        return Member(name, *row) if row else None

    def file_names(self) -> Iterator[str]:
        query = "SELECT name FROM members WHERE archive = ? AND place >= ? AND place < ? AND is_file ORDER BY place"
        for start in range(0, self.entries, _PAGE_ROWS):
            with _database() as database:
                rows = database.execute(query, (self._number, start, start + _PAGE_ROWS)).fetchall()
            yield from (name.decode(errors="surrogatepass") for (name,) in rows)

    def _follow(self, link: HardLink) -> Member:
        target = self.find(link.target)
        if target is None:
            return Member(link.name, fault="it is a hard link to a file that the archive lacks")
        return target._replace(name=link.name)

    def _add(self, member: Member) -> None:
        with _database() as database:
            row = (self._number, self.entries, _stored(member.name), *member[1:])
            database.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        self.entries += 1


def _stored(name: str) -> bytes:
    return name.encode(errors="surrogatepass")  # a name need not be UTF-8, and SQLite's text must


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    with _lock:
        try:
            yield _connection()
        except sqlite3.OperationalError as error:
            raise OSError(f"its index cannot be kept in the temporary folder: {error}") from None


@cache
def _connection() -> sqlite3.Connection:
    # Without a name, SQLite makes a file that is gone when the process ends, however it ends.
    connection = sqlite3.connect("", check_same_thread=False, isolation_level=None)
    connection.execute(
        f"CREATE TABLE members (archive, place, name, {_FIELDS}, PRIMARY KEY (archive, place), UNIQUE (archive, name))"
        " WITHOUT ROWID"
    )
    return connection
