"""A row is what questions are asked about: a file, a page, a member of an archive, or a line of a manifest."""

import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple, Self

from ..configs.errors import RequestError, SetupError
from ..models.layout import Kind
from ..storage.addresses import page_url, split_page
from ..storage.content import Content
from ..storage.reader import MediaReader, media_name

NO_VIDEO = "this model takes no video; HuggingFaceTB/SmolVLM2-256M-Video-Instruct does"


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
