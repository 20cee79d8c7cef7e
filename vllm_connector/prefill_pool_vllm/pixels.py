"""Tells from a file's header whether vLLM and the pool make the same pixels of it."""

import io
import re

from PIL import Image, ImageOps

from .pool.media.geometry import Geometry
from .pool.media.jpeg_ends import without_zero_fill
from .pool.media.profiles import conversion_of

# The pool crops, stretches or rescales some files of other formats and modes, where vLLM does not.
_FORMATS = ("JPEG", "PNG", "WEBP")
_MODES = ("RGB", "L", "P", "1", "CMYK")
_PNG_DEPTH_AT = 24
_PNG_ORIENTATION_CHUNK = re.compile(rb"eXIf|(tEXt|zTXt|iTXt)(exif|xmp|Raw profile|XML:)")


def decodes_alike(data: bytes) -> bool:
    """It may say no too often. Transparency is a no, since the two blend it by different formulas.

    Every file whose digest has a correction in the pool must be a no, since tickets are made without one.
    """
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            if picture.mode not in _MODES or picture.has_transparency_data or without_zero_fill(data):
                return False
            if conversion_of(picture, data) or (picture.format == "PNG" and data[_PNG_DEPTH_AT] == 16):
                return False  # Only the pool converts colours to sRGB, and scales samples to the bits in use.
            if picture.format == "PNG" and _PNG_ORIENTATION_CHUNK.search(data, data.find(b"IDAT")):
                return False  # It follows the pixels, so the header does not tell how they are turned.
            return _is_turned_alike(picture)
    except Exception:  # A damaged header makes Pillow raise nearly anything, and vLLM will report the file.
        return False


def _is_turned_alike(picture: Image.Image) -> bool:
    """Turns six pixels with the picture's metadata, both ways. vLLM's way fails on some, and then turns nothing."""
    sample = Image.frombytes("L", (3, 2), bytes(range(6)))
    sample.info = picture.info.copy()
    return Geometry.of(sample, None).applied_to(sample).tobytes() == ImageOps.exif_transpose(sample).tobytes()
