"""A table with one row an item, and one column that holds or names its media."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from ..cache.keys import digest
from ..configs.errors import SetupError
from ..media import buckets
from ..media.addresses import is_bucket
from ..media.reader import is_local, media_name
from ..models.layout import Kind
from ..pipeline.batch_buckets import beside
from .cells import Columns, Row, as_text, find_column, listed
from .delimited import read_delimited
from .endings import MEDIA_ENDINGS, SOURCE_ENDINGS, WORKBOOK_ENDINGS, kind_by_name
from .items import Item
from .json_lines import JsonLinesFile
from .references import Reference, ending_of, existing_path
from .text_files import in_utf8
from .workbook import read_workbook

_SAMPLED_ROWS = 100
_ONE_A_ROW = "a row takes one picture: give each its own row"
_ID_BYTES = 32  # Bytes no longer than this are an id or a hash.
_MATROSKA = b"\x1a\x45\xdf\xa3"
_STILL_BRANDS = (b"avi", b"hei", b"hev", b"mif", b"msf")  # AVIF and HEIF come in MP4's container


class _TableFile(Protocol):
    columns: Columns
    count: int

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Each with where it stands, as in "line 7"."""


class Manifest:
    """Holds no rows: each pass reads the file again."""

    def __init__(self, name: str, parts: Sequence[str], media_column: str | None, encoding: str | None) -> None:
        """`name` is a path or a bucket's URL. `parts` has only that, unless it is a folder of Parquet files."""
        self.name, self._encoding, self._folder = name, encoding, Path(name).absolute().parent
        self.parts = {part: self._download(part, number) for number, part in enumerate(parts)}
        self._file = self._open(media_column)
        self.columns, self.count = self._file.columns, self._file.count
        if not self.count:
            raise SetupError(f"{name} has no rows")
        # Pictures come first, so that a column of data sheets beside one of photos leaves no doubt.
        fitting = self._fitting(self._is_media) or self._fitting(self._names_any_item)
        if lists := self._lists(media_column, fitting):
            raise SetupError(f"{name}: the cells of {listed(lists)} hold lists, but {_ONE_A_ROW}")
        self.media_column = self._choose(media_column, fitting)
        self.holds_bytes = any(
            isinstance(medium, bytes) for column, medium in self._sample() if column == self.media_column
        )

    def __iter__(self) -> Iterator[Item]:
        return (self._item(place, row) for place, row in self._file.rows())

    @cached_property
    def _scratch(self) -> Path:
        folder = tempfile.mkdtemp()
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return Path(folder)

    def _download(self, part: str, number: int) -> Path:
        if not is_bucket(part):
            return Path(part)
        buckets.download(part, path := self._scratch / f"part-{number}{ending_of(part)}")
        return path

    def _sample(self) -> Iterator[tuple[str, str | bytes]]:
        """The cells of the first rows that hold anything, each with its column."""
        for _, row in islice(self._file.rows(), _SAMPLED_ROWS):
            yield from ((column, medium) for column, cell in row.items() if (medium := _medium(cell)))

    def _fitting(self, fits: Callable[[str], bool]) -> list[str]:
        votes = dict.fromkeys(self.columns, 0)
        for column, medium in self._sample():
            votes[column] += 1 if (len(medium) > _ID_BYTES if isinstance(medium, bytes) else fits(medium)) else -1
        return [column for column, lead in votes.items() if lead > 0]

    def _lists(self, named: str | None, fitting: list[str]) -> list[str]:
        """The columns that would be the media column, but for holding a list in each of the first rows."""
        cells = [cell for _, row in islice(self._file.rows(), _SAMPLED_ROWS) for cell in row.items() if cell[1]]
        single = {column for column, cell in cells if not isinstance(cell, list)}
        firsts = {column: _medium(cell[0]) for column, cell in cells if column not in single}
        if named is not None:
            return [column for column in firsts if column == find_column(named, self.columns)]
        lists = (column for column, first in firsts.items() if isinstance(first, bytes) or self._names_any_item(first))
        return [] if fitting else list(lists)

    def _open(self, media_column: str | None) -> _TableFile:
        path, *_ = self.parts.values()
        if (ending := path.suffix.lower()) == ".parquet":
            from .parquet import ParquetTable

            return ParquetTable(self.name, self.parts)
        if ending in WORKBOOK_ENDINGS:
            return read_workbook(path, self.name, media_column, self._names_any_item, self._scratch)
        path = in_utf8(path, self.name, self._encoding, self._scratch / f"utf-8{ending}")
        if ending == ".jsonl":
            return JsonLinesFile(path, self.name)
        return read_delimited(path, self.name, media_column, self._names_any_item)

    def _choose(self, named: str | None, fitting: list[str]) -> str:
        if named is not None:
            if column := find_column(named, self.columns):
                return column
            raise SetupError(f"--media-column: {self.name} has no column {named!r}, only {listed(self.columns)}")
        if len(fitting) == 1:
            return fitting[0]
        found = f"{listed(fitting)} could each be" if fitting else f"none of {listed(self.columns)} seems to be"
        raise SetupError(f"{self.name}: {found} the column of paths, URLs or bytes. Name it with --media-column.")

    def _is_media(self, cell: str) -> bool:
        text = cell.strip()
        is_url = text.lower().startswith(("http://", "https://", "file://", "data:image/", "data:video/"))
        return is_url or text.lower().endswith(MEDIA_ENDINGS) or os.path.isfile(self._folder / text)  # noqa: PTH113

    def _names_any_item(self, cell: str) -> bool:
        """An object, a document, a page or a member too."""
        return self._is_media(cell) or is_bucket(cell.strip()) or Reference.parse(cell.strip()).ending in SOURCE_ENDINGS

    def _item(self, place: str, row: Row) -> Item:
        cell, unnamed = row.get(self.media_column), f"{Path(self.name).name}, {place}"
        medium = _medium(cell)
        if isinstance(cell, list) and cell:
            return Item(unnamed, "", "", cells=row, fault=f"its {self.media_column} is a list, but {_ONE_A_ROW}")
        if not medium:
            return Item(unnamed, "", "", cells=row, fault=f"its {self.media_column} is empty")
        if isinstance(medium, bytes):
            name, checksum = as_text(cell.get("path")) if isinstance(cell, dict) else "", blake3(medium).hexdigest()
            return Item(name or unnamed, checksum, f"{checksum[:2]}/{checksum}", _kind_of(medium), row, medium)
        if medium.lower().startswith("data:"):
            return Item(unnamed, digest(medium), medium, "video" if medium[5:].startswith("video") else "image", row)
        if not is_local(medium):  # Its password or signature stays out of the saved rows.
            name, url = media_name(medium), self._in_encoding(medium)
            return Item(name, digest(medium), url, kind_by_name(name), row, page=Reference.parse(name).page)
        reference = Reference.parse(medium, self._folder)
        if medium.startswith("file://"):
            url = self._in_encoding(medium)
        elif is_bucket(self.name) and not medium.startswith("/"):
            url = reference.url(beside(self.name, reference.file.replace("\\", "/")), self._encoding)
        else:
            url = reference.url(existing_path(self._folder, reference.file).as_uri(), self._encoding)
        return Item(medium, medium, url, kind_by_name(medium), row, page=reference.page)

    def _in_encoding(self, url: str) -> str:
        reference = Reference.parse(url)
        return reference.url(reference.file, self._encoding) if self._encoding else url


def _medium(cell: object) -> str | bytes:
    """Hugging Face's data sets keep a picture as a struct of `bytes` and `path`."""
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else "" if isinstance(cell, list) else as_text(cell).strip()


def _kind_of(data: bytes) -> Kind:
    is_video = data.startswith(_MATROSKA) or (data[4:8] == b"ftyp" and not data[8:12].startswith(_STILL_BRANDS))
    return "video" if is_video else "image"
