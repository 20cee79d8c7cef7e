"""A job's rows as they were first read. They lie on disk, so millions take no memory and no later edit reaches them."""

import json
import pickle
import weakref
from collections.abc import Iterable, Iterator

from ..storage.scratch import scratch_database, scratch_errors
from .rows import Row

_SCHEMA = """CREATE TABLE rows (number INTEGER PRIMARY KEY, id TEXT, file INTEGER, page INTEGER, name TEXT, row BLOB);
             CREATE UNIQUE INDEX by_name ON rows (name) WHERE name IS NOT NULL"""


class RowStore:
    """Only this process can open its file, which is why it may hold pickles."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self._database, self._size = scratch_database(_SCHEMA), 0
        weakref.finalize(self, self._database.close)
        self.extend(rows)

    def extend(self, rows: Iterable[Row], distinct: bool = False) -> None:
        """With `distinct`, a name that comes again is the same row, and is left out."""
        entries = (
            (json.dumps(it.id), hash(it.file_url), it.page or 0, it.name if distinct else None, pickle.dumps(tuple(it)))
            for it in rows
        )
        with scratch_errors("the rows"):
            insert = "INSERT OR IGNORE INTO rows VALUES (NULL, ?, ?, ?, ?, ?)"
            self._size += self._database.executemany(insert, entries).rowcount

    def index(self) -> Iterator[tuple[str, int, int]]:
        """Each row's id as JSON, a hash of its file's URL, and its page. That is far quicker than the rows are."""
        yield from self._database.execute("SELECT id, file, page FROM rows ORDER BY number")

    def __getitem__(self, place: int) -> Row:
        [(row,)] = self._database.execute("SELECT row FROM rows WHERE number = ?", (place + 1,))
        return Row._make(pickle.loads(row))

    def __iter__(self) -> Iterator[Row]:
        for (row,) in self._database.execute("SELECT row FROM rows ORDER BY number"):
            yield Row._make(pickle.loads(row))

    def __len__(self) -> int:
        return self._size
