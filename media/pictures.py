"""A picture's size from its header, and its pixels as a viewer shows them."""

import contextlib
import io
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, TypeVar

from pi_heif import register_heif_opener
from PIL import Image, ImageFile, UnidentifiedImageError

from ..configs.errors import RequestError
from ..storage.content import MAX_PIXELS
from .camera_raw import is_camera_raw
from .deep_colour import has_deep_colour, in_bits_in_use
from .geometry import Geometry
from .grey_levels import with_8_bit_levels
from .jpeg_ends import JPEG_START, stops_before_its_end, without_zero_fill
from .mending import mended
from .profiles import conversion_of

T = TypeVar("T")

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
TOO_MANY_PIXELS = f"it has more pixels than the limit of {MAX_PIXELS:,}: scale it down"

register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
warnings.filterwarnings("ignore", module=r"PIL\.")  # what it warns of is either read all the same or refused here


@dataclass(frozen=True)
class Picture:
    """A picture's file as a `models.layout.Item`."""

    data: bytes
    name: str
    sampling = None

    @cached_property
    def size(self) -> tuple[int, int]:
        """The upright width and height, from the header alone."""
        return self.read(_upright_size)

    def frames(self, least_pixels: int | None = None) -> Iterator[Image.Image]:
        """Upright 8-bit sRGB, on white. Of an animation or a document, only the first frame."""

        def drafted(picture: Image.Image, data: bytes) -> Image.Image:
            if least_pixels and picture.format in ("JPEG", "MPO"):
                picture.draft(None, (least_pixels, least_pixels))
            return _upright_rgb(picture, data)

        rgb = self.read(drafted)
        if not least_pixels and rgb.size != (size := self.size):
            with _explaining(self.name):
                raise ValueError(f"its header gives the size {size}, but its pixels {rgb.size}")
        yield rgb

    def read(self, take: Callable[[Image.Image, bytes], T]) -> T:
        """Gives `take` the opened picture and its file. Only a file that fails as it is gets mended."""
        with _explaining(self.name):
            _refuse_camera_raw(io.BytesIO(self.data))
            data = without_zero_fill(self.data) or self.data
            try:
                with _opened(data) as picture:
                    return take(picture, data)
            except (OSError, ValueError, SyntaxError):
                if (whole := mended(data)) is None:
                    raise
            with _opened(whole) as picture:
                return take(picture, whole if whole.startswith(JPEG_START) else data)  # A PNG keeps its profile.


def picture_bytes(picture: Image.Image, name: str) -> bytes:
    """A file with the very pixels that the picture's own file would give. Of a TIFF, those of the current frame.

    What only that file can tell, such as an AVIF's crop box, is lost once Pillow has loaded the pixels.
    """
    with _explaining(name):
        data = None
        if isinstance(picture, ImageFile.ImageFile) and picture.tile and (source := picture.fp):
            _refuse_camera_raw(source)
            if picture.format in ("AVIF", "PNG", "BMP", "GIF", "JPEG") or has_deep_colour(picture):
                source.seek(0)
                data = source.read()
        _upright_rgb(picture, data).save(file := io.BytesIO(), "BMP")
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
        cause = TOO_MANY_PIXELS if too_large else error
        raise RequestError(f"cannot read {name}: {cause}", code="media_error") from None


def _why_unidentified(data: bytes) -> str:
    """Pillow says the same of a file in no known format as of one whose header its reader turns down."""
    for format in FORMATS:
        _, accepts = Image.OPEN.get(format, (None, None))
        if accepts and accepts(data[:16]) is True:
            return f"this kind of {format} is not read, or its header is damaged: save it again as 8-bit RGB"
    return f"it is not one of {', '.join(FORMATS)}" if data else "it is empty"


def _refuse_camera_raw(file: IO[bytes]) -> None:
    if is_camera_raw(file):
        raise ValueError("camera RAW is not read: develop it, and save it as JPEG or TIFF")


def _geometry(picture: Image.Image, data: bytes | None) -> Geometry:
    geometry = Geometry.of(picture, data)
    if geometry.stretched_size and math.prod(geometry.stretched_size) > MAX_PIXELS:
        raise Image.DecompressionBombError
    return geometry


def _upright_size(picture: Image.Image, data: bytes) -> tuple[int, int]:
    return _geometry(picture, data).size


def _upright_rgb(picture: Image.Image, data: bytes | None) -> Image.Image:
    geometry, to_srgb = _geometry(picture, data), conversion_of(picture, data)
    if data and has_deep_colour(picture):
        picture = in_bits_in_use(picture, data) or picture
    elif data and data.startswith(JPEG_START) and stops_before_its_end(data, picture):
        raise ValueError("it is cut short or damaged, so that its last rows are missing")
    picture = with_8_bit_levels(picture)
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if to_srgb:
            picture = Image.merge("RGBA", (*to_srgb(picture).split(), picture.getchannel("A")))
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    elif to_srgb:
        picture = to_srgb(picture)
    return geometry.applied_to(picture.convert("RGB"))
