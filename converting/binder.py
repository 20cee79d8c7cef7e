"""Binds pages into their documents' files, each as soon as it has its last page."""

import errno
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ..asking.items import Item
from .folder import Folder
from .formats import FORMATS
from .reading import Page

log = logging.getLogger(__name__)

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Document:
    name: str
    file: PurePosixPath
    items: list[Item]
    pages: dict[str, Page] = field(default_factory=dict)  # those that have been read, by their names


class Binder:
    """A document with a page that has looped waits for that page's retries."""

    def __init__(
        self, items: Iterable[Item], folder: Folder, file_of: Callable[[str, list[Item]], PurePosixPath]
    ) -> None:
        documents: dict[str, list[Item]] = {}
        for item in items:
            documents.setdefault(item.document, []).append(item)
        self._folder = folder
        self._waiting = {name: _Document(name, file_of(name, its), its) for name, its in documents.items()}
        self.files = self.faulty_pages = self.unwritten = 0
        self.mended: list[str] = []  # the names of the pages that come from a retry

    def add(self, item: Item, page: Page) -> None:
        """Takes a page's first reading, or a retry of one that has looped."""
        document = self._waiting[item.document]
        if looped := document.pages.get(item.name):
            if not page.mends(looped):
                return
            self.mended.append(page.name)
        document.pages[item.name] = page
        if len(document.pages) == len(document.items) and not any(it.has_looped for it in document.pages.values()):
            self._write(self._waiting.pop(document.name))

    def looped(self) -> list[Item]:
        """Once every page has been read, returns the pages that are still in a loop."""
        return [item for it in self._waiting.values() for item in it.items if it.pages[item.name].has_looped]

    def finish(self) -> None:
        """Writes the documents with a page that no retry has mended."""
        for name in list(self._waiting):
            self._write(self._waiting.pop(name))

    def _write(self, document: _Document) -> None:
        pages = sorted(document.pages.values(), key=lambda page: page.number)
        text, checked = FORMATS[document.file.suffix[1:]](document.name, pages)
        for page in checked:
            if page.fault:
                self.faulty_pages += 1
                log.warning("%s %s", page.name, page.fault)
        if all(page.has_failed for page in checked):
            self.unwritten += 1
            return
        try:
            self._folder.write(document.file, text.encode(errors="backslashreplace"), document.items[0].url)
            self.files += 1
        except OSError as error:
            if error.errno in _FULL_DISK:
                raise
            self.unwritten += 1
            log.warning("%s is not written: %s", document.name, error)
