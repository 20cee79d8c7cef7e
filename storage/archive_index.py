"""Where each member of an archive lies. All indexes share one temporary database, so that memory stays flat."""

import posixpath
import sqlite3
import threading
import unicodedata
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count

from .members import Damaged, HardLink, Member, decode_name
from .scratch import scratch_database

_PAGE_ROWS = 250
_FIELDS = "offset, size_bytes, packed_bytes, method, crc, is_file, fault, target"
_SCHEMA = f"""CREATE TABLE members (archive, place, usual_name, name, {_FIELDS},
                  PRIMARY KEY (archive, place), UNIQUE (archive, name)) WITHOUT ROWID;
              CREATE INDEX usual_names ON members (archive, usual_name) WHERE usual_name IS NOT NULL"""

_lock = threading.Lock()
_numbers = count()
_dropped: list[int] = []  # indexes whose rows can go
_MAX_HOPS = 40  # as on Linux
# A few links to folders can multiply into billions of names, so the work has a bound that grows with the archive.
_BASE_STEPS, _STEPS_PER_ENTRY, _STEP_CHARACTERS = 100_000, 20, 256


class ArchiveIndex:
    """The members of one version of an archive.

    Where a name is repeated the last member has it, as on unpacking. An earlier `a.png` that is the archive's
    seventh entry is named `a~7.png`.
    """

    def __init__(self, members: Iterable[Member | HardLink]) -> None:
        self._number = next(_numbers)
        self.entries, self.has_links = 0, False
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
        """The member of just that name, or else the only one whose name is another spelling of it."""
        if found := self._select("name = ?", _stored(name)):
            return found[0]
        usual = _stored(_usual_spelling(name))
        found = self._select("name = ?", usual) + self._select("usual_name = ? LIMIT 2", usual, by="usual_names")
        return found[0] if len(found) == 1 else None

    def members(self) -> Iterator[Member]:
        """All members, in the archive's order."""
        for start in range(0, self.entries, _PAGE_ROWS):
            yield from self._select("place >= ? AND place < ? ORDER BY place", start, start + _PAGE_ROWS)

    def has_folder(self, folder: str) -> bool:
        return bool(self._select("name >= ? AND name < ? LIMIT 1", _stored(f"{folder}/"), _stored(f"{folder}0")))

    def members_under(self, folder: str) -> Iterator[Member]:
        """The members in a folder and below it, in the order of their names."""
        after, end = f"{folder}/", _stored(f"{folder}0")  # 0 is the character after the slash.
        while page := self._select("name > ? AND name < ? ORDER BY name LIMIT ?", _stored(after), end, _PAGE_ROWS):
            yield from page
            after = page[-1].name

    def _select(self, condition: str, *values: object, by: str = "") -> list[Member]:
        table = f"members INDEXED BY {by}" if by else "members"
        with _database() as database:
            query = f"SELECT name, {_FIELDS} FROM {table} WHERE archive = ? AND {condition}"
            rows = database.execute(query, (self._number, *values)).fetchall()
        return [Member._make(map(_loaded, row)) for row in rows]

    def _follow(self, link: HardLink) -> Member:
        target = self.find(link.target)
        if target is None:
            return Member(link.name, fault="it is a hard link to a file that the archive lacks")
        return target._replace(name=link.name)

    def _add(self, member: Member) -> None:
        if not self._insert(member, self.entries):
            earlier = self.find(member.name)
            with _database() as database:
                query = "DELETE FROM members WHERE archive = ? AND name = ? RETURNING place"
                [(place,)] = database.execute(query, (self._number, _stored(member.name))).fetchall()
            # A folder's entry holds nothing, and tar stores a file that it is given twice as a hard link to itself.
            if earlier and earlier != member and (earlier.is_file or earlier.target):
                stem, ending = posixpath.splitext(earlier.name)
                while not self._insert(earlier._replace(name=(stem := f"{stem}~{place + 1}") + ending), place):
                    pass
            self._insert(member, self.entries)
        self.entries += 1
        self.has_links |= member.target is not None

    def _insert(self, member: Member, place: int) -> bool:
        """Returns False if the member's name is taken."""
        name, *fields, fault, target = member
        usual_name = None if (usual := _usual_spelling(name)) == name else usual
        row = (self._number, place, _stored(usual_name), _stored(name), *fields, _stored(fault), _stored(target))
        with _database() as database:
            return bool(database.execute(f"INSERT OR IGNORE INTO members VALUES ({'?, ' * 11}?)", row).rowcount)


def _usual_spelling(name: str) -> str:
    """The name with composed accents and slashes. The zip format says that one which is not UTF-8 is in cp437."""
    return unicodedata.normalize("NFC", decode_name(name.encode(errors="surrogateescape"), "cp437")).replace("\\", "/")


def _stored(text: str | None) -> bytes | None:
    """SQLite's text must be UTF-8, and a name need not be."""
    return None if text is None else text.encode(errors="surrogatepass")


def _loaded(value: object) -> object:
    return value.decode(errors="surrogatepass") if isinstance(value, bytes) else value


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    with _lock:
        try:
            yield _connection()
        except sqlite3.OperationalError as error:
            raise OSError(f"its index cannot be kept in the temporary folder: {error}") from None


@cache
def _connection() -> sqlite3.Connection:
    return scratch_database(_SCHEMA)


class _TooManySteps(Exception):
    pass


def with_links_followed(index: ArchiveIndex) -> ArchiveIndex:
    """A link to a file becomes that file, and a link to a folder becomes its files, under the link's name."""
    if not index.has_links:
        return index
    try:
        return ArchiveIndex(_LinkWalk(index).members())
    except _TooManySteps:
        index.fault = "its symbolic links lead to too many names, so none is followed: pack it without links"
        return index


class _LinkWalk:
    """Follows symbolic links as a file system would after unpacking, but never out of the archive."""

    def __init__(self, index: ArchiveIndex) -> None:
        self._index, self._steps_left = index, _BASE_STEPS + _STEPS_PER_ENTRY * index.entries

    def members(self) -> Iterator[Member]:
        for member in self._index.members():
            yield from self._reached(member, member.name, ())
        if self._index.fault:
            raise Damaged(self._index.fault)

    def _reached(self, member: Member, name: str, links: tuple[str, ...]) -> Iterator[Member]:
        """What `member` stands for, where the walk has come to it as `name` through those links to folders."""
        self._step(name)
        if member.target is None:
            yield member._replace(name=name)
            return
        path, links = self._resolve(member.name), (*links, member.name)
        if path is not None and (not path or any(link.startswith(f"{path}/") for link in links)):
            return  # A link to a folder that the walk is already in would never end.
        if path is not None and (file := self._index.find(path)) and file.is_file:
            yield file._replace(name=name)
        elif path is not None and len(links) <= _MAX_HOPS and self._index.has_folder(path):
            for inner in self._index.members_under(path):
                yield from self._reached(inner, name + inner.name[len(path) :], links)
        else:
            yield Member(name, fault=f"it is a symbolic link to {member.target[:200]}, which the archive lacks")

    def _resolve(self, name: str) -> str | None:
        """The path without any link in it, or None if it leaves the archive or runs in a circle."""
        *folders, last = name.split("/")
        parts, hops = [last], 0
        while parts and hops <= _MAX_HOPS:
            part = parts.pop()
            self._step(path := "/".join([*folders, part]))
            if part == "..":
                if not folders:
                    return None
                folders.pop()
            elif part not in ("", "."):
                if (member := self._index.find(path)) and member.target is not None:
                    folders = [""] if member.target.startswith("/") else folders
                    parts += reversed(member.target.split("/"))
                    hops += 1
                else:
                    folders.append(part)
        return None if parts or folders == [""] else "/".join(folders)

    def _step(self, name: str) -> None:
        self._steps_left -= 1 + len(name) // _STEP_CHARACTERS
        if self._steps_left < 0:
            raise _TooManySteps
