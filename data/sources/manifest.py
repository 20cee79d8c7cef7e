"""A table whose columns hold or name each row's media."""

import ast
import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from ...cache.schema.keys import digest
from ...configs.errors import SetupError
from ...models.layout import Kind
from ...storage import buckets
from ...storage.addresses import beside, is_bucket
from ...storage.bucket_output import path_or_url
from ...storage.content import content_of
from ...storage.reader import is_local, media_name
from ..cells import FORMULA, Cells, as_text, find_column, listed
from ..media_note import MediaNote
from ..rows import Row
from .protocol import Listing, TableFile, TablePlace
from .references import MEDIA_ENDINGS, SOURCE_ENDINGS, Reference, ending_of, existing_path, kind_by_name
from .table_formats import READERS

_SAMPLED_ROWS = 100
_ID_BYTES = 32  # Bytes no longer than this are an id or a hash.
_PLAIN_PATH = re.compile(r"[\w-]+([./][\w-]+)*", re.ASCII)  # It is its own URL, which saves a million rows 20 s.
_MATROSKA = b"\x1a\x45\xdf\xa3"
_STILL_BRANDS = (b"avi", b"hei", b"hev", b"mif", b"msf")  # AVIF and HEIF come in MP4's container


class Manifest:
    """It holds no rows: each pass reads the table again."""

    def __init__(self, place: TablePlace, named: Sequence[str], listing: Listing) -> None:
        """`named` are the media columns, unless they are to be found."""
        name = self.name = place.name
        self._encoding, self._sees_disk = listing.encoding, listing.access.policy.folders is None
        own_base = f"{name.rpartition('/')[0]}/" if is_bucket(name) else Path(name).absolute().parent
        # An output of `ask` names its media as its own sources did, wherever it lies itself.
        self._note = None if place.base else MediaNote.of(path_or_url(name))
        self.bases: list[Path | str] = self._note.bases if self._note else [place.base or own_base]
        self._folder = next((base for base in self.bases if isinstance(base, Path)), Path(name).absolute().parent)
        self._plain_start = f"{self._folder.as_uri().removesuffix('/')}/" if self.bases == [self._folder] else None
        scratch = Path(tempfile.mkdtemp(dir=listing.scratch))
        self.parts = {part: _fetched(part, scratch / f"part-{number}") for number, part in enumerate(place.parts)}
        file = TableFile(name, self.parts, next(iter(named), None), self._names_any_item, listing.encoding, scratch)
        self._file = READERS[file.path.suffix.lower()](file)
        self.columns, self.count = self._file.columns, self._file.count
        if not named and self._note and self.columns.keys() >= {*self._note.columns}:
            named = self._note.columns
        if not self.count:
            raise SetupError(f"{name} has no rows")
        self.media_columns = [self._named(column) for column in named] or [self._found()]
        sample = [(column, media) for column, media in self._sample() if column in self.media_columns]
        self.byte_columns = {column for column, media in sample if any(isinstance(it, bytes) for it in media)}
        self.has_several = len(self.media_columns) > 1 or any(len(media) > 1 for _, media in sample)  # in a row

    def __iter__(self) -> Iterator[Row]:
        return (self._row(place, cells) for place, cells in self._file.rows())

    def _sample(self) -> Iterator[tuple[str, list[str | bytes]]]:
        """The cells of the first rows that hold anything, each with its column."""
        for _, row in islice(self._file.rows(), _SAMPLED_ROWS):
            yield from ((name, media) for name, cell in row.items() if any(media := [*map(_medium, _items(cell))]))

    def _fitting(self, fits: Callable[[str], bool]) -> list[str]:
        """A column of single pictures comes before one of lists, such as their thumbnails."""
        votes, lists = dict.fromkeys(self.columns, 0), set[str]()
        for column, [medium, *more] in self._sample():
            votes[column] += 1 if (len(medium) > _ID_BYTES if isinstance(medium, bytes) else fits(medium)) else -1
            lists |= {column} if more else set()
        fitting = [column for column, lead in votes.items() if lead > 0]
        return [column for column in fitting if column not in lists] or fitting

    def _named(self, column: str) -> str:
        if found := find_column(column, self.columns):
            return found
        raise SetupError(f"--media-column: {self.name} has no column {column!r}, only {listed(self.columns)}")

    def _found(self) -> str:
        # Pictures come first, so that a column of data sheets beside one of photos leaves no doubt.
        if len(fitting := self._fitting(self._is_media) or self._fitting(self._names_any_item)) == 1:
            return fitting[0]
        found = f"{listed(fitting)} could each be" if fitting else f"none of {listed(self.columns)} seems to be"
        advice = "Name it with --media-column" + ", and repeat that for several pictures a row" * bool(fitting)
        raise SetupError(f"{self.name}: {found} the column of paths, URLs or bytes. {advice}.")

    def _is_media(self, cell: str) -> bool:
        text = cell.strip()
        is_url = text.lower().startswith(("http://", "https://", "file://", "data:image/", "data:video/"))
        is_named_as_one = is_url or text.lower().endswith(MEDIA_ENDINGS)
        return is_named_as_one or (self._sees_disk and os.path.isfile(self._folder / text))  # noqa: PTH113

    def _names_any_item(self, cell: str) -> bool:
        """An object, a document, a page or a member too."""
        return self._is_media(cell) or is_bucket(cell.strip()) or Reference.parse(cell.strip()).ending in SOURCE_ENDINGS

    def _row(self, place: str, cells: Cells) -> Row:
        items = [(column, item) for column in self.media_columns for item in _items(cells.get(column))]
        if len(items) == 1:
            return self._item(place, *items[0], cells)
        return Row.of_several([self._item(f"{place} ({at})", *it, {}) for at, it in enumerate(items, 1)], cells)

    def _item(self, place: str, column: str, cell: object, cells: Cells) -> Row:
        medium = _medium(cell)
        if self._plain_start and isinstance(medium, str) and _PLAIN_PATH.fullmatch(medium):
            return Row(medium, medium, self._plain_start + medium, kind_by_name(medium), cells)
        unnamed = f"{Path(self.name).name}, {place}"
        if not medium:
            return Row(unnamed, "", "", cells=cells, fault=f"its {column} is empty")
        if isinstance(medium, bytes):
            name, content = as_text(cell.get("path")) if isinstance(cell, dict) else "", content_of(medium)
            url = f"{content.checksum[:2]}/{content.checksum}"
            return Row(name or unnamed, content.checksum, url, _kind_of(medium), cells, content)
        if medium.lower().startswith("data:"):
            return Row(unnamed, digest(medium), medium, "video" if medium[5:].startswith("video") else "image", cells)
        if not is_local(medium):  # Its password or signature stays out of the saved replies.
            name, url = media_name(medium), self._in_encoding(medium)
            return Row(name, digest(medium), url, kind_by_name(name), cells, page=Reference.parse(name).page)
        if self._note and medium.startswith("'") and FORMULA.match(medium[1:]):  # `ask` guarded it from spreadsheets.
            cells[column] = medium = medium[1:]
        return self._named_by_path(medium, cells)

    def _named_by_path(self, medium: str, cells: Cells) -> Row:
        bases = self.bases
        if len(bases) > 1 and not medium.startswith(("/", "file://")):
            bases = [base for base in bases if _holds(base, medium)] or bases[:1]
            if len(bases) > 1:
                fault = f"{medium} is in both {bases[0]} and {bases[1]}: give this row a whole path"
                return Row(medium, medium, "", cells=cells, fault=fault)
        reference = Reference.parse(medium, folder := bases[0] if isinstance(bases[0], Path) else self._folder)
        if medium.startswith("file://"):
            url = self._in_encoding(medium)
        elif isinstance(bases[0], str) and not medium.startswith("/"):
            url = reference.url(beside(bases[0], reference.file.replace("\\", "/")), self._encoding)
        else:
            url = reference.url(existing_path(folder, reference.file).as_uri(), self._encoding)
        return Row(medium, medium, url, kind_by_name(medium), cells, page=reference.page)

    def _in_encoding(self, url: str) -> str:
        reference = Reference.parse(url)
        return reference.url(reference.file, self._encoding) if self._encoding else url


def _fetched(part: str, copy: Path) -> Path:
    if not is_bucket(part):
        return Path(part)
    buckets.download(part, copy := copy.with_suffix(ending_of(part)))
    return copy


def _holds(base: Path | str, medium: str) -> bool:
    if isinstance(base, str):
        return buckets.is_object(beside(base, Reference.parse(medium).file))
    return os.path.lexists(existing_path(base, Reference.parse(medium, base).file))


def _items(cell: object) -> Sequence[object]:
    """A CSV holds a list as its text: in JSON, or as pandas writes it."""
    if isinstance(cell, str) and cell.startswith(('["', "['")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            cell = json.loads(cell) if cell[1] == '"' else ast.literal_eval(re.sub(r"'\s+'", "', '", cell))
    return cell if isinstance(cell, list) and cell else [cell]


def _medium(cell: object) -> str | bytes:
    """Hugging Face's data sets keep a picture as a struct of `bytes` and `path`."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        cell = cell.get("bytes") or cell.get("path")
    return cell if isinstance(cell, bytes) else "" if isinstance(cell, list | np.ndarray) else as_text(cell).strip()


def _kind_of(data: bytes) -> Kind:
    is_video = data.startswith(_MATROSKA) or (data[4:8] == b"ftyp" and not data[8:12].startswith(_STILL_BRANDS))
    return "video" if is_video else "image"
