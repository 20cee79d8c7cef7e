"""Binds pages into their documents' files, each as soon as it has its last page."""

import errno
import logging
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ..asking.items import Item
from ..asking.survey import Survey
from .folder import Folder
from .formats import FORMATS
from .journal import Journal
from .names import FileNames
from .reading import Page

log = logging.getLogger(__name__)

_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)


@dataclass
class _Document:
    name: str
    file: PurePosixPath
    items: dict[int, Item] = field(default_factory=dict)  # by their lines
    settled: int = 0


class Binder:
    def __init__(self, survey: Survey, journal: Journal, folder: Folder, names: FileNames) -> None:
        self._survey, self._journal, self._folder = survey, journal, folder
        self._unsettled: dict[int, _Document] = {}  # by line
        documents: dict[str, _Document] = {}
        for line, item in enumerate(survey.sources, 1):
            if item.document not in documents:
                documents[item.document] = _Document(item.document, names.take(item.document))
            documents[item.document].items[line] = item
            self._unsettled[line] = documents[item.document]
        self.files = self.faulty_pages = self.unwritten = 0
        journal.on_settled = self._settle

    def finish(self) -> None:
        """After the run, which does not tell of every row that it has kept."""
        for line in list(self._unsettled):
            self._settle(line)

    def _settle(self, line: int) -> None:
        document = self._unsettled.pop(line)
        document.settled += 1
        if document.settled == len(document.items):
            self._write(document)

    def _write(self, document: _Document) -> None:
        pages = {page.number: page for page in (self._page(line, item) for line, item in document.items.items())}
        text, checked = FORMATS[document.file.suffix[1:]](document.name, [pages[number] for number in sorted(pages)])
        for page in checked:
            if page.fault:
                self.faulty_pages += 1
                log.warning("%s %s", page.name, page.fault)
        if all(page.has_failed for page in checked):
            self.unwritten += 1
            return
        try:
            self._folder.write(document.file, text.encode(errors="backslashreplace"))
            self.files += 1
        except OSError as error:
            if error.errno in _FULL_DISK:
                raise
            self.unwritten += 1
            log.warning("%s is not written: %s", document.name, error)

    def _page(self, line: int, item: Item) -> Page:
        row = self._journal.row_of(line)
        return Page.read(item, row, self._survey.finding(item, [row]).answers[0].error)
