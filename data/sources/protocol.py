"""What a source is to the rest of the flow."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ...storage.access import Access
from ..cells import Cells, Columns
from ..rows import Row


class Listing(NamedTuple):
    """What all of a job's sources are opened with."""

    whole_names: bool  # whether a row's name begins with its source
    encoding: str | None  # of texts that are not in UTF-8
    scratch: Path  # a folder for copies
    access: Access


class TablePlace(NamedTuple):
    """A manifest that a source has come upon."""

    name: str
    parts: Sequence[str]  # paths or URLs: only `name`, unless the table is a folder of Parquet files
    base: Path | str | None = None  # of its relative paths, unless that is where it lies


class Source(Protocol):
    base: Path | str  # the folder or prefix that its rows' names are relative to
    tables: list[TablePlace]  # Both are known once it has been iterated.

    def __iter__(self) -> Iterator[Row]:
        """Its files and members, once. A document is one row here, whatever its pages."""


class TableFile(NamedTuple):
    """What the reader of a manifest's format is given."""

    name: str
    parts: dict[str, Path]  # on this machine, by their names
    media_column: str | None  # that the user has named
    names_media: Callable[[str], bool]  # whether a cell could stand in that column
    encoding: str | None
    scratch: Path  # a folder of its own

    @property
    def path(self) -> Path:
        return next(iter(self.parts.values()))


class Table(Protocol):
    columns: Columns
    count: int

    def rows(self) -> Iterator[tuple[str, Cells]]:
        """Each with where it stands, as in "line 7"."""
