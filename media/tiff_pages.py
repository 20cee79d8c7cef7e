"""Finds the pages of a TIFF, and opens any one of them as if it were the first."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image

from ..configs.errors import RequestError
from ..storage.content import MAX_PIXELS
from .camera_raw import is_camera_raw
from .pictures import TOO_MANY_PIXELS, Picture, picture_bytes


class _Form(NamedTuple):
    """How a TIFF writes its numbers, as `struct` formats."""

    order: str
    offset: str
    entry_count: str
    first_link_at: int  # where the header says where the first directory is


_FORMS = {
    b"II*\0": _Form("<", "I", "H", 4),
    b"MM\0*": _Form(">", "I", "H", 4),
    b"II+\0": _Form("<", "Q", "Q", 8),  # BigTIFF
    b"MM\0+": _Form(">", "Q", "Q", 8),
}
_NEW_SUBFILE_TYPE, _SUBFILE_TYPE, _SHORT, _LONG = 254, 255, 3, 4
_REDUCED_OR_MASK = 0b101  # bits of the new subfile type
_REDUCED = 2  # as the old one says it
_ENTRIES_SEARCHED = 8  # They are sorted by tag, and no standard tag is lower than these two.


def is_tiff(data: bytes) -> bool:
    return data[:4] in _FORMS


class Tiff:
    def __init__(self, data: bytes, max_pages: int) -> None:
        """Pages are counted no further than one past `max_pages`."""
        self._data, self._form = data, _FORMS[data[:4]]
        self._directories = list(self._find_pages(max_pages + 1))
        # Camera RAW has directories for its previews, and is refused as one picture.
        self.page_count = 1 if is_camera_raw(io.BytesIO(data)) else max(1, len(self._directories))

    def draw(self, page: int) -> Image.Image:
        """Pillow's own `seek` walks the file from its start, and keeps some of what it met on the way."""
        form = self._form
        header = self._data[: form.first_link_at] + struct.pack(form.order + form.offset, self._directories[page - 1])
        try:
            picture = Image.open(_Relinked(self._data, header), formats=["TIFF"])
            if picture.width * picture.height > MAX_PIXELS:
                raise Image.DecompressionBombError
        except Image.DecompressionBombError:
            raise ValueError(TOO_MANY_PIXELS) from None
        except Exception:  # damaged files make Pillow raise nearly anything
            raise ValueError("this page is damaged, cut off, or of a kind of TIFF that is not read") from None
        try:
            drawn = Image.open(io.BytesIO(picture_bytes(picture, "it")))
            if drawn.getcolors(1):  # Pillow leaves a page blank if libtiff refuses it, unless it truly is the first.
                return next(Picture(header + self._data[len(header) :], "it").frames())
            return drawn
        except RequestError as error:
            raise ValueError(error.message.removeprefix("cannot read it: ")) from None

    def _find_pages(self, max_directories: int) -> Iterator[int]:
        """Where each page's directory is. One that the file has lost counts too, so that it fails and is not missed."""
        order, offset, entry_count, link_at = self._form
        entry_bytes, seen = struct.calcsize(f"{order}HH2{offset}"), {0}
        while len(seen) <= max_directories and (directory := self._number(offset, link_at) or 0) not in seen:
            seen.add(directory)
            count, first = self._number(entry_count, directory), directory + struct.calcsize(order + entry_count)
            if count is None:
                yield directory
                return
            link_at = first + count * entry_bytes
            if count and not any(map(self._says_no_page, range(first, link_at, entry_bytes)[:_ENTRIES_SEARCHED])):
                yield directory

    def _says_no_page(self, entry_at: int) -> bool:
        """Thumbnails, the levels of a pyramid and masks have directories too."""
        if (tag := self._number("H", entry_at)) not in (_NEW_SUBFILE_TYPE, _SUBFILE_TYPE):
            return False
        kind = {_SHORT: "H", _LONG: "I"}.get(self._number("H", entry_at + 2) or 0, self._form.offset)
        value = self._number(kind, entry_at + 4 + struct.calcsize("=" + self._form.offset)) or 0
        return bool(value & _REDUCED_OR_MASK) if tag == _NEW_SUBFILE_TYPE else value == _REDUCED

    def _number(self, kind: str, at: int) -> int | None:
        """The number at that offset, or None past the end of the file."""
        if at + struct.calcsize(self._form.order + kind) > len(self._data):
            return None
        return int(struct.unpack_from(self._form.order + kind, self._data, at)[0])


class _Relinked(io.BytesIO):
    """A file that reads as if it had another header. Its bytes are not copied."""

    def __init__(self, data: bytes, header: bytes) -> None:
        super().__init__(data)
        self._header = header

    def read(self, size: int | None = -1, /) -> bytes:
        in_header, data = self._header[self.tell() :], super().read(size)
        return in_header[: len(data)] + data[len(in_header) :] if in_header else data
