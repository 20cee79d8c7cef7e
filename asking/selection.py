"""A survey's batch, of which one run answers only some items."""

from collections.abc import Iterator
from pathlib import Path

from ..pipeline.batch import Batch, IndexedLine
from ..pipeline.responses import Json
from .risk import Flags


class Selection(Batch):
    """The other items' saved answers stay in the output, unchecked."""

    def __init__(self, input_path: Path, output_path: Path, chosen: Flags, questions: int) -> None:
        super().__init__(input_path, output_path)
        self.chosen, self._questions = chosen, questions
        self.total = int(chosen.sum()) * questions
        self.written: set[int] = set()  # the lines that got a new row

    def indexed_lines(self, by_kin: bool = True) -> Iterator[IndexedLine]:
        return (line for line in super().indexed_lines(by_kin) if self._has(line.number))

    def write(self, row: Json) -> None:
        super().write(row)
        self.written.add(row["line"])

    def rows(self) -> Iterator[Json]:
        return (row for row in super().rows() if self._has(row["line"]))

    def _has(self, line: int) -> bool:
        return bool(self.chosen[(line - 1) // self._questions])
