"""A row is what questions are asked about: a file, a page, a member of an archive, or a line of a manifest."""

import os
import pickle
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from http import HTTPStatus
from json.encoder import encode_basestring_ascii as as_json
from typing import NamedTuple, Self

from ..configs.errors import RequestError, SetupError
from ..models.layout import Kind
from ..storage.addresses import page_url, split_page
from ..storage.content import Content, content_of
from ..storage.reader import MediaReader, media_name
from ..storage.scratch import scratch_database, scratch_errors

NO_VIDEO = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"
_SCHEMA = """CREATE TABLE rows (number INTEGER PRIMARY KEY, id TEXT, file INTEGER, page INTEGER, name TEXT, row BLOB,
                                document TEXT);
             CREATE TABLE documents (checksum TEXT PRIMARY KEY, data BLOB);  -- that pages hold, each once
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

    @property
    def document(self) -> str:
        """Its name without the page."""
        return self.name if self.page is None else self.name.removesuffix(page_url("", self.page))

    @property
    def file_url(self) -> str:
        """Its URL without the page."""
        return self.url if self.page is None else split_page(self.url)[0]

    def reader(self, base: MediaReader) -> MediaReader:
        """A reader that finds this row's media under its URL."""
        return replace(base, held={self.file_url: self.content}) if self.content else base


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
