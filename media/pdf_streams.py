"""Tells whether a PDF's stream decodes whole. pdfium draws as much as it can decode, and fills in the rest."""

import math
import re
import zlib
from itertools import zip_longest
from typing import Any

import pikepdf

from .jpeg_ends import JPEG_START, with_end_mended
from .pdf_bilevel import is_whole_fax, is_whole_jbig2

_FULL_NAMES = {"/Fl": "/FlateDecode", "/DCT": "/DCTDecode", "/CCF": "/CCITTFaxDecode", "/LZW": "/LZWDecode"}
_FULL_NAMES |= {"/RL": "/RunLengthDecode", "/A85": "/ASCII85Decode", "/AHx": "/ASCIIHexDecode"}
_COMPONENTS = {"/DeviceRGB": 3, "/CalRGB": 3, "/Lab": 3, "/DeviceCMYK": 4}
_FLUSH = b"\0\0\xff\xff"  # Some producers end a Flate stream with this, and never finish it.
_JPEG_END = b"\xff\xd9"  # of JPEG 2000 too


class _Damaged(Exception):
    pass


def is_whole(entries: Any, data: bytes) -> bool:
    """`entries` is the stream's dictionary, and `data` is as the file has it. Faults that cost no pixel pass."""
    filters = [_FULL_NAMES.get(str(name), str(name)) for name in listed(entries.get("/Filter"))]
    try:
        for name, given in zip_longest(filters, listed(entries.get("/DecodeParms"))[: len(filters)]):
            options = given if isinstance(given, pikepdf.Dictionary) else pikepdf.Dictionary()
            match name:
                case "/DCTDecode":
                    return _is_whole_jpeg(data)
                case "/JPXDecode":
                    return _is_whole_jpeg_2000(data)
                case "/CCITTFaxDecode" if is_picture(entries):
                    return is_whole_fax(data, _least_rows(entries), options)
                case "/JBIG2Decode" if is_picture(entries):
                    return is_whole_jbig2(data, (int(entries.Width), int(entries.Height)), options)
                case "/FlateDecode":
                    data, is_finished = _inflated(data, entries)
                    if not (is_finished or (is_picture(entries) and _ends_with_a_row(data, entries))):
                        return False
                case "/LZWDecode" | "/RunLengthDecode":
                    data = _decoded(data, name, **{"EarlyChange": 0} if options.get("/EarlyChange") == 0 else {})
                    if is_picture(entries) and name == filters[-1] and not _ends_with_a_row(data, entries):
                        return False
                case "/ASCII85Decode" | "/ASCIIHexDecode":
                    data = _decoded(data, name)
                case "/Crypt":
                    pass
                case _:
                    return False
    except (_Damaged, zlib.error):
        return False
    return not is_picture(entries) or len(data) >= _row_bytes(entries) * _least_rows(entries)


def is_picture(entries: Any) -> bool:
    return "/Width" in entries and "/Height" in entries


def listed(value: Any) -> list[Any]:
    """PDF lets one object stand for an array of one."""
    return list(value) if isinstance(value, pikepdf.Array) else [] if value is None else [value]


def _least_rows(picture: Any) -> int:
    """Some producers leave out the last row."""
    return max(1, int(picture.Height) - 1)


def _ends_with_a_row(pixels: bytes, picture: Any) -> bool:
    """Where there is no checksum, damage shows in the length. A predictor adds a byte to each row."""
    return any(len(pixels) % max(1, _row_bytes(picture) + extra) <= 2 for extra in (0, 1))


def _row_bytes(picture: Any) -> int:
    family, *details = listed(picture.get("/ColorSpace")) or [None]
    components = _COMPONENTS.get(str(family), 1)
    if details and family in ("/ICCBased", "/DeviceN"):
        components = int(details[0].N) if family == "/ICCBased" else len(details[0])
    bits = 1 if picture.get("/ImageMask") is True else components * int(picture.get("/BitsPerComponent", 1))
    return math.ceil(int(picture.Width) * bits / 8)


def _decoded(data: bytes, name: str, **options: int) -> bytes:
    with pikepdf.new() as scratch:
        stream = scratch.make_stream(data, Filter=pikepdf.Name(name), DecodeParms=options or None)
        try:
            return stream.read_bytes(pikepdf.StreamDecodeLevel.all)
        except (pikepdf.PdfError, pikepdf.DataDecodingError, RuntimeError):
            raise _Damaged from None


def _inflated(data: bytes, entries: Any) -> tuple[bytes, bool]:
    """The data, and whether it has an end. qpdf overlooks a wrong checksum, and zlib refuses an absent one."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated, checksum = inflater.decompress(data[2:]), inflater.unused_data[:4]
    if data and (data[0] & 0x0F != zlib.DEFLATED or int.from_bytes(data[:2]) % 31):
        raise _Damaged
    # Some tools edit a font and keep its checksum. Damage would all but surely change its length.
    is_whole_font = entries.get("/Length1") in (len(inflated), len(inflated) + 1)
    if len(checksum) == 4 and not is_whole_font and int.from_bytes(checksum) not in (0, zlib.adler32(inflated)):
        raise _Damaged
    return inflated, inflater.eof or not data.strip() or data.rstrip().endswith(_FLUSH)


def _is_whole_jpeg_2000(data: bytes) -> bool:
    """Whether its last tile runs up to the end marker, which only padding or another box may follow."""
    _, start_of_tile, tile = data.rpartition(b"\xff\x90\0\x0a")
    _, end, rest = tile[8:].partition(_JPEG_END)
    return bool(start_of_tile and end and re.match(rb"[\0\s]*\Z|\0...[a-z][a-z0-9 ]{3}", rest, re.DOTALL))


def _is_whole_jpeg(data: bytes) -> bool:
    """qpdf refuses all that libjpeg warns of. That is harmless if the pixels and the data end about together."""
    try:
        return bool(_decoded(data, "/DCTDecode"))
    except _Damaged:
        bare = data[data.find(JPEG_START) :].rstrip(b"\0\r\n ").removesuffix(_JPEG_END).rstrip(b"\0")
        spare_bytes = 16 + len(bare) // 500  # Some scanners leave that much after the last pixel.
        # A whole scan can end in a zero or two.
        return bool(with_end_mended(bare + bytes(3))) and not with_end_mended(bare[:-spare_bytes])
