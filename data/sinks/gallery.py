"""Answers beside thumbnails, in one HTML file that needs nothing else."""

import itertools
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import partial
from importlib.resources import files as package_files
from pathlib import Path

from ...cache.schema.keys import digest
from ...pipeline.responses import Json
from ...storage.reader import MediaReader, is_local
from ...storage.redaction import redact_within, redacted
from ..answers import Answer, AnsweredRow
from ..cells import Cells, as_text
from ..media_note import local_copy
from ..row_requests import job_reader
from ..rows import Row
from ..sources.documents import by_document
from .table_layout import TableLayout
from .text_tables import csv_header, csv_line, open_text
from .thumbnails import picture_of

_THREADS = 4
_FILES_AT_ONCE = 64
_BLOCK_START = '<script type="application/json">'
_OF_ANSWERS = ("file", "cells", "rows")  # a card's fields that are not about its pictures
_INCLUDE = re.compile(r"/\* include (\S+) \*/")


class _Redactor:
    """A gallery is made to be passed on. Each URL that loses a part gets a number, which tells it from the others.

    A digest would do that too, but it would let a reader try guesses at a short password.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def text(self, text: str) -> str:
        return redact_within(text, self._mark)

    def row(self, row: Row) -> Row:
        """A picture on the web is named with its harmless parameters, since they may be all that picks it."""
        name, cells = row.name, row.cells
        if row.parts:
            for part in row.parts:
                cells = self.row(part._replace(cells=cells)).cells
            return row._replace(name=" + ".join(self.row(part).name for part in row.parts), cells=cells)
        if row.url.lower().startswith(("http:", "https:")):
            name = redacted(row.url)
            name += self._mark(row.url) if name != row.url else ""
        if not is_local(row.url):
            cells = {column: name if _names(cell, row) else cell for column, cell in cells.items()}
        return row._replace(name=name, cells=cells)

    def cells(self, cells: Cells, answer: Answer) -> Cells:
        """The model's own words stay, unless its question held a secret that it could repeat."""
        spared = answer.answer if self.text(answer.question) == answer.question else None
        texts = {column: text for column, value in cells.items() if (text := as_text(value)) != spared}
        return cells | {column: safe for column, text in texts.items() if (safe := self.text(text)) != text}

    def _mark(self, url: str) -> str:
        number = self._numbers.setdefault(digest(url.encode(errors="surrogatepass")), len(self._numbers) + 1)
        return f" [redacted {number}]"


class _EarlierPictures:
    """The thumbnails and links in the gallery that is being replaced, for files that cannot be read now."""

    def __init__(self, path: Path) -> None:
        self._path, self._offsets = path, dict[str, int]()

    def of(self, name: str) -> Json:
        if not self._path.exists():
            return {}
        with self._path.open("rb") as file:
            if not self._offsets:
                while line := file.readline():
                    self._offsets[_data(line).get("file", "")] = file.tell() - len(line)
            if name not in self._offsets:
                return {}
            file.seek(self._offsets[name])
            return {field: value for field, value in _data(file.readline()).items() if field not in _OF_ANSWERS}


def write_gallery(layout: TableLayout, rows: Iterable[AnsweredRow], path: Path, output: Path | str) -> None:
    head, _, tail = _INCLUDE.sub(lambda name: _source(name[1]), _source("gallery.html")).partition("<!-- data -->")
    redactor, earlier = _Redactor(), _EarlierPictures(local_copy(output))
    reader = job_reader(layout.sources.access) if layout.sources else job_reader()
    remaining, look = iter(rows), partial(_pictures, reader, output.parent if isinstance(output, Path) else None)
    with open_text(path) as target, ThreadPoolExecutor(_THREADS) as threads:
        target.write(head + _block(_about(layout, Path(output).stem, redactor)))
        answers = 0
        while some := list(itertools.islice(remaining, _FILES_AT_ONCE)):
            for answered, picture in zip(some, threads.map(look, (it.row for it in some)), strict=True):
                card, answers = _card(layout, answered, redactor), answers + len(answered.answers)
                has_answer = not all(answer.error for answer in answered.answers.values())
                target.write(_block(card | (picture or (earlier.of(card["file"]) if has_answer else {}))))
        target.write(f'<p id="written-last">{_missing(layout, answers)}</p>{tail}')


def _about(layout: TableLayout, stem: str, redactor: _Redactor) -> Json:
    """A question's key stands in addresses and corrections. So it is never q1, which moves with its place."""
    questions, sources = list[Json](), layout.sources
    for question, name in zip(layout.questions, layout.names, strict=True):
        key = question.name or redactor.text(question.text)
        key = f"{key} ({name})" if any(it["key"] == key for it in questions) else key
        questions.append(
            {"key": key, "name": name, "text": redactor.text(question.text), "choices": question.choices or []}
        )
    media_columns = {column for manifest in (sources.manifests if sources else ()) for column in manifest.media_columns}
    title = [", ".join(sources.names[:3]) + ", ..." * (len(sources.names) > 3) if sources else "", layout.model]
    return {
        "title": " | ".join(filter(None, [*title, date.today().isoformat()])),
        "stem": stem,
        "questions": questions,
        "columns": [column for column in layout.carried if column not in media_columns],
        "csvHeader": csv_header(layout.columns),
        "isPerDocument": layout.is_per_document,
        "takesCorrections": not layout.measure,
    }


def _missing(layout: TableLayout, answers: int) -> str:
    if not (sources := layout.sources) or layout.measure:
        return ""
    items = sum(1 for _ in by_document(sources.rows)) if layout.is_per_document else len(sources.rows)
    sample = f"This is a random sample of {items:,} of {sources.drawn_from:,} items. " if sources.drawn_from else ""
    lacking = (total := items * len(layout.questions)) - answers
    return sample + (f"{lacking:,} of {total:,} answers are missing: the run stopped at its limit." if lacking else "")


def _source(name: str) -> str:
    return (package_files("prefill_pool.data.sinks") / "page" / name).read_text(encoding="utf-8")


def _block(data: Json) -> str:
    """Each card has its own, since a browser limits the length of a single string."""
    text = json.dumps(data).replace("<", "\\u003c")
    return f"{_BLOCK_START}{text}</script>\n"


def _data(line: bytes) -> Json:
    _, is_block, rest = line.decode(errors="replace").rstrip().partition(_BLOCK_START)
    return dict(json.loads(rest.removesuffix("</script>"))) if is_block and rest.startswith("{") else {}


def _card(layout: TableLayout, answered: AnsweredRow, redactor: _Redactor) -> Json:
    """Each answer brings its line of CSV, so that a download follows the same rules as `-o OUT.csv`."""
    row, answers = redactor.row(answered.row), answered.answers
    carried = ((column, redactor.text(as_text(row.cells.get(column)))) for column in layout.carried)
    lines = []
    for (place, answer), cells in zip(answers.items(), layout.cells([AnsweredRow(row, answers)]), strict=True):
        line = csv_line(layout.columns, redactor.cells(cells, answer))
        lines.append({"place": place, "csv": line} | redactor.cells(_shown(answer), answer))
    return {
        "file": row.name,
        "cells": [(column, text) for column, text in carried if text.strip() not in ("", row.name)],
        "rows": lines,
    }


def _names(cell: object, row: Row) -> bool:
    """Hugging Face's data sets keep a URL as the `path` of a struct."""
    return as_text(cell.get("path") if isinstance(cell, dict) else cell).strip() in (row.url, row.file_url)


def _shown(answer: Answer) -> Cells:
    names = ("question", "answer", "probability", "error", "cut", "detail", "page")
    fields = {name: getattr(answer, name, None) for name in names}
    return {name: value for name, value in fields.items() if value is not None}


def _pictures(reader: MediaReader, folder: Path | None, row: Row) -> Json:
    first, *more = (picture_of(medium, reader, folder) for medium in row.media)
    return first | {"more": more} if first and more else first
