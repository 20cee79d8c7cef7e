"""Which row gets a name in an export, where a manifest repeats one. Kept on disk, so millions take no memory."""

from collections.abc import Iterable, Iterator

from ...cache.schema.keys import canonical, digest
from ...storage.scratch import scratch_database
from ..rows import Row, printable

_SCHEMA = "CREATE TABLE names (name TEXT PRIMARY KEY, place INTEGER, medium TEXT) WITHOUT ROWID"
_SUFFIXES = ("deepstack", "image_grid_thw", "video_grid_thw", "second_per_grid_ts", "timestamps")


class ExportNames:
    """The last row with a name has it. An earlier one is left out if its medium is the same, and else fails."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows, self._index = rows, scratch_database(_SCHEMA)
        entries = ((printable(row.name), place, _medium(row)) for place, row in enumerate(rows))
        self._index.executemany("REPLACE INTO names VALUES (?, ?, ?)", entries)
        [(self.names, self.name_bytes)] = self._index.execute("SELECT count(*), sum(length(name)) FROM names")

    def __iter__(self) -> Iterator[Row]:
        for place, row in enumerate(self._rows):
            row = row._replace(name=printable(row.name))
            stem, _, suffix = row.name.rpartition(":")
            owner = self._owner(row.name)
            if not owner or owner[1] != _medium(row):
                yield row._replace(url="", fault="a later row gives this name to another medium")
            elif row.name == "__metadata__" or (suffix in _SUFFIXES and self._owner(stem)):
                yield row._replace(url="", fault="an export needs this name for itself")
            elif owner[0] == place:
                yield row

    def __len__(self) -> int:
        """It takes a pass over the rows."""
        return sum(1 for _ in self)

    def close(self) -> None:
        self._index.close()

    def _owner(self, name: str) -> tuple[int, str] | None:
        return next(self._index.execute("SELECT place, medium FROM names WHERE name = ?", (name,)), None)


def _medium(row: Row) -> str:
    return digest(canonical(row.url))[:32]
