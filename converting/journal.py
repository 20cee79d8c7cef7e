"""The answers that a folder's documents were made from."""

from collections.abc import Callable

from ..pipeline.batch import Batch, IndexedLine
from ..pipeline.responses import Json


class Journal(Batch):
    """A batch whose output only grows, so that it keeps the pages and documents that this run was not asked for."""

    on_settled: Callable[[int], object]  # is told each line that has got a row, or whose earlier one stands

    def write(self, row: Json) -> None:
        super().write(row)
        self.on_settled(row["line"])

    def confirm(self, indexed: IndexedLine, line_fingerprint: str) -> None:
        self.on_settled(indexed.number)

    def finish(self) -> None:
        """Nothing is put in order or set aside: `row_of` finds a line's last row wherever it lies."""

    def row_of(self, line: int) -> Json:
        query = """SELECT coalesce(written.offset, earlier.offset)
                   FROM lines LEFT JOIN written USING (number) LEFT JOIN earlier USING (custom_id) WHERE number = ?"""
        [(offset,)] = self._index.execute(query, (line,))
        return self._output.row_at(offset) | {"line": line}
