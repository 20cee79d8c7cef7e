"""What Pillow does not tell of an AVIF's header."""

import contextlib
import io
import math
import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import IO

Rectangle = tuple[int, int, int, int]  # left, top, right and bottom

_MAX_BOXES = 4096  # side by side
_UNSPECIFIED = 2  # as a colour code


def header_of(file: IO[bytes]) -> dict[bytes, bytes]:
    """The boxes that describe the picture, by their kinds. Moves the position."""
    return {kind: file.read(length) for kind, length in _boxes(file) if kind in (b"ftyp", b"meta", b"moov")}


def crop_box(file: IO[bytes], size: tuple[int, int]) -> Rectangle | None:
    """The crop of a stored picture of this size. None if it is whole, or invalid, as viewers then show all."""
    try:
        crop = dict(_properties(header_of(file)[b"meta"]))[b"clap"]
        width, height, across, down = (Fraction(*pair) for pair in struct.iter_unpack(">iI", crop))
    except (LookupError, ValueError, ZeroDivisionError, struct.error):
        return None
    # The offsets are those of its centre from the picture's.
    left, top = math.floor((size[0] - width) / 2 + across), math.floor((size[1] - height) / 2 + down)
    box = left, top, right, bottom = left, top, left + round(width), top + round(height)
    return box if 0 <= left < right <= size[0] and 0 <= top < bottom <= size[1] and box != (0, 0, *size) else None


def colour_codes(file: IO[bytes]) -> tuple[int, int]:
    """The codes of the picture's primaries and its transfer curve, as in ITU-T H.273."""
    with contextlib.suppress(LookupError, struct.error):
        for kind, body in _properties(header_of(file)[b"meta"]):
            if kind == b"colr" and body.startswith(b"nclx"):
                return struct.unpack_from(">HH", body, 4)
    return _UNSPECIFIED, _UNSPECIFIED


def _properties(meta: bytes) -> list[tuple[bytes, bytes]]:
    """The properties of the primary item. A thumbnail or a gain map has its own."""
    parts = dict(_children(meta[4:]))
    primary, groups = int.from_bytes(parts[b"pitm"][4:]), _children(parts[b"iprp"])
    listed = _children(dict(groups)[b"ipco"])
    places = (place for kind, body in groups if kind == b"ipma" for place in _places(body, primary))
    return [listed[place - 1] for place in places if place]


def _places(associations: bytes, item: int) -> Iterator[int]:
    """The places of an item's properties in the list of all, counted from 1."""
    id_bytes, place_bytes, start = 4 if associations[0] else 2, 1 + (associations[3] & 1), 8
    while start < len(associations):
        first = start + id_bytes + 1
        end = first + associations[first - 1] * place_bytes
        if int.from_bytes(associations[start : first - 1]) == item:
            for at in range(first, end, place_bytes):  # The top bit says whether the property is essential.
                yield int.from_bytes(associations[at : at + place_bytes]) % (1 << 8 * place_bytes - 1)
            return
        start = end


def _children(body: bytes) -> list[tuple[bytes, bytes]]:
    file = io.BytesIO(body)
    return [(kind, file.read(length)) for kind, length in _boxes(file)]


def _boxes(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Each box's kind and the length of its body, with the file at the start of that body."""
    start, file_bytes = 0, file.seek(0, io.SEEK_END)
    for _ in range(_MAX_BOXES):
        file.seek(start)
        head = file.read(8)
        length = int.from_bytes(head[:4]) or file_bytes - start
        end = start + (int.from_bytes(file.read(8)) if length == 1 else length)
        if len(head) < 8 or not file.tell() <= end <= file_bytes:
            return
        yield head[4:], end - file.tell()
        start = end
