"""Rows from what a program holds in its hands: paths, URLs, bytes, Pillow images and arrays of pixels."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...configs.errors import RequestError, SetupError
from ...media.pages import PageRanges, is_pdf, page_count
from ...media.pictures import Picture, picture_bytes
from ...storage.addresses import page_url
from ...storage.content import content_of
from ...storage.reader import ALLOW_ALL, MediaReader, is_local, media_name
from ..rows import NO_VIDEO, Row
from .folder import Walk
from .references import Reference, kind_by_name

log = logging.getLogger(__name__)

Medium = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]
Media = Medium | Iterable[Medium | tuple[object, Medium]]  # a pair is a caller's id and its item

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA


def is_folder(media: object) -> bool:
    return isinstance(media, str | os.PathLike) and os.path.isdir(media)  # noqa: PTH112  (Path's raises on a long URL)


def rows_of(media: Media, kinds: Collection[str]) -> Iterator[Row]:
    """As lazily as `media` gives them. A caller's id is the row's cell `file`."""
    if isinstance(media, str | os.PathLike) and is_folder(media):
        yield from _in_folder(Path(media), kinds)
        return
    is_one = isinstance(media, str | os.PathLike | bytes | Image.Image) or (_holds_pixels(media) and media.ndim < 4)
    items: Any = [media] if is_one else media
    for index, item in enumerate(items):
        id_, medium = item if isinstance(item, tuple) and len(item) == 2 else (None, item)
        row = row_of(medium, f"item {index}", kinds)
        yield row if id_ is None else row._replace(cells={"file": str(id_)})


def row_of(medium: object, name: str, kinds: Collection[str]) -> Row:
    """`name` is for a medium that has none."""
    if medium is None:  # an empty cell, which must not end a whole table
        return Row.unread(name, "it is None")
    if isinstance(medium, Image.Image) or _holds_pixels(medium):
        try:
            picture = medium if isinstance(medium, Image.Image) else _picture_of(medium, name)
            return Row(name, name, name, content=content_of(picture_bytes(picture, name)))
        except RequestError as error:
            return Row(name, name, "", fault=error.message)
    if isinstance(medium, bytes):
        is_video = "video" in kinds and not _is_picture(medium)
        return Row(name, name, name, "video" if is_video else "image", content=content_of(medium))
    if isinstance(medium, str) and not is_local(medium):
        return Row(name := media_name(medium), name, medium, kind_by_name(name))
    if isinstance(medium, str | os.PathLike):
        reference = Reference.parse(os.fspath(medium), Path.cwd())
        name, url = reference.name(str(path := Path(reference.file))), reference.url(path.absolute().as_uri())
        return Row(name, name, url, kind_by_name(name))
    raise TypeError(f"{name} is a {type(medium).__name__}, not a path, bytes, a Pillow image or an array of pixels")


def read_now(row: Row, pages: PageRanges | None) -> Iterator[Row]:
    """The row with its file's bytes, or those of its `pages` that it has. A program may write that file anew next."""
    try:
        if row.url and not row.fault:
            lease = row.reader(MediaReader(ALLOW_ALL, Path.cwd())).lease(row.url)
            url = row.url.strip() if lease.page else row.url
            row = row._replace(url=url, content=lease.content, page=lease.page, segment=None)  # It is cut out already.
            if pages and row.kind == "image" and lease.page is None:
                yield from _pages(row, page_count(lease.content, row.name), is_pdf(lease.content.data), pages)
                return
    except RequestError as error:
        row = row._replace(url="", content=None, fault=error.message.replace(media_name(row.url), row.name))
    yield row


def _pages(row: Row, count: int, is_document: bool, pages: PageRanges) -> Iterator[Row]:
    if (is_document or count > 1) and not any(pages.within(count)):
        log.warning("Passing over %s: its last page is %d", row.cells.get("file", row.name), count)
    elif count == 1:
        yield row
    else:
        for page in pages.within(count):
            yield row.at_page(page)._replace(cells={name: page_url(str(id_), page) for name, id_ in row.cells.items()})


def _in_folder(folder: Path, kinds: Collection[str]) -> Iterator[Row]:
    rows = list((walk := Walk()).folder(folder))
    walk.report()
    if not rows:
        raise walk.nothing_in(folder)
    if not any(row.kind in kinds for row in rows):
        raise SetupError(f"there are only videos, and {NO_VIDEO}")
    return (row.for_model(kinds) for row in rows)


def _holds_pixels(value: object) -> TypeGuard[NDArray[Any]]:
    """Other arrays hold items, such as the paths in a data frame's column."""
    return isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.shape != (0,)


def _picture_of(pixels: NDArray[Any], name: str) -> Image.Image:
    """Another layout or range could only be guessed at, and a wrong guess would give a wrong answer."""
    if not pixels.size or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)):
        shapes = "(height, width) or (height, width, 1, 3 or 4)"
        raise RequestError(f"cannot read {name}: its shape is {pixels.shape}, not {shapes}")
    if pixels.dtype.kind in "bf" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise RequestError(f"cannot read {name}: its {pixels.dtype} values are neither uint8 nor floats from 0 to 1")
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _is_picture(data: bytes) -> bool:
    with contextlib.suppress(RequestError):
        return is_pdf(data) or bool(Picture(data, "").size)
    return False
