"""Reads manifests that are text: CSV and TSV as spreadsheets save them, with any separator, and JSON lines."""

import csv
import shutil
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from pydantic_core import from_json

from ...configs.errors import SetupError
from ...pipeline.batch_file import MAX_LINE_BYTES, raw_lines
from ..cells import ANYTHING, Cells, Columns
from .grid import HEAD_RECORDS, Grid, Record, find_header
from .protocol import TableFile

_SEPARATORS = ",;\t|"
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_EXACT_IN_A_FLOAT = 2**53
_PIECE_CHARACTERS = 1 << 20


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


class JsonLinesTable:
    """Its columns are the keys of all its lines, in the order in which they first appear."""

    def __init__(self, file: TableFile) -> None:
        self._path, self._name, self.count = copy_in_utf8(file), file.name, 0
        kinds: dict[str, set[str]] = {}
        for _, row in self.rows():
            self.count += 1
            for key, value in row.items():
                kinds.setdefault(key, set()).update(_kinds(value))
        self.columns: Columns = {key: _column_type(seen) for key, seen in kinds.items()}

    def rows(self) -> Iterator[tuple[str, Cells]]:
        with self._path.open("rb") as file:
            for number, _, raw in raw_lines(file):
                try:
                    row = from_json(raw.decode("utf-8-sig"), cache_strings="keys")
                except ValueError as error:
                    cause = str(error).replace("at line 1 column", "at column")
                    raise SetupError(f"{self._name}, line {number}: not one JSON object in UTF-8: {cause}") from None
                if not isinstance(row, dict):
                    raise SetupError(f"{self._name}, line {number}: each line must be one JSON object")
                yield f"line {number}", row


def _kinds(value: object) -> list[str]:
    if isinstance(value, int) and abs(value) > _EXACT_IN_A_FLOAT:
        return ["integer", "long"] if value.bit_length() < 64 else ["other"]
    return [] if value is None else [_TYPES.get(type(value), "other")]


def _column_type(kinds: set[str]) -> dict[str, str]:
    """One that holds all of a column's values exactly."""
    if kinds == {"integer", "number"}:
        return {"type": "number"}
    [kind, *others] = kinds - {"long"} or {"string"}
    return ANYTHING if others or kind == "other" else {"type": kind}


def copy_in_utf8(file: TableFile) -> Path:
    """Every pass over the copy sees the same text, whatever becomes of the file.

    A file that is UTF-8 beyond ASCII stays so, since the encoding may be meant for an archive that its rows name.
    """
    path, encoding = Path(shutil.copyfile(file.path, file.scratch / "text")), file.encoding
    try:
        is_ascii = _check_utf8(path)
        if not (encoding and is_ascii):
            return path
    except ValueError:
        if not encoding:
            raise SetupError(
                f'{file.name} is not in UTF-8: give --encoding, such as utf-16 for Excel\'s "Unicode Text", '
                "or for its plain CSV cp1252 in the West and cp932 in Japan"
            ) from None
    copy = file.scratch / "utf-8"
    try:
        with path.open(encoding=encoding, newline="") as text, copy.open("w", encoding="utf-8", newline="") as target:
            shutil.copyfileobj(text, target)
    except UnicodeError as error:
        raise SetupError(f"{file.name} is not in {encoding}: give another --encoding ({error})") from None
    return copy


def _check_utf8(path: Path) -> bool:
    """Whether it is all ASCII. Raises ValueError if it is no text in UTF-8, which never holds a NUL as UTF-16 does."""
    is_ascii = True
    with path.open(encoding="utf-8", newline="") as text:
        while piece := text.read(_PIECE_CHARACTERS):
            if "\0" in piece[:2]:
                raise ValueError
            is_ascii &= piece.isascii()
    return is_ascii
