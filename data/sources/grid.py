"""A table in rows of text as people lay one out: with a title above the header, and empty rows and columns."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

from ...configs.errors import SetupError
from ..cells import TEXT, Cells, Columns, find_column
from .protocol import TableFile

log = logging.getLogger(__name__)

HEAD_RECORDS = 50

Record = tuple[str, list[str]]  # where it stands, as in "line 7", and its cells, of which some hold text


class Grid:
    """Every cell is text, so `007` stays `007`."""

    def __init__(self, name: str, records: Callable[[], Iterator[Record]], header_index: int) -> None:
        self._name, self._records, self._header_index = name, records, header_index
        self._header_place, self._header = next(islice(records(), header_index, None))
        if header_index:
            log.warning("%s: taking %s for the header, and passing over what is above", name, self._header_place)
        self._indexes, self.count = self._scan()
        self.columns: Columns = dict.fromkeys(self._indexes, TEXT)

    def rows(self) -> Iterator[tuple[str, Cells]]:
        for place, cells in self._body():
            cells += [""] * (len(self._header) - len(cells))
            yield place, {name: cells[index] for name, index in self._indexes.items()}

    def _scan(self) -> tuple[dict[str, int], int]:
        """Each column's index, and the number of rows. A column without a name counts only if it holds something."""
        names, count = [name.strip() for name in self._header], 0
        unnamed = [index for index, name in enumerate(names) if not name]
        for place, cells in self._body():
            count += 1
            if any(map(str.strip, cells[len(names) :])):
                raise SetupError(
                    f"{self._name}, {place}: it has {len(cells)} cells, but the header on {self._header_place} "
                    f"has {len(names)}. Put a cell that holds the separator in double quotes."
                )
            for index in unnamed:
                if index < len(cells) and cells[index].strip():
                    names[index] = f"column_{index + 1}"
        if twice := [name for name, uses in Counter(names).items() if name and uses > 1]:
            raise SetupError(f"{self._name}, {self._header_place}: two columns are named {twice[0]!r}: rename one")
        return {name: index for index, name in enumerate(names) if name}, count

    def _body(self) -> Iterator[Record]:
        """Files that were joined repeat their header."""
        return (record for record in islice(self._records(), self._header_index + 1, None) if record[1] != self._header)


def find_header(file: TableFile, head: list[list[str]]) -> int:
    """The index of the fullest row above the first that names media."""
    name, media_column, is_media = file.name, file.media_column, file.names_media
    if not head:
        raise SetupError(f"{name} is empty")
    above = range(next((index for index, cells in enumerate(head) if any(map(is_media, cells))), len(head)))
    if not above:
        raise SetupError(f"{name} has no header: add a first line that names the columns")
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    naming = [index for index in above if media_column and find_column(media_column, head[index])]
    if not naming and len(above) < len(head) and max(filled) == 1:
        return above[-1]  # In a table of one column a title is as full as the header, which is nearer to the data.
    return max(naming or above, key=filled.__getitem__)
