"""The answers that a folder's documents were made from."""

from collections.abc import Callable
from pathlib import Path

from ..asking.items import Item
from ..asking.survey import Survey
from ..pipeline.batch import Batch, IndexedLine
from ..pipeline.responses import Json
from .reading import Page


class Journal(Batch):
    """A batch whose output only grows, so that it keeps the pages and documents that this run was not asked for."""

    def __init__(self, survey: Survey, requests: Path, rows: Path, on_page: Callable[[Item, Page], object]) -> None:
        """`on_page` is told once of each page, as it gets a row or its earlier row is found to stand."""
        survey.write_requests(requests)
        super().__init__(requests, rows)
        self.survey, self._on_page = survey, on_page
        self._unsettled = dict(enumerate(survey.sources, 1))  # by their lines

    def write(self, row: Json) -> None:
        super().write(row)
        self._settle(row["line"])

    def confirm(self, indexed: IndexedLine, line_fingerprint: str) -> None:
        self._settle(indexed.number)

    def finish(self) -> None:
        """Settles the kept rows that the run did not tell of. Nothing is put in order or set aside."""
        for line in list(self._unsettled):
            self._settle(line)

    def _settle(self, line: int) -> None:
        query = """SELECT coalesce(written.offset, earlier.offset)
                   FROM lines LEFT JOIN written USING (number) LEFT JOIN earlier USING (custom_id) WHERE number = ?"""
        [(offset,)] = self._index.execute(query, (line,))
        item, row = self._unsettled.pop(line), self._output.row_at(offset) | {"line": line}
        self._on_page(item, Page.read(item, row, self.survey.finding(item, [row]).answers[0].error))
