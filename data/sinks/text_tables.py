"""Tables as JSON lines, and as CSV in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from ..answers import AnsweredRow
from ..cells import FORMULA, PROBABILITY, Cells, Columns, as_text, json_line
from .table_layout import TableLayout

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_BOM = "\ufeff"  # without it, Excel takes UTF-8 for a local code page


def write_csv(layout: TableLayout, rows: Iterable[AnsweredRow], path: Path, _: Path | str) -> None:
    with open_text(path) as target:
        target.write(csv_header(layout.columns))
        target.writelines(csv_line(layout.columns, cells) for cells in layout.cells(rows))


def write_json_lines(layout: TableLayout, rows: Iterable[AnsweredRow], path: Path, _: Path | str) -> None:
    with open_text(path) as target:
        target.writelines(json_line(cells) + "\n" for cells in layout.cells(rows))


def open_text(path: Path) -> TextIO:
    return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")


def csv_header(columns: Columns) -> str:
    return _BOM + _line(_cell(name, None) for name in columns)


def csv_line(columns: Columns, cells: Cells) -> str:
    return _line(_cell(cells[name], kind) for name, kind in columns.items())


def _line(cells: Iterable[str]) -> str:
    """Half of a surrogate pair, which UTF-8 cannot hold, becomes an escape."""
    csv.writer(line := io.StringIO()).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace").decode()


def _cell(value: object, kind: object) -> str:
    if kind is PROBABILITY and value is not None:
        return f"{value:.4f}"
    text = as_text(value)
    is_number = isinstance(value, int | float) or _NUMBER.fullmatch(text)
    return f"'{text}" if FORMULA.match(text) and not is_number else text
