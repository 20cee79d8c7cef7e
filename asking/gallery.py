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

from ..configs.errors import RequestError
from ..media.items import open_item
from ..media.pages import shown_by
from ..media.pictures import Picture
from ..media.reader import ALLOW_ALL, MediaReader
from ..models.layout import Tiling
from ..pipeline.responses import Json
from .cells import as_text
from .items import Item
from .links import is_private, link_to
from .questions import Answer
from .records import Records
from .spreadsheet import csv_header, csv_line
from .survey import Finding

_THUMBNAIL_PIXELS = 200  # along the longer edge
_THREADS = 4
_FILES_AT_ONCE = 64
_INCLUDE = re.compile(r"/\* include (\S+) \*/")


def write_gallery(records: Records, findings: Iterable[Finding], target: TextIO, folder: Path | None) -> None:
    """`folder` is where the gallery will lie, or None if that is not on this machine."""
    head, _, tail = _INCLUDE.sub(lambda name: _source(name[1]), _source("gallery.html")).partition("<!-- data -->")
    questions = [{"text": it.text, "choices": list(it.choices or ())} for it in records.questions]
    target.write(head + _block({"questions": questions, "csvHeader": csv_header(records.columns)}))
    remaining, look = iter(findings), partial(_picture, MediaReader(ALLOW_ALL, Path.cwd()).for_job(), folder)
    with ThreadPoolExecutor(_THREADS) as threads:
        while some := list(itertools.islice(remaining, _FILES_AT_ONCE)):
            for finding, picture in zip(some, threads.map(look, (item for item, _ in some)), strict=True):
                target.write(_block(_card(records, finding) | picture))
    target.write(tail)


def _source(name: str) -> str:
    return (package_files("prefill_pool.asking") / name).read_text(encoding="utf-8")


def _block(data: Json) -> str:
    """Each card has its own, since a browser limits the length of a single string."""
    text = json.dumps(data).replace("<", "\\u003c")
    return f'<script type="application/json">{text}</script>\n'


def _card(records: Records, finding: Finding) -> Json:
    """Each answer brings its line of CSV, so that a download follows the same rules as `-o OUT.csv`."""
    item = _fit_to_share(finding.item)
    cells = ((column, as_text(item.cells.get(column))) for column in records.carried)
    lines = (csv_line(records.columns, row) for row in records.rows([Finding(item, finding.answers)]))
    return {
        "file": item.name,
        "cells": [(column, text) for column, text in cells if text.strip() not in ("", item.name)],
        "rows": [_row(place, it, line) for (place, it), line in zip(finding.answers.items(), lines, strict=True)],
    }


def _fit_to_share(item: Item) -> Item:
    if not is_private(item.url):
        return item
    cells = {column: item.name if item.url in as_text(cell) else cell for column, cell in item.cells.items()}
    return replace(item, cells=cells)


def _row(place: int, answer: Answer, line: str) -> Json:
    shown = {name: getattr(answer, name) for name in ("question", "answer", "probability", "error", "cut", "detail")}
    return {"place": place, "csv": line} | {name: value for name, value in shown.items() if value is not None}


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
