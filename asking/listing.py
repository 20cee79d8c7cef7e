"""A run's files, members and pages: found once, and kept on disk so that millions take no memory."""

import copy
import sqlite3
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Self

from ..configs.errors import SetupError
from .items import Item


class Listing:
    """In the order in which they were added. A name that comes again is the same item, and is left out."""

    def __init__(self, items: Iterable[Item] = ()) -> None:
        self._index = sqlite3.connect("", check_same_thread=False)  # an unnamed temporary file
        self._owner = self._index.cursor()  # Views share it, so the file lasts as long as any of them.
        weakref.finalize(self._owner, self._index.close)
        self._index.execute("CREATE TABLE items (name TEXT UNIQUE, url TEXT, kind TEXT, page INTEGER, fault TEXT)")
        rows = ((item.name, item.url, item.kind, item.page, item.fault) for item in items)
        try:
            self._index.executemany("INSERT OR IGNORE INTO items VALUES (?, ?, ?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise SetupError(f"cannot keep the list of files in the temporary folder: {error}") from None
        self._counts = Counter[str](dict(self._index.execute("SELECT kind, count(*) FROM items GROUP BY kind")))

    def __iter__(self) -> Iterator[Item]:
        for name, url, kind, page, fault in self._index.execute("SELECT * FROM items ORDER BY rowid"):
            if kind in self._counts:
                yield Item(name, name, url, kind, fault=fault, page=page)

    def __len__(self) -> int:
        return self._counts.total()

    def of_kinds(self, kinds: Collection[str]) -> Self:
        view = copy.copy(self)
        view._counts = Counter({kind: count for kind, count in self._counts.items() if kind in kinds})
        return view
