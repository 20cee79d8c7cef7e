"""A job's rows as they were first read. They lie on disk, so millions take no memory and no later edit reaches them."""

import pickle
import weakref
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii as as_json

from ..storage.content import Content, content_of
from ..storage.scratch import scratch_database, scratch_errors
from .rows import Row

_SCHEMA = """CREATE TABLE rows (number INTEGER PRIMARY KEY, id TEXT, file INTEGER, page INTEGER, name TEXT, row BLOB,
                                document TEXT);
             CREATE TABLE documents (checksum TEXT PRIMARY KEY, data BLOB);  -- that pages hold, each once
             CREATE UNIQUE INDEX by_name ON rows (name) WHERE name IS NOT NULL"""


class RowStore:
    """Only this process can open its file, which is why it may hold pickles."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._database, self._size = scratch_database(_SCHEMA), 0
        self._document: Content | None = None  # the latest, since its pages come together
        weakref.finalize(self, self._database.close)
        self.extend(rows)

    def extend(self, rows: Iterable[Row], distinct: bool = False) -> None:
        """With `distinct`, a name that comes again is the same row, and is left out."""
        entries = (self._entry(row, distinct) for row in rows)
        with scratch_errors("the rows"):
            insert = "INSERT OR IGNORE INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?)"
            self._size += self._database.executemany(insert, entries).rowcount

    def index(self) -> Iterator[tuple[str, int, int]]:
        """Each row's id as JSON, a hash of its file's URL, and its page. That is far quicker than the rows are."""
        yield from self._database.execute("SELECT id, file, page FROM rows ORDER BY number")

    def __getitem__(self, place: int) -> Row:
        [stored] = self._database.execute("SELECT row, document FROM rows WHERE number = ?", (place + 1,))
        return self._row(*stored)

    def __iter__(self) -> Iterator[Row]:
        for stored in self._database.execute("SELECT row, document FROM rows ORDER BY number"):
            yield self._row(*stored)

    def __len__(self) -> int:
        return self._size

    def _entry(self, row: Row, distinct: bool) -> tuple[object, ...]:
        if document := row.content if row.page else None:
            if document is not self._document:
                self._database.execute("REPLACE INTO documents VALUES (?, ?)", (document.checksum, document.data))
            row, self._document = row._replace(content=None), document
        place = as_json(row.id), hash(row.file_url), row.page or 0, row.name if distinct else None
        return *place, pickle.dumps(tuple(row)), document and document.checksum

    def _row(self, pickled: bytes, checksum: str | None) -> Row:
        row = Row._make(pickle.loads(pickled))
        if checksum and not (self._document and self._document.checksum == checksum):
            [(data,)] = self._database.execute("SELECT data FROM documents WHERE checksum = ?", (checksum,))
            self._document = content_of(data, checksum)
        return row._replace(content=self._document) if checksum else row
