"""Which item gets a name in an export, where a manifest's rows repeat one. Kept on disk, so millions take no memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..cache.keys import canonical, digest
from .items import Item
from .references import printable

_SUFFIXES = ("deepstack", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "timestamps")


class ExportNames:
    """The last row with a name has it. An earlier one is left out if its medium is the same, and else fails."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._index = items, sqlite3.connect("")  # an unnamed temporary file
        self._index.execute("CREATE TABLE names (name TEXT PRIMARY KEY, place INTEGER, medium TEXT) WITHOUT ROWID")
        rows = ((printable(item.name), place, _medium(item)) for place, item in enumerate(items))
        self._index.executemany("REPLACE INTO names VALUES (?, ?, ?)", rows)
        [(self.names, self.name_bytes)] = self._index.execute("SELECT count(*), sum(length(name)) FROM names")

    def __iter__(self) -> Iterator[Item]:
        for place, item in enumerate(self._items):
            item = replace(item, name=printable(item.name))
            stem, _, suffix = item.name.rpartition(":")
            owner = self._owner(item.name)
            if not owner or owner[1] != _medium(item):
                yield replace(item, fault="a later row gives this name to another medium")
            elif item.name == "__metadata__" or (suffix in _SUFFIXES and self._owner(stem)):
                yield replace(item, fault="an export needs this name for itself")
            elif owner[0] == place:
                yield item

    def __len__(self) -> int:
        """It takes a pass over the items."""
        return sum(1 for _ in self)

    def close(self) -> None:
        self._index.close()

    def _owner(self, name: str) -> tuple[int, str] | None:
        return next(self._index.execute("SELECT place, medium FROM names WHERE name = ?", (name,)), None)


def _medium(item: Item) -> str:
    return digest(canonical(item.url))[:32]
