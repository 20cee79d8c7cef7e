"""A picture's size from its header, and its pixels as a viewer shows them."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, UnidentifiedImageError

from ..configs.errors import RequestError
from .mending import mended

T = TypeVar("T")

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
MAX_PIXELS = 178_000_000  # just under where Pillow itself refuses

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", module=r"PIL\.")  # what it warns of is either read all the same or refused here

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """A `models.layout.Item`."""

    data: bytes
    name: str
    sampling = None

    @cached_property
    def size(self) -> tuple[int, int]:
        """From the header alone."""
        return self._read(_upright_size)

    def frames(self) -> Iterator[Image.Image]:
        """Upright 8-bit RGB, on white. Of an animation or a document, only the first frame."""
        rgb = self._read(_upright_rgb)
        if rgb.size != (size := self.size):
            with _explaining(self.name):
                raise ValueError(f"its header gives the size {size}, but its pixels {rgb.size}")
        yield rgb

    def preview(self, least_pixels: int) -> Image.Image:
        """Like its frame, but smaller where that is quicker to decode."""

        def drafted(picture: Image.Image, data: bytes) -> Image.Image:
            picture.draft(None, (least_pixels, least_pixels))
            return _upright_rgb(picture, data)

        return self._read(drafted)

    def _read(self, take: Callable[[Image.Image, bytes], T]) -> T:
        """Only a file that fails as it is gets mended, so mending changes no other's pixels."""
        with _explaining(self.name):
            try:
                with _opened(self.data) as picture:
                    return take(picture, self.data)
            except (OSError, ValueError, SyntaxError):
                if (data := mended(self.data)) is None:
                    raise
            with _opened(data) as picture:
                return take(picture, data)


def picture_bytes(picture: Image.Image, name: str) -> bytes:
    """A file with the very pixels that the picture's own file would give."""
    with _explaining(name):
        _upright_rgb(picture).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise ValueError(_why_unidentified(data)) from None
    with picture:
        if picture.width * picture.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield picture


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damaged files make decoders raise nearly anything
        too_large = isinstance(error, Image.DecompressionBombError)  # whose own words speak of an attack
        cause = f"it has more pixels than the limit of {MAX_PIXELS:,}: scale it down" if too_large else error
        raise RequestError(f"cannot read {name}: {cause}", code="media_error") from None


def _why_unidentified(data: bytes) -> str:
    """Pillow says the same of a file in no known format as of one whose header its reader turns down."""
    for format in FORMATS:
        _, accepts = Image.OPEN.get(format, (None, None))
        if accepts and accepts(data[:16]) is True:
            return f"this kind of {format} is not read, or its header is damaged: save it again as 8-bit RGB"
    return f"it is not one of {', '.join(FORMATS)}" if data else "it is empty"


def _upright_size(picture: Image.Image, data: bytes) -> tuple[int, int]:
    return (picture.height, picture.width) if _orientation(picture, data) >= 5 else picture.size


def _upright_rgb(picture: Image.Image, data: bytes | None = None) -> Image.Image:
    turn = _UPRIGHT.get(_orientation(picture, data))
    return _to_rgb(picture) if turn is None else _to_rgb(picture).transpose(turn)


def _orientation(picture: Image.Image, data: bytes | None) -> int:
    if picture.format == "TIFF":  # its decoder turns it
        return 1
    try:
        # PNG's own getexif decodes the whole file in search of a late chunk.
        needless_search = picture.format == "PNG" and data is not None and b"eXIf" not in data
        exif = Image.Image.getexif(picture) if needless_search else picture.getexif()
        orientation = exif.get(ExifTags.Base.Orientation)
        return int(orientation) if orientation in _UPRIGHT else 1
    except Exception:  # broken metadata is no reason to refuse good pixels
        return 1


def _to_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith(("I", "F")):  # Pillow would clip these
        tags = getattr(picture, "tag_v2", {})  # of a TIFF
        white = 1.0 if picture.mode == "F" else 4095 if tags.get(ExifTags.Base.BitsPerSample) == (12,) else 65535
        values = np.asarray(picture)
        grey = np.rint(np.clip(np.nan_to_num(values) * np.float32(255 / white), 0, 255)).astype(np.uint8)
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            grey = 255 - grey
        if "transparency" in picture.info:
            grey[values == picture.info["transparency"]] = 255
        picture = Image.fromarray(grey)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")
