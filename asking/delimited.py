"""Reads CSV and TSV as spreadsheets save them: with any separator, a title above the header, and empty rows."""

import csv
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from ..configs.errors import SetupError
from ..pipeline.batch_input import MAX_LINE_BYTES
from .cells import TEXT, Columns, Row, find_column

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_HEAD_RECORDS = 50

_Record = tuple[int, list[str]]  # with the line on which it begins


class DelimitedFile:
    """Every cell is text, so `007` stays `007`."""

    def __init__(self, path: Path, name: str, media_column: str | None, is_media: Callable[[str], bool]) -> None:
        csv.field_size_limit(MAX_LINE_BYTES)  # A cell may hold a data: URL.
        self._path, self._name, self._padded = path, name, False
        self._separator = max("\t" * (path.suffix.lower() == ".tsv") + _SEPARATORS, key=self._regularity)
        head = self._head(self._separator)
        if not head:
            raise SetupError(f"{name} is empty")
        self._header_line, header = self._find_header(head, media_column, is_media)
        if self._header_line != head[0][0]:
            log.warning("%s: taking line %d for the header, and passing over what is above", name, self._header_line)
        self._padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        self._header = next(cells for line, cells in self._records(self._separator) if line == self._header_line)
        self._places, self.count = self._scan()
        self.columns: Columns = dict.fromkeys(self._places, TEXT)

    def rows(self) -> Iterator[tuple[str, Row]]:
        for line, cells in self._body():
            cells += [""] * (len(self._header) - len(cells))
            yield f"line {line}", {name: cells[place] for name, place in self._places.items()}

    def _scan(self) -> tuple[dict[str, int], int]:
        """Each column's place, and the number of rows. A column without a name counts only if it holds something."""
        names, count = [name.strip() for name in self._header], 0
        unnamed = [place for place, name in enumerate(names) if not name]
        for line, cells in self._body():
            count += 1
            if any(map(str.strip, cells[len(names) :])):
                raise SetupError(
                    f"{self._name}, line {line}: it has {len(cells)} cells, but the header on line {self._header_line} "
                    f"has {len(names)}. Put a cell that holds {self._separator!r} in double quotes."
                )
            for place in unnamed:
                if place < len(cells) and cells[place].strip():
                    names[place] = f"column_{place + 1}"
        if twice := [name for name, uses in Counter(names).items() if name and uses > 1]:
            raise SetupError(f"{self._name}, line {self._header_line}: two columns are named {twice[0]!r}: rename one")
        return {name: place for place, name in enumerate(names) if name}, count

    def _find_header(self, head: list[_Record], media_column: str | None, is_media: Callable[[str], bool]) -> _Record:
        """The fullest row above the first that names media."""
        above = head[: next((place for place, (_, cells) in enumerate(head) if any(map(is_media, cells))), None)]
        if not above:
            raise SetupError(f"{self._name} has no header: add a first line that names the columns")
        naming = [record for record in above if media_column and find_column(media_column, record[1])]
        fullest = max(naming or above, key=_filled)
        # In a table of one column a title is as full as the header, which is the nearer of the two to the data.
        return above[-1] if not naming and len(above) < len(head) and max(map(_filled, head)) == 1 else fullest

    def _regularity(self, separator: str) -> tuple[int, int]:
        """How many of the first records it cuts into the same number of cells, and that number."""
        widths = Counter(len(cells) for _, cells in self._head(separator) if len(cells) > 1)
        return max(((records, width) for width, records in widths.items()), default=(0, 0))

    def _head(self, separator: str) -> list[_Record]:
        return list(islice(self._records(separator, strict=False), _HEAD_RECORDS))

    def _body(self) -> Iterator[_Record]:
        """Files that were joined repeat their header."""
        records = self._records(self._separator)
        return ((line, cells) for line, cells in records if line > self._header_line and cells != self._header)

    def _records(self, separator: str, strict: bool = True) -> Iterator[_Record]:
        with self._path.open(encoding="utf-8-sig", newline="") as file:
            reader, line = csv.reader(file, delimiter=separator, strict=strict, skipinitialspace=self._padded), 1
            try:
                for cells in reader:
                    if any(map(str.strip, cells)):
                        yield line, cells
                    line = reader.line_num + 1
            except csv.Error as error:
                advice = 'A cell that opens with " must close with it, and doubles each " inside.'
                raise SetupError(f"{self._name}, line {line}: {error}. {advice}") from None
            except UnicodeDecodeError:
                raise SetupError(f'{self._name} is not in UTF-8: save it as "CSV UTF-8"') from None


def _filled(record: _Record) -> int:
    return sum(bool(cell.strip()) for cell in record[1])
