"""Answers beside thumbnails, in one HTML file that needs nothing else."""

import base64
import io
import itertools
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib.resources import files as package_files
from pathlib import Path
from typing import TextIO

from ..cache.keys import digest
from ..configs.errors import RequestError
from ..media.items import open_item
from ..media.pages import shown_by
from ..media.pictures import Picture
from ..media.reader import ALLOW_ALL, MediaReader, is_local
from ..media.redaction import redact_within, redacted
from ..models.layout import Tiling
from ..pipeline.responses import Json
from .cells import Row, as_text
from .items import Item
from .links import link_to
from .questions import Answer
from .records import Records
from .spreadsheet import csv_header, csv_line
from .survey import Finding

_THUMBNAIL_PIXELS = 200  # along the longer edge
_THREADS = 4
_FILES_AT_ONCE = 64
_INCLUDE = re.compile(r"/\* include (\S+) \*/")


class _Redactor:
    """A gallery is made to be passed on. Each URL that loses a part gets a number, which tells it from the others.

    A digest would do that too, but it would let a reader try guesses at a short password.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def text(self, text: str) -> str:
        return redact_within(text, self._mark)

    def item(self, item: Item) -> Item:
        """An item on the web is named with its harmless parameters, since they may be all that picks the picture."""
        name, cells = item.name, item.cells
        if item.url.lower().startswith(("http:", "https:")):
            name = redacted(item.url)
            name += self._mark(item.url) if name != item.url else ""
        if not is_local(item.url):
            cells = {column: name if _is_url(cell, item.url) else cell for column, cell in cells.items()}
        return replace(item, name=name, cells=cells)

    def row(self, row: Row, answer: Answer) -> Row:
        """The model's own words stay, unless its question held a secret that it could repeat."""
        spared = answer.answer if self.text(answer.question) == answer.question else None
        texts = {column: text for column, value in row.items() if (text := as_text(value)) != spared}
        return row | {column: safe for column, text in texts.items() if (safe := self.text(text)) != text}

    def _mark(self, url: str) -> str:
        number = self._numbers.setdefault(digest(url.encode(errors="surrogatepass")), len(self._numbers) + 1)
        return f" [redacted {number}]"


def write_gallery(records: Records, findings: Iterable[Finding], target: TextIO, folder: Path | None) -> None:
    """`folder` is where the gallery will lie, or None if that is not on this machine."""
    head, _, tail = _INCLUDE.sub(lambda name: _source(name[1]), _source("gallery.html")).partition("<!-- data -->")
    redactor = _Redactor()
    questions = [{"text": redactor.text(it.text), "choices": list(it.choices or ())} for it in records.questions]
    target.write(head + _block({"questions": questions, "csvHeader": csv_header(records.columns)}))
    remaining, look = iter(findings), partial(_picture, MediaReader(ALLOW_ALL, Path.cwd()).for_job(), folder)
    with ThreadPoolExecutor(_THREADS) as threads:
        while some := list(itertools.islice(remaining, _FILES_AT_ONCE)):
            for finding, picture in zip(some, threads.map(look, (item for item, _ in some)), strict=True):
                target.write(_block(_card(records, finding, redactor) | picture))
    target.write(tail)


def _source(name: str) -> str:
    return (package_files("prefill_pool.asking") / name).read_text(encoding="utf-8")


def _block(data: Json) -> str:
    """Each card has its own, since a browser limits the length of a single string."""
    text = json.dumps(data).replace("<", "\\u003c")
    return f'<script type="application/json">{text}</script>\n'


def _card(records: Records, finding: Finding, redactor: _Redactor) -> Json:
    """Each answer brings its line of CSV, so that a download follows the same rules as `-o OUT.csv`."""
    item = redactor.item(finding.item)
    cells = ((column, redactor.text(as_text(item.cells.get(column)))) for column in records.carried)
    rows = []
    for (place, answer), row in zip(
        finding.answers.items(), records.rows([Finding(item, finding.answers)]), strict=True
    ):
        line = csv_line(records.columns, redactor.row(row, answer))
        rows.append({"place": place, "csv": line} | redactor.row(_shown(answer), answer))
    return {
        "file": item.name,
        "cells": [(column, text) for column, text in cells if text.strip() not in ("", item.name)],
        "rows": rows,
    }


def _is_url(cell: object, url: str) -> bool:
    """Hugging Face's data sets keep a URL as the `path` of a struct."""
    return as_text(cell.get("path") if isinstance(cell, dict) else cell).strip() == url


def _shown(answer: Answer) -> Row:
    fields = {name: getattr(answer, name) for name in ("question", "answer", "probability", "error", "cut", "detail")}
    return {name: value for name, value in fields.items() if value is not None}


def _picture(reader: MediaReader, folder: Path | None, item: Item) -> Json:
    """Nothing for a file that cannot be read, which its answers say already."""
    try:
        return {"thumbnail": _thumbnail(reader, item), "link": link_to(item, reader, folder)}
    except RequestError:
        return {}


def _thumbnail(reader: MediaReader, item: Item) -> str:
    """A data: URL."""
    data = item.data or shown_by(reader.lease(item.url), item.name).content.data
    if item.kind == "video":
        picture = next(open_item(data, item.name, Tiling(fps=1, max_frames=1)).frames())
    else:
        picture = Picture(data, item.name).preview(_THUMBNAIL_PIXELS)
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(encoded := io.BytesIO(), "WEBP", quality=60)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
