"""The kinds of file that a release decoded wrongly. What was cached or saved about them then must not be used.

A correction's name enters its files' digests, and users' outputs hold those. So a name never changes, unless that
kind is corrected again.
"""

import io
import re

from PIL import Image, TiffImagePlugin

from .avif_boxes import header_of
from .camera_raw import is_camera_raw
from .geometry import Geometry, is_turned_only_by_xmp
from .grey_levels import holds_measurements
from .jpeg_ends import without_zero_fill

_TIFF_STARTS = tuple(TiffImagePlugin.PREFIXES)
_TELLING_ENDING = re.compile(
    r'\.(tiff?|avifs?|dng|nef|nrw|cr2|arw|sr2|pef|srw|erf|3fr|fff|iiq|mef|mos|dcr|kdc) *([?#"]|\Z)', re.IGNORECASE
)


def correction_of(data: bytes) -> str:
    """Empty for nearly every file. It decodes no pixels, and of most formats sees only the first and last bytes."""
    try:
        return ", ".join(name for name, applies in _corrections(data).items() if applies)
    except Exception:  # A damaged header makes Pillow raise nearly anything, and the file is refused for it later.
        return ""


def corrections_by_name(names: str) -> list[str]:
    """For a fingerprint that stands in while files cannot be read, when only their endings hint at their kinds.

    `names` is a name or URL, or JSON that holds some. Empty unless one may be of a corrected kind.
    """
    return ["TIFF and AVIF"] if _TELLING_ENDING.search(names) else []


def _corrections(data: bytes) -> dict[str, bool]:
    if data.startswith(_TIFF_STARTS):
        if is_camera_raw(io.BytesIO(data)):
            return {"camera RAW": True}
        with Image.open(io.BytesIO(data), formats=["TIFF"]) as tiff:
            is_stretched = Geometry.of(tiff, data).stretched_size is not None
            return {"levels by range": holds_measurements(tiff), "square pixels": is_stretched}
    if _is_avif_with_crop_or_xmp(data):
        with Image.open(io.BytesIO(data), formats=["AVIF"]) as avif:
            return {"crop box": Geometry.of(avif, data).crop is not None, "XMP ignored": is_turned_only_by_xmp(avif)}
    return {"zero fill": without_zero_fill(data) is not None}


def _is_avif_with_crop_or_xmp(data: bytes) -> bool:
    """Spares the others a second opening. It may say yes too often."""
    if data[4:8] != b"ftyp" or b"avi" not in data[8 : int.from_bytes(data[:4])]:
        return False
    return any(b"clap" in box or b"application/rdf+xml" in box for box in header_of(io.BytesIO(data)).values())
