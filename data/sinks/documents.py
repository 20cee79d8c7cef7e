"""Puts pages together into their documents' files, each as soon as it has its last page."""

import errno
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ..doctags.formats import FORMATS
from ..doctags.page import Page
from ..rows import Row
from .document_folder import DocumentFolder

log = logging.getLogger(__name__)

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Document:
    name: str
    file: PurePosixPath
    rows: list[Row]
    pages: dict[str, Page] = field(default_factory=dict)  # those that have been read, by their names


class DocumentWriter:
    """A document with a page that has looped waits for that page's retries."""

    def __init__(
        self, rows: Iterable[Row], folder: DocumentFolder, file_of: Callable[[str, list[Row]], PurePosixPath]
    ) -> None:
        documents: dict[str, list[Row]] = {}
        for row in rows:
            documents.setdefault(row.document, []).append(row)
        self._folder = folder
        self._waiting = {name: _Document(name, file_of(name, its), its) for name, its in documents.items()}
        self.files: list[str] = []  # those that were written, within the folder
        self.faulty_pages: list[str] = []
        self.unwritten: list[str] = []  # the names of documents
        self.mended: list[str] = []  # the names of the pages that come from a retry

    def add(self, row: Row, page: Page) -> None:
        """Takes a page's first reading, or a retry of one that has looped."""
        document = self._waiting[row.document]
        if looped := document.pages.get(row.name):
            if not page.mends(looped):
                return
            self.mended.append(page.name)
        document.pages[row.name] = page
        if len(document.pages) == len(document.rows) and not any(it.has_looped for it in document.pages.values()):
            self._write(self._waiting.pop(document.name))

    def has_looped(self, row: Row) -> bool:
        """Whether that page is still in a loop, once every page has been read."""
        return row.document in self._waiting and self._waiting[row.document].pages[row.name].has_looped

    def finish(self) -> None:
        """Writes the documents with a page that no retry has mended."""
        for name in list(self._waiting):
            self._write(self._waiting.pop(name))

    def _write(self, document: _Document) -> None:
        pages = sorted(document.pages.values(), key=lambda page: page.number)
        text, checked = FORMATS[document.file.suffix[1:]](document.name, pages)
        for page in checked:
            if page.fault:
                self.faulty_pages.append(page.name)
                log.warning("%s %s", page.name, page.fault)
        if all(page.has_failed for page in checked):
            self.unwritten.append(document.name)
            return
        try:
            self._folder.write(document.file, text.encode(errors="backslashreplace"), document.rows[0].url)
            self.files.append(str(document.file))
        except OSError as error:
            if error.errno in _FULL_DISK:
                raise
            self.unwritten.append(document.name)
            log.warning("%s is not written: %s", document.name, error)
