"""Mends files that Pillow refuses although all their pixels are there."""

import zlib

from PIL import PngImagePlugin

from .jpeg_ends import JPEG_START, with_end_mended

_PNG_START = b"\x89PNG\r\n\x1a\n"
_TEXTS = (b"tEXt", b"zTXt", b"iTXt")
_MAX_TEXTS = 32  # each within Pillow's limit for one, and so together within its limit for all
_BEARING_ON_PIXELS = (b"tRNS", b"eXIf", b"acTL", b"fcTL", b"fdAT")  # of the chunks that PNG calls ancillary
_BEARING_ON_COLOURS = (b"sRGB", b"gAMA", b"cHRM")  # A profile and cICP are read from the file as it came.


def mended(data: bytes) -> bytes | None:
    """The file as Pillow would take it, or None where no remedy is known."""
    if data.startswith(_PNG_START):
        return _without_bad_metadata(data)
    return with_end_mended(data) if data.startswith(JPEG_START) else None


def _without_bad_metadata(png: bytes) -> bytes | None:
    view, kept, start, texts = memoryview(png), bytearray(_PNG_START), len(_PNG_START), 0
    while (end := start + 12 + int.from_bytes(png[start : start + 4])) <= len(png):
        kind, chunk = png[start + 4 : start + 8], view[start:end]
        if not kind.isalpha():
            break
        is_needed = kind[:1].isupper() or kind in _BEARING_ON_PIXELS
        is_needed |= kind in _BEARING_ON_COLOURS and _has_right_checksum(chunk)
        texts += kind in _TEXTS
        if is_needed or (kind in _TEXTS and texts <= _MAX_TEXTS and _is_sound_text(kind, chunk)):
            kept += chunk
        start = end
    kept += view[start:]
    return bytes(kept) if len(kept) < len(png) else None


def _has_right_checksum(chunk: memoryview) -> bool:
    return zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])


def _is_sound_text(kind: bytes, chunk: memoryview) -> bool:
    """Undamaged text is worth keeping, since it may hold the picture's orientation."""
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    if len(chunk) > limit or not _has_right_checksum(chunk):
        return False
    after_keyword = bytes(chunk[8:-4]).partition(b"\0")[2]
    if kind == b"tEXt" or (kind == b"iTXt" and after_keyword.startswith(b"\0")):  # not compressed
        return True
    packed = after_keyword[1:] if kind == b"zTXt" else after_keyword[2:].split(b"\0", 2)[-1]
    try:
        return len(zlib.decompressobj().decompress(packed, limit)) < limit
    except zlib.error:
        return False
