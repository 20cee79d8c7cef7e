"""Rows as lines of CSV in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable

from .cells import PROBABILITY, Columns, Row, as_text

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # how one may begin, in full width too
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_BOM = "\ufeff"  # without it, Excel takes UTF-8 for a local code page


def csv_header(columns: Columns) -> str:
    return _BOM + _line(_cell(name, None) for name in columns)


def csv_line(columns: Columns, row: Row) -> str:
    return _line(_cell(row[name], kind) for name, kind in columns.items())


def _line(cells: Iterable[str]) -> str:
    """Half of a surrogate pair, which UTF-8 cannot hold, becomes an escape."""
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace").decode()


def _cell(value: object, kind: object) -> str:
    if kind is PROBABILITY and value is not None:
        return f"{value:.4f}"
    text = as_text(value)
    is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
    return f"'{text}" if _FORMULA.match(text) and not is_number else text
