"""The kinds of file that a release decoded wrongly. What was cached or saved about them then must not be used.

A correction's name enters its files' digests, and users' outputs hold those. So a name never changes, unless that
kind is corrected again.
"""

import contextlib
import io
import re

import numpy as np
from PIL import Image, TiffImagePlugin

from ..configs.errors import RequestError
from .camera_raw import is_camera_raw
from .deep_colour import has_deep_colour, has_raw_planes, in_bits_in_use
from .geometry import Geometry, is_turned_only_by_xmp
from .grey_levels import FULL_WHITE, has_outliers, holds_measurements, holds_words, white_in_use
from .jpeg_ends import JPEG_START, without_zero_fill
from .pictures import Picture
from .profiles import conversion_of

# A new correction raises this, so that a journal reads even unchanged files once more, to see whom it concerns.
CORRECTIONS_VERSION = "1"

_TELLING_ENDING = re.compile(
    r'\.(tiff?|avifs?|dng|nef|nrw|cr2|arw|sr2|pef|srw|erf|3fr|fff|iiq|mef|mos|dcr|kdc) *([?#"]|\Z)', re.IGNORECASE
)
_VIDEO_START = re.compile(
    rb"\x1aE\xdf\xa3|RIFF....AVI|....(ftyp|moov|mdat|wide|free|skip)|.{0,203}G.{187,203}G", re.DOTALL
)


def correction_of(data: bytes) -> str:
    """The names of a file's corrections, nearly always none. Only pictures of over 8 bits a sample are decoded."""
    try:
        return ", ".join(name for name, applies in _corrections(data).items() if applies)
    except Exception:  # A damaged header makes Pillow raise nearly anything, and the file is refused for it later.
        return ""


def corrections_by_name(names: str) -> list[str]:
    """Corrections for a fingerprint that stands in while files cannot be read, guessed from the files' endings.

    `names` is a name or URL, or JSON that holds some. Empty unless one may be of a corrected kind.
    """
    return ["TIFF and AVIF"] if _TELLING_ENDING.search(names) else []


def _corrections(data: bytes) -> dict[str, bool]:
    if data.startswith(tuple(TiffImagePlugin.PREFIXES)) and is_camera_raw(io.BytesIO(data)):
        return {"camera RAW": True}
    cut = {"zero fill": without_zero_fill(data) is not None}
    if data.startswith(JPEG_START) and b"ICC_PROFILE\0" not in data:  # This spares most photos an opening.
        return cut
    with contextlib.suppress(RequestError):
        return cut | Picture(data, "").read(_of_picture)
    if not _VIDEO_START.match(data):
        return cut
    from .videos import Video  # FFmpeg takes long to load, and most runs have no use for it

    return Video(data, "", fps=1, max_frames=1).corrections()


def _of_picture(picture: Image.Image, data: bytes) -> dict[str, bool]:
    """The names keep their order, since it enters the digest too."""
    found = {}
    if picture.format == "TIFF":
        is_stretched = Geometry.of(picture, data).stretched_size is not None
        found = {"levels by range": holds_measurements(picture), "square pixels": is_stretched}
    elif picture.format == "AVIF":
        found = {"crop box": Geometry.of(picture, data).crop is not None, "XMP ignored": is_turned_only_by_xmp(picture)}
    return found | {
        "sRGB": conversion_of(picture, data) is not None,
        "colour planes": has_raw_planes(picture),
        "outliers": holds_measurements(picture) and has_outliers(picture),
        "bits in use": _leaves_bits_unused(picture, data),
    }


def _leaves_bits_unused(picture: Image.Image, data: bytes) -> bool:
    if not has_deep_colour(picture):
        return holds_words(picture) and white_in_use(picture, np.asarray(picture)) != FULL_WHITE
    try:
        return in_bits_in_use(picture, data) is not None
    except ValueError:  # It is refused for those bits.
        return True
