"""Answers as text: for a person to read, as JSON lines, and as CSV in which a spreadsheet finds no formula."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from ..answers import Answer, AnsweredRow
from ..cells import FORMULA, PROBABILITY, Cells, Columns, as_text, json_line
from .table_layout import TableLayout

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_BOM = "\ufeff"  # without it, Excel takes UTF-8 for a local code page
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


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


def print_rows(target: TextIO, as_json: bool, layout: TableLayout, rows: Iterable[AnsweredRow]) -> None:
    for row in rows:
        if as_json or (layout.wide and not layout.measure):
            lines = list(map(json_line, layout.cells([row])))
        else:
            lines = [for_terminal(_in_words(answer, layout)) for answer in row.answers.values()]
        print(*lines, sep="\n", file=target, flush=True)


def for_terminal(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)


def _in_words(answer: Answer, layout: TableLayout) -> str:
    said = f"error: {answer.error}" if answer.error else f"{answer.answer}{' [cut]' * answer.cut}"
    said = "[skipped]" if answer.is_empty else said
    if answer.scores and layout.scores:
        said += f" ({', '.join(f'{choice} {share:.0%}' for choice, share in answer.scores.items())})"
    elif answer.probability is not None:
        said += f" ({answer.probability:.0%})"
    if answer.detail:
        said += " [probe]" if answer.detail == "probe" else f" [{answer.detail} detail]"
    question = f"{answer.question}  " if len(layout.questions) > 1 else ""
    return f"{answer.file}: {question}{said}".replace("\n", "\n    ")
