"""Tells whether a PDF's black-and-white scan is whole. Neither a fax (CCITT) nor JBIG2 has a checksum.

Damage puts a decoder out of step, so that it meets a wrong code, or does not end where the data does.
"""

import io
import os
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pikepdf
import pypdfium2  # type: ignore[import-untyped]

_NOISE = bytes(range(0x35, 0x75))
_FAX_ENDING_BYTES = 24  # End codes and padding may fill that much.
_PAGE_SEGMENT, _GENERIC_REGIONS = 48, (38, 39)
_REGION_HEADER = struct.Struct(">II9xB")  # width, height, and the flags of a generic region
_UNKNOWN_LENGTH = 0xFFFFFFFF
_END_OF_ARITHMETIC = b"\xff\xac"
_ONES = b"\xff\x7f" * 8  # as a decoder supplies them after that end
_MAX_INK_IN_A_BLANK = 0.02
_LEAST_REGION_BYTES = 64  # A smaller one is blank, and its last bytes need not matter.


def is_whole_fax(data: bytes, rows: int, options: Any) -> bool:
    scheme, is_aligned = int(options.get("/K", 0)), options.get("/EncodedByteAlign") is True
    size = int(options.get("/Columns", 1728)), min(rows, int(options.get("/Rows", 0)) or rows)
    if scheme < 0 and not is_aligned:
        return _has_only_valid_codes(data, size, compression=4)
    if scheme == 0 and is_aligned and int.from_bytes(data[:2]) >= 32:
        return _has_only_valid_codes(data, size, compression=2)
    if scheme >= 0 and int.from_bytes(data[:2]) < 32:  # It starts with the code that parts its lines.
        return _has_only_valid_codes(data, size, compression=3, is_2d=scheme > 0)
    # TIFF has no such layout.
    known = {"/K": scheme, "/EncodedByteAlign": is_aligned, "/Columns": size[0]}
    decoded, bare = partial(_pixels, "/CCITTFaxDecode", known), data.rstrip(b"\0\r\n ")
    if decoded(size, data) != decoded(size, data + _NOISE):
        return False
    size = size[0], size[1] + 1  # with the last row, which may be left out
    return len(bare) <= _FAX_ENDING_BYTES or decoded(size, data) != decoded(size, bare[:-_FAX_ENDING_BYTES] + _NOISE)


def is_whole_jbig2(data: bytes, size: tuple[int, int], options: Any) -> bool:
    try:
        segments = list(_segments(data))
    except struct.error:  # pdfium takes a header that it cannot read for the end of the picture.
        return False
    if not any(kind == _PAGE_SEGMENT for kind, _, _ in segments) or segments[-1][2] > len(data):
        return False
    decoded = partial(_pixels, "/JBIG2Decode", {"/JBIG2Globals": options.get("/JBIG2Globals")}, size)
    drawing = [segment for segment in segments if segment[0] < _PAGE_SEGMENT]
    for kind, start, end in drawing:
        if kind in _GENERIC_REGIONS and end - start >= _LEAST_REGION_BYTES:
            width, height, flags = _REGION_HEADER.unpack_from(data, start)
            if flags & 1:  # It is coded as a fax is.
                if not _has_only_valid_codes(data[start + _REGION_HEADER.size : end], (width, height), compression=4):
                    return False
            elif len(drawing) == 1:  # or else another region could paint over this one
                return _ends_with_its_pixels(decoded, data, start, end)
    return decoded(data) is not None


def _ends_with_its_pixels(decoded: Callable[[bytes], bytes | None], jbig2: bytes, start: int, end: int) -> bool:
    """An arithmetic code has no wrong codes. Its last bytes must matter, and any after them must not."""
    if (at := jbig2.rfind(_END_OF_ARITHMETIC, start, end)) < end - 8 or (pixels := decoded(jbig2)) is None:
        return False

    def with_code(code: bytes) -> bytes | None:
        region = code + jbig2[at:end]
        return decoded(jbig2[: start - 4] + len(region).to_bytes(4) + region + jbig2[end:])

    if with_code(jbig2[start : at - 8] + _NOISE) == pixels:
        return False
    longer = with_code(jbig2[start:at] + _ONES + _NOISE) or b""
    # An encoder may leave out the code of a blank foot.
    foot = pixels[len(os.path.commonprefix([pixels, longer])) :]  # noqa: RUF071  (a byte for each pixel)
    return min(foot.count(0), foot.count(255)) <= _MAX_INK_IN_A_BLANK * len(foot)


def _segments(jbig2: bytes) -> Iterator[tuple[int, int, int]]:
    """The type of each JBIG2 segment, and where its data starts and ends."""
    end = 0
    while jbig2[end : end + 11].strip(b"\0\r\n "):
        number, flags, referred = struct.unpack_from(">IBI", jbig2, end)
        count, count_bytes = referred >> 29, 1
        if count == 7:
            count = referred & 0x1FFFFFFF
            count_bytes = 5 + count // 8
        number_bytes, page_bytes = 1 if number <= 256 else 2 if number <= 65536 else 4, 4 if flags & 0x40 else 1
        start = end + 5 + count_bytes + count * number_bytes + page_bytes + 4
        (length,) = struct.unpack_from(">I", jbig2, start - 4)
        if length == _UNKNOWN_LENGTH:
            return
        yield flags & 0x3F, start, (end := start + length)


def _has_only_valid_codes(fax: bytes, size: tuple[int, int], compression: int, is_2d: bool = False) -> bool:
    """FFmpeg's is the one decoder at hand that stops at a wrong code. It reads a fax as the strip of a TIFF."""
    import av  # Few pages need these, and they would slow every start.
    from PIL import TiffImagePlugin

    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: size[0], 257: size[1], 258: 1, 259: compression, 262: 0, 292: int(is_2d)})
    tags.update({273: 0, 278: size[1], 279: len(fax)})  # The one strip follows the directory.
    tags.save(tiff := io.BytesIO())
    decoder = av.CodecContext.create("tiff", "r")
    decoder.options, decoder.thread_count = {"err_detect": "explode"}, 1
    try:
        return bool(decoder.decode(av.Packet(tiff.getvalue() + fax)))
    except av.FFmpegError:
        return False


def _pixels(filter: str, options: dict[str, Any], size: tuple[int, int], data: bytes) -> bytes | None:
    """A picture's pixels as pdfium decodes them in a file of their own, or None if it cannot."""
    with pikepdf.new() as alone:
        picture = alone.make_stream(data, Subtype=pikepdf.Name.Image, Width=size[0], Height=size[1], ImageMask=True)
        picture.Filter, picture.DecodeParms = (
            pikepdf.Name(filter),
            {
                key: alone.copy_foreign(value) if isinstance(value, pikepdf.Stream) else value
                for key, value in options.items()
                if isinstance(value, int | pikepdf.Stream)
            },
        )
        page = alone.add_blank_page()
        page.Contents = alone.make_stream(page.add_resource(picture, pikepdf.Name.XObject).unparse() + b" Do")
        alone.save(file := io.BytesIO())
    try:
        return bytes(next(pypdfium2.PdfDocument(file.getvalue())[0].get_objects()).get_bitmap().buffer)
    except pypdfium2.PdfiumError:
        return None
