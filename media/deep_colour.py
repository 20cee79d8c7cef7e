"""Colour pictures that use only the low bits of 16. Pillow keeps just the high byte, so they would look black."""

import io
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

from .grey_levels import FULL_WHITE, may_leave_bits_unused, white_in_use

_DEEP_LAYOUT = re.compile(r"(RGB[AX]?|LA|[RGBA]);16([BLN])")  # as Pillow's raw mode
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def has_deep_colour(picture: Image.Image) -> bool:
    """Whether the file has 16 bits for each colour. This shows only until the pixels are loaded."""
    if not isinstance(picture, ImageFile.ImageFile) or picture.mode not in ("RGB", "RGBA") or not picture.tile:
        return False
    return picture.format in ("PNG", "TIFF") and bool(_DEEP_LAYOUT.fullmatch(_layout(picture, picture.tile[0])))


def has_raw_planes(picture: Image.Image) -> bool:
    """Whether it is an uncompressed TIFF with a plane for each colour, whose samples Pillow takes for bytes."""
    return _has_planes(picture) and has_deep_colour(picture) and not getattr(picture, "use_load_libtiff", False)


def in_bits_in_use(picture: Image.Image, data: bytes) -> Image.Image | None:
    """Loads a picture that `has_deep_colour`, and scales it to the bits in use. None if its high bytes are right."""
    high = _loaded(picture, low_bytes=False)
    if not may_leave_bits_unused(high[..., :3], 255):
        return None
    if _has_planes(picture) and getattr(picture, "use_load_libtiff", False):
        raise ValueError("its compressed colour planes use few of their 16 bits: save it with interleaved samples")
    with Image.open(io.BytesIO(data), formats=["PNG", "TIFF"]) as twin:
        twin.seek(picture.tell())
        samples = high.astype(np.uint16) << 8 | _loaded(twin, low_bytes=True)
    if (white := white_in_use(picture, samples[..., :3])) == FULL_WHITE:
        return None
    levels = np.rint(np.arange(FULL_WHITE + 1).clip(0, white) * (255 / white)).astype(np.uint8)[samples]
    if samples[..., 3:].max(initial=0) > white:  # Alpha uses all its bits.
        levels[..., 3] = high[..., 3]
    return Image.fromarray(levels)


def _has_planes(picture: Image.Image) -> bool:
    return isinstance(picture, TiffImageFile) and picture.tag_v2.get(Base.PlanarConfiguration) == 2


def _layout(picture: Image.Image, tile: Any) -> str:
    layout = str(tile.args if isinstance(tile.args, str) else tile.args[0])
    if isinstance(picture, TiffImageFile) and len(layout) == 1 and picture.tag_v2[Base.BitsPerSample][0] == 16:
        return layout + (";16L" if picture.tag_v2.prefix == b"II" else ";16B")
    return layout


def _loaded(picture: Image.Image, low_bytes: bool) -> NDArray[np.uint8]:
    """Pillow gives the low bytes when it is told the wrong byte order."""
    assert isinstance(picture, ImageFile.ImageFile)
    is_grey = _layout(picture, picture.tile[0]).startswith("LA")
    for index, tile in enumerate(tiles := list(picture.tile)):
        layout = _layout(picture, tile)
        if low_bytes:  # Grey with alpha has no other order, but its four bytes can be taken as they lie.
            layout = "RGBA" if is_grey else layout[:-1] + _OTHER_ORDER[layout[-1]]
        tiles[index] = tile._replace(args=(layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout)
    picture.tile = tiles
    return np.asarray(picture)[..., [1, 1, 1, 3]] if is_grey and low_bytes else np.asarray(picture)
