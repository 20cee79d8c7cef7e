"""A row is what questions are asked about: a file, a page, a segment, an archive's member, or a line of a manifest."""

import os
import pickle
import posixpath
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from http import HTTPStatus
from json.encoder import encode_basestring_ascii as as_json
from typing import Any, NamedTuple, Self

from ..cache.schema.keys import canonical
from ..configs.errors import RequestError, SetupError
from ..models.layout import Kind
from ..storage.addresses import Segment, local_path, page_url, split_part
from ..storage.archives import Place
from ..storage.content import Content, content_of
from ..storage.reader import MediaReader, is_local, media_name
from ..storage.scratch import scratch_database, scratch_errors

NO_VIDEO = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"
_SCHEMA = """CREATE TABLE rows (number INTEGER PRIMARY KEY, id TEXT, file INTEGER, part INTEGER, name TEXT, row BLOB,
                                document TEXT);
             CREATE TABLE documents (checksum TEXT PRIMARY KEY, data BLOB);  -- that pages and segments hold, each once
             CREATE UNIQUE INDEX by_name ON rows (name) WHERE name IS NOT NULL"""


class Row(NamedTuple):
    name: str  # as a table shows it
    id: str  # begins its requests' ids, and so stays the same wherever the row moves
    url: str  # absolute, unless it is only a name for `content`
    kind: Kind = "image"
    cells: Mapping[str, object] = {}  # of its manifest
    content: Content | None = None  # the whole file, where that is in memory
    fault: str | None = None  # why nothing can be asked about it
    page: int | None = None  # from 1; None for a file of one page
    segment: Segment | None = None  # that its URL names, once videos have been measured
    times_s: tuple[float, float] | None = None  # where it starts and ends in its video, likewise
    noted: dict[str, Any] = {}  # noqa: RUF012 (what its replies keep, so that a rerun need not measure it)
    parts: tuple["Row", ...] = ()  # each of its pictures, if it has several
    place: Place | None = None  # of a member in a bucket, so that whoever reads it need not index its archive

    @classmethod
    def of_several(cls, parts: Sequence["Row"], cells: Mapping[str, object]) -> Self:
        fault = next((part.fault for part in parts if part.fault), None)
        kind: Kind = "video" if any(part.kind == "video" for part in parts) else "image"
        name, id_ = " + ".join(part.name for part in parts), canonical([part.id for part in parts])
        return cls(name, id_, "" if fault else parts[0].url, kind, cells, fault=fault, parts=tuple(parts))

    @classmethod
    def unread(cls, name: str, cause: str, url: str = "") -> Self:
        """Without a `url`, its requests fail before anything is read."""
        return cls(name, name, url, fault=f"cannot read {name}: {cause}")

    @classmethod
    def failed(cls, name: str, url: str, error: RequestError) -> Self:
        """The row of a document or an archive that could not be opened. A store that is away ends the run instead."""
        if error.status == HTTPStatus.BAD_GATEWAY:
            raise SetupError(error.message)
        return cls(name, name, url, fault=printable(error.message.replace(media_name(url), name)))

    def for_model(self, kinds: Collection[str]) -> Self:
        """A file of a kind that the model does not take fails, without being read or uploaded."""
        return self if self.kind in kinds else self._replace(url="", fault=f"cannot read {self.name}: {NO_VIDEO}")

    def at_page(self, page: int) -> Self:
        name, id_, url = (page_url(text, page) for text in (self.name, self.id, self.url))
        return self._replace(name=name, id=id_, url=url, page=page)

    def at_segment(self, segment: Segment) -> Self:
        wholes = (split_part(text)[0] if self.segment else text for text in (self.name, self.id, self.url))
        name, id_, url = (whole + segment.fragment for whole in wholes)
        return self._replace(name=name, id=id_, url=url, segment=segment, times_s=segment)

    @property
    def media(self) -> Sequence["Row"]:
        """What the model is shown, in order."""
        return self.parts or (self,)

    @property
    def is_page(self) -> bool:
        """A PDF of one page is named without it."""
        return self.page is not None or (not self.parts and self.name[-4:].lower() == ".pdf")

    @property
    def folder(self) -> str:
        """The name of the one that holds its first picture."""
        first = self.media[0]
        place = first.name if first.content else local_path(first.url) if is_local(first.url) else media_name(first.url)
        return printable(posixpath.basename(posixpath.dirname(place.rpartition("#member=")[2])))

    @property
    def document(self) -> str:
        """Its name without the page."""
        return self.name if self.page is None else self.name.removesuffix(page_url("", self.page))

    @property
    def file_url(self) -> str:
        """Its URL without the page or segment."""
        return self.url if self.page is None and not self.segment else split_part(self.url)[0]

    def reader(self, base: MediaReader) -> MediaReader:
        """A reader that finds this row's media under its URL."""
        if self.place:
            return replace(base, places={self.file_url: self.place})
        held = {medium.file_url: medium.content for medium in self.media if medium.content}
        return replace(base, held=held) if held else base


def printable(name: str) -> str:
    """Bytes of a file's name that are not UTF-8 become escapes."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


class RowStore:
    """A job's rows as they were first read, on disk. Only this process can open that file, so it may hold pickles."""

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
        """Each row's id as JSON, a hash of its file's URL, and its page or second. That is quicker than the rows."""
        yield from self._database.execute("SELECT id, file, part FROM rows ORDER BY number")

    def __getitem__(self, place: int) -> Row:
        [stored] = self._database.execute("SELECT row, document FROM rows WHERE number = ?", (place + 1,))
        return self._row(*stored)

    def __iter__(self) -> Iterator[Row]:
        for stored in self._database.execute("SELECT row, document FROM rows ORDER BY number"):
            yield self._row(*stored)

    def __len__(self) -> int:
        return self._size

    def _entry(self, row: Row, distinct: bool) -> tuple[object, ...]:
        if document := row.content if row.page or row.segment else None:
            if document is not self._document:
                self._database.execute("REPLACE INTO documents VALUES (?, ?)", (document.checksum, document.data))
            row, self._document = row._replace(content=None), document
        part = row.segment.start_s if row.segment else row.page or 0
        place = as_json(row.id), hash(row.file_url), part, row.name if distinct else None
        return *place, pickle.dumps(tuple(row)), document and document.checksum

    def _row(self, pickled: bytes, checksum: str | None) -> Row:
        row = Row._make(pickle.loads(pickled))
        if checksum and not (self._document and self._document.checksum == checksum):
            [(data,)] = self._database.execute("SELECT data FROM documents WHERE checksum = ?", (checksum,))
            self._document = content_of(data, checksum)
        return row._replace(content=self._document) if checksum else row
