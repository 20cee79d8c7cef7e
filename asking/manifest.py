"""A table with one row an item, and one column that holds or names its media."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Protocol

from blake3 import blake3

from ..cache.keys import digest
from ..configs.errors import SetupError
from ..media.reader import is_local, media_name
from ..models.layout import Kind
from .cells import Columns, Row, as_text, find_column, listed
from .delimited import DelimitedFile
from .folder import MEDIA_ENDINGS, kind_by_name
from .items import Item
from .json_lines import JsonLinesFile

MANIFEST_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet")

_SAMPLED_ROWS = 100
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

    def __init__(self, path: Path, media_column: str | None = None) -> None:
        self.path, self._folder = path, path.absolute().parent
        self._file = self._open(media_column)
        self.columns, self.count = self._file.columns, self._file.count
        if not self.count:
            raise SetupError(f"{path} has no rows")
        sample: dict[str, list[bool]] = {name: [] for name in self.columns}
        holding_bytes = set()
        for _, row in islice(self._file.rows(), _SAMPLED_ROWS):
            for name, cell in row.items():
                if medium := _medium(cell):
                    sample[name].append(
                        len(medium) > _ID_BYTES if isinstance(medium, bytes) else self._is_media(medium)
                    )
                    holding_bytes |= {name} if isinstance(medium, bytes) else set()
        self.media_column = self._choose(
            media_column, [name for name, fit in sample.items() if 2 * sum(fit) > len(fit)]
        )
        self.holds_bytes = self.media_column in holding_bytes

    def __iter__(self) -> Iterator[Item]:
        return (self._item(place, row) for place, row in self._file.rows())

    def _open(self, media_column: str | None) -> _TableFile:
        match self.path.suffix.lower():
            case ".parquet":
                from .parquet import ParquetFile

                return ParquetFile(self.path)
            case ".jsonl":
                return JsonLinesFile(self.path)
            case _:
                return DelimitedFile(self.path, media_column, self._is_media)

    def _choose(self, named: str | None, fitting: list[str]) -> str:
        if named is not None:
            if column := find_column(named, self.columns):
                return column
            raise SetupError(f"--media-column: {self.path} has no column {named!r}, only {listed(self.columns)}")
        if len(fitting) == 1:
            return fitting[0]
        found = f"{listed(fitting)} could each be" if fitting else f"none of {listed(self.columns)} seems to be"
        raise SetupError(f"{self.path}: {found} the column of paths, URLs or bytes. Name it with --media-column.")

    def _is_media(self, cell: str) -> bool:
        text = cell.strip()
        is_url = text.lower().startswith(("http://", "https://", "file://", "data:image/", "data:video/"))
        return is_url or text.lower().endswith(MEDIA_ENDINGS) or os.path.isfile(self._folder / text)  # noqa: PTH113

    def _item(self, place: str, row: Row) -> Item:
        cell, unnamed = row.get(self.media_column), f"{self.path.name}, {place}"
        medium = _medium(cell)
        if not medium:
            return Item(unnamed, "", "", cells=row, fault=f"its {self.media_column} is empty")
        if isinstance(medium, bytes):
            name, checksum = as_text(cell.get("path")) if isinstance(cell, dict) else "", blake3(medium).hexdigest()
            return Item(name or unnamed, checksum, f"{checksum[:2]}/{checksum}", _kind_of(medium), row, medium)
        if medium.lower().startswith("data:"):
            return Item(unnamed, digest(medium), medium, "video" if medium[5:].startswith("video") else "image", row)
        if not is_local(medium):  # Its password or signature stays out of the saved rows.
            return Item(media_name(medium), digest(medium), medium, kind_by_name(media_name(medium)), row)
        url = medium if medium.startswith("file://") else self._path_of(medium).as_uri()
        return Item(medium, medium, url, kind_by_name(medium), row)

    def _path_of(self, name: str) -> Path:
        """A manifest from Windows has backslashes between folders, but a file that is really so named wins."""
        path = self._folder / name
        return self._folder / name.replace("\\", "/") if "\\" in name and not os.path.lexists(path) else path


def _medium(cell: object) -> str | bytes:
    """Hugging Face's data sets keep a picture as a struct of `bytes` and `path`."""
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else as_text(cell).strip()


def _kind_of(data: bytes) -> Kind:
    is_video = data.startswith(_MATROSKA) or (data[4:8] == b"ftyp" and not data[8:12].startswith(_STILL_BRANDS))
    return "video" if is_video else "image"
