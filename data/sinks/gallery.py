"""Answers beside thumbnails, in one HTML file that needs nothing else."""

import base64
import io
import itertools
import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files as package_files
from pathlib import Path
from urllib.parse import quote

from ...cache.schema.keys import digest
from ...configs.errors import RequestError
from ...media.items import open_item
from ...media.pages import shown_by
from ...models.layout import Tiling
from ...pipeline.responses import Json
from ...storage.addresses import local_path, member_splits, page_url
from ...storage.reader import MediaReader, is_local
from ...storage.redaction import redact_within, redacted
from ..answers import Answer, AnsweredRow
from ..cells import Cells, as_text
from ..media_note import local_copy
from ..row_requests import job_reader
from ..rows import Row
from .table_layout import TableLayout
from .text_tables import csv_header, csv_line, open_text

_THUMBNAIL_PIXELS = 200  # along the longer edge
_THREADS = 4
_FILES_AT_ONCE = 64
_BLOCK_START = '<script type="application/json">'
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
        if row.url.lower().startswith(("http:", "https:")):
            name = redacted(row.url)
            name += self._mark(row.url) if name != row.url else ""
        if not is_local(row.url):
            cells = {column: name if _is_url(cell, row.url) else cell for column, cell in cells.items()}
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
            return {field: value for field, value in _data(file.readline()).items() if field in ("thumbnail", "link")}


def write_gallery(layout: TableLayout, rows: Iterable[AnsweredRow], path: Path, output: Path | str) -> None:
    head, _, tail = _INCLUDE.sub(lambda name: _source(name[1]), _source("gallery.html")).partition("<!-- data -->")
    redactor, earlier = _Redactor(), _EarlierPictures(local_copy(output))
    questions = [{"text": redactor.text(it.text), "choices": list(it.choices or ())} for it in layout.questions]
    remaining, look = iter(rows), partial(_picture, job_reader(), output.parent if isinstance(output, Path) else None)
    with open_text(path) as target, ThreadPoolExecutor(_THREADS) as threads:
        target.write(head + _block({"questions": questions, "csvHeader": csv_header(layout.columns)}))
        while some := list(itertools.islice(remaining, _FILES_AT_ONCE)):
            for answered, picture in zip(some, threads.map(look, (row for row, _ in some)), strict=True):
                card = _card(layout, answered, redactor)
                has_answer = not all(answer.error for answer in answered.answers.values())
                target.write(_block(card | (picture or (earlier.of(card["file"]) if has_answer else {}))))
        target.write(tail)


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


def _is_url(cell: object, url: str) -> bool:
    """Hugging Face's data sets keep a URL as the `path` of a struct."""
    return as_text(cell.get("path") if isinstance(cell, dict) else cell).strip() == url


def _shown(answer: Answer) -> Cells:
    fields = {name: getattr(answer, name) for name in ("question", "answer", "probability", "error", "cut", "detail")}
    return {name: value for name, value in fields.items() if value is not None}


def _picture(reader: MediaReader, folder: Path | None, row: Row) -> Json:
    """Nothing for a file that cannot be read, which its answers say already."""
    try:
        return {"thumbnail": _thumbnail(reader, row), "link": link_to(row, reader, folder)}
    except RequestError:
        return {}


def _thumbnail(reader: MediaReader, row: Row) -> str:
    """A data: URL."""
    data = shown_by(row.reader(reader).lease(row.url), row.name).content.data
    tiling = Tiling(fps=1, max_frames=1) if row.kind == "video" else Tiling()
    picture = next(open_item(data, row.name, tiling).frames(_THUMBNAIL_PIXELS))
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(encoded := io.BytesIO(), "WEBP", quality=60)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"


def link_to(row: Row, reader: MediaReader, folder: Path | None) -> str | None:
    """For a page that lies in `folder`, or with None on another machine. None where a link would lead nowhere."""
    if not is_local(row.url):
        return row.url if _is_open_on_the_web(row.url) else None
    if row.content or folder is None:
        return None
    document, page = reader.locate(row.url)
    if not os.path.isfile(path := local_path(document)):  # noqa: PTH113 (a member's long name must not raise)
        return None
    link = _file_link(Path(path), folder.absolute())
    return page_url(link, page) if page else link


def _is_open_on_the_web(url: str) -> bool:
    return url.lower().startswith(("http://", "https://")) and not member_splits(url) and redacted(url) == url


def _file_link(path: Path, folder: Path) -> str:
    """Relative where the two share a folder, so that they can move together."""
    relative, real = os.path.relpath(path, folder), path.resolve()
    # A browser drops a folder for each `..`, even one that is a symbolic link. The system follows the link first.
    is_reliable = (folder / relative).resolve() == Path(os.path.normpath(path)).resolve() == real
    share_a_folder = path.parts[:2] == folder.parts[:2]
    return quote(os.fsencode(relative)) if is_reliable and share_a_folder else real.as_uri()
