"""Answers beside thumbnails, in one HTML file that needs nothing else."""

import base64
import dataclasses
import io
import itertools
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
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
from .items import Item
from .questions import Answer
from .survey import Finding

_THUMBNAIL_PIXELS = 200  # along the longer edge
_THREADS = 4
_FILES_AT_ONCE = 64


def write_gallery(findings: Iterable[Finding], target: TextIO) -> None:
    """One block of JSON for each file, since a browser limits the length of a single string."""
    page = (package_files("prefill_pool.asking") / "gallery.html").read_text(encoding="utf-8")
    head, _, tail = page.partition("<!-- files -->")
    remaining, draw = iter(findings), partial(_thumbnail, MediaReader(ALLOW_ALL, Path.cwd()).for_job())
    target.write(head)
    with ThreadPoolExecutor(_THREADS) as threads:
        while some := list(itertools.islice(remaining, _FILES_AT_ONCE)):
            for finding, thumbnail in zip(some, threads.map(draw, (item for item, _ in some)), strict=True):
                answers = list(map(_shown, finding.answers.values()))
                data = json.dumps({"thumbnail": thumbnail, "answers": answers}).replace("<", "\\u003c")
                target.write(f'<script type="application/json">{data}</script>\n')
    target.write(tail)


def _shown(answer: Answer) -> dict[str, object]:
    return dataclasses.asdict(answer) | {"cut": answer.cut} | ({"detail": answer.detail} if answer.detail else {})


def _thumbnail(reader: MediaReader, file: Item) -> str | None:
    """A data: URL. None for a file that cannot be read, which its answers say already."""
    try:
        data = file.data or shown_by(reader.lease(file.url), file.name).content.data
        if file.kind == "video":
            picture = next(open_item(data, file.name, Tiling(fps=1, max_frames=1)).frames())
        else:
            picture = Picture(data, file.name).preview(_THUMBNAIL_PIXELS)
    except RequestError:
        return None
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.save(encoded := io.BytesIO(), "WEBP", quality=60)
    return f"data:image/webp;base64,{base64.b64encode(encoded.getvalue()).decode()}"
