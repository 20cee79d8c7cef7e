"""Reads CSV and TSV as spreadsheets save them, with any separator."""

import csv
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ..configs.errors import SetupError
from ..pipeline.batch_input import MAX_LINE_BYTES
from .grid import HEAD_RECORDS, Grid, Record, find_header

_SEPARATORS = ",;\t|"


def read_delimited(path: Path, name: str, media_column: str | None, is_media: Callable[[str], bool]) -> Grid:
    csv.field_size_limit(MAX_LINE_BYTES)  # A cell may hold a data: URL.
    heads = {
        separator: [cells for _, cells in islice(_records(path, name, separator, strict=False), HEAD_RECORDS)]
        for separator in "\t" * (path.suffix.lower() != ".csv") + _SEPARATORS
    }
    separator = max(heads, key=lambda separator: _regularity(heads[separator]))
    header = heads[separator][index := find_header(name, heads[separator], media_column, is_media)]
    is_padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return Grid(name, partial(_records, path, name, separator, is_padded), index)


def _regularity(head: list[list[str]]) -> tuple[int, int]:
    """How many of the first records have the same number of cells, and that number."""
    widths = Counter(len(cells) for cells in head if len(cells) > 1)
    return max(((records, width) for width, records in widths.items()), default=(0, 0))


def _records(path: Path, name: str, separator: str, is_padded: bool = False, strict: bool = True) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader, line = csv.reader(file, delimiter=separator, strict=strict, skipinitialspace=is_padded), 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield f"line {line}", cells
                line = reader.line_num + 1
        except csv.Error as error:
            advice = 'A cell that opens with " must close with it, and doubles each " inside.'
            raise SetupError(f"{name}, line {line}: {error}. {advice}") from None
        except UnicodeDecodeError:
            raise SetupError(f"{name} changed during the run: run again") from None
