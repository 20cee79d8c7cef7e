"""How a picture's stored pixels are cropped, stretched and turned for showing."""

import io
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from PIL import Image
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from .avif_boxes import Rectangle, crop_box

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Between a TIFF's two resolutions. Less is rounding, and more is a meaningless tag.
_MIN_RATIO, _MAX_RATIO = 1.01, 8


@dataclass(frozen=True)
class Geometry:
    """A picture is cropped or stretched, and then turned."""

    decoded_size: tuple[int, int]
    crop: Rectangle | None = None
    stretched_size: tuple[int, int] | None = None
    orientation: int = 1  # as in EXIF

    @classmethod
    def of(cls, picture: Image.Image, data: bytes | None) -> Self:
        """Reads the geometry from the header. `data` is the picture's file, where that is at hand."""
        if isinstance(picture, TiffImageFile):  # Its decoder turns it.
            return cls(picture.size, stretched_size=_size_in_square_pixels(picture))
        crop = crop_box(io.BytesIO(data), picture.size) if data and picture.format == "AVIF" else None
        return cls(picture.size, crop, orientation=_orientation(picture, data))

    @property
    def size(self) -> tuple[int, int]:
        left, top, right, bottom = self.crop or (0, 0, *(self.stretched_size or self.decoded_size))
        return (bottom - top, right - left) if self.orientation >= 5 else (right - left, bottom - top)

    def applied_to(self, rgb: Image.Image) -> Image.Image:
        if self.crop:
            rgb = rgb.crop(self.crop)
        if self.stretched_size:
            rgb = rgb.resize(self.stretched_size, Image.Resampling.BILINEAR)
        return rgb.transpose(_UPRIGHT[self.orientation]) if self.orientation in _UPRIGHT else rgb


def is_turned_only_by_xmp(avif: Image.Image) -> bool:
    try:
        return _orientation_in(avif.getexif()) != _orientation(avif, None)
    except Exception:  # With broken metadata, nothing turns it.
        return False


def _orientation(picture: Image.Image, data: bytes | None) -> int:
    try:
        if picture.format == "AVIF":
            # Only its container may turn it. Pillow writes that into the EXIF, but `getexif` falls back on XMP.
            (exif := Image.Exif()).load(picture.info.get("exif", b""))
            return _orientation_in(exif)
        # PNG's own getexif decodes the whole file in search of a late chunk.
        needless_search = picture.format == "PNG" and data is not None and b"eXIf" not in data
        return _orientation_in(Image.Image.getexif(picture) if needless_search else picture.getexif())
    except Exception:  # broken metadata is no reason to refuse good pixels
        return 1


def _orientation_in(exif: Image.Exif) -> int:
    orientation = exif.get(Base.Orientation)
    return int(orientation) if orientation in _UPRIGHT else 1


def _size_in_square_pixels(tiff: TiffImageFile) -> tuple[int, int] | None:
    """None if the pixels are square already. The coarser direction is stretched, so that no detail is lost."""
    tags = tiff.tag_v2
    try:
        across, down = (Fraction(float(tags[tag])) for tag in (Base.XResolution, Base.YResolution))
    except (LookupError, TypeError, ValueError, OverflowError):
        return None
    if (coarser := min(across, down)) <= 0 or not _MIN_RATIO < max(across, down) / coarser <= _MAX_RATIO:
        return None
    # Pillow drops the orientation once it has loaded the pixels, and then only the size shows the turn.
    if tags.get(Base.Orientation) in (5, 6, 7, 8) or tiff.width != tags[Base.ImageWidth]:
        across, down = down, across
    return math.ceil(tiff.width * down / coarser), math.ceil(tiff.height * across / coarser)
