"""Tells from a file's header whether the pool's entry for it shows the pixels that vLLM would decode.

Where the pool has come to decode a file otherwise than Pillow does, as when it converts colours to sRGB, the name of
that correction enters the file's digest. Tickets are made without corrections, so they never lead to such an entry.
This module checks for the differences that a digest may not show.
"""

import io
import re

from PIL import Image, ImageOps

# The pool crops, stretches or rescales some files of other formats and modes, where vLLM does not.
_FORMATS = ("JPEG", "PNG", "WEBP")
_MODES = ("RGB", "L", "P", "1", "CMYK")
_PNG_DEPTH_AT = 24
_PNG_ORIENTATION_CHUNK = re.compile(rb"eXIf|(tEXt|zTXt|iTXt)(exif|xmp|Raw profile|XML:)")


def decodes_alike(data: bytes) -> bool:
    """It may say no too often. Transparency is a no, since the two blend it by different formulas."""
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.mode not in _MODES or picture.has_transparency_data:
                return False
            if picture.format == "PNG" and (data[_PNG_DEPTH_AT] == 16 or _may_have_late_metadata(picture, data)):
                return False
            sample = Image.new("L", (1, 1))
            sample.info = picture.info.copy()
            ImageOps.exif_transpose(sample)  # vLLM's way of turning fails on some metadata, and then turns nothing.
            return True
    except Exception:  # A damaged header makes Pillow raise nearly anything, and vLLM will report the file.
        return False


def _may_have_late_metadata(png: Image.Image, data: bytes) -> bool:
    """Whether chunks after the pixels, which the header does not show, may count in either engine."""
    pool_looks_for_exif = b"eXIf" in data and "exif" not in png.info
    return pool_looks_for_exif or bool(_PNG_ORIENTATION_CHUNK.search(data, data.find(b"IDAT")))
