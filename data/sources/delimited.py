"""Reads CSV and TSV as spreadsheets save them, with any separator."""

import csv
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ...configs.errors import SetupError
from ...pipeline.batch_lines import MAX_LINE_BYTES
from .grid import HEAD_RECORDS, Grid, Record, find_header
from .protocol import TableFile
from .text_files import copy_in_utf8

_SEPARATORS = ",;\t|"


def read_delimited(file: TableFile) -> Grid:
    path, name = copy_in_utf8(file), file.name
    csv.field_size_limit(MAX_LINE_BYTES)  # A cell may hold a data: URL.
    heads = {
        separator: [cells for _, cells in islice(_records(path, name, separator, strict=False), HEAD_RECORDS)]
        for separator in "\t" * (file.path.suffix.lower() != ".csv") + _SEPARATORS
    }
    separator = max(heads, key=lambda separator: _regularity(heads[separator]))
    header = heads[separator][index := find_header(file, heads[separator])]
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
