"""Grey levels for pictures whose samples are not plain bytes, which Pillow would clip."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ExifTags import Base
from PIL.TiffImagePlugin import TiffImageFile

_UNSIGNED, _SIGNED = 1, 2  # as a TIFF's sample format
_GDAL_NO_DATA = 42113  # the tag in which maps name the value of their gaps
_MIN_UNIT_SPAN = 1 / 16  # Floats within 0 to 1 that span less would look blank on that scale.
_NATIVE_ORDER = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}


def holds_measurements(picture: Image.Image) -> bool:
    """Whether its samples are floating-point, signed or of 32 bits, so that their type does not say what is white."""
    return picture.mode in ("I", "F") or (picture.mode == "L" and _sample_format(picture) == _SIGNED)


def with_8_bit_levels(picture: Image.Image) -> Image.Image:
    tags = getattr(picture, "tag_v2", {})  # of a TIFF
    if holds_measurements(picture):
        values = _measurements(picture)
        levels = _levels_by_range(values, tags.get(_GDAL_NO_DATA))
    elif picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        levels = values * np.float32(255 / (4095 if tags.get(Base.BitsPerSample) == (12,) else 65535))
    else:
        return picture
    grey = np.rint(np.clip(levels, 0, 255)).astype(np.uint8)
    if tags.get(Base.PhotometricInterpretation) == 0:  # zero is white
        grey = 255 - grey
    if "transparency" in picture.info:
        grey[values == picture.info["transparency"]] = 255
    return Image.fromarray(grey)


def _sample_format(picture: Image.Image) -> int | None:
    return picture.tag_v2.get(Base.SampleFormat, (_UNSIGNED,))[0] if isinstance(picture, TiffImageFile) else None


def _measurements(picture: Image.Image) -> NDArray[Any]:
    if isinstance(picture, TiffImageFile) and picture.use_load_libtiff and picture.tile:
        # libtiff gives this machine's byte order, and Pillow would swap a big-endian file's samples once more.
        [tile] = picture.tile
        assert isinstance(tile.args, tuple)
        picture.tile = [tile._replace(args=(_NATIVE_ORDER.get(tile.args[0], tile.args[0]), *tile.args[1:]))]
    values = np.asarray(picture)
    if picture.mode == "L":  # Pillow has only unsigned bytes, and only signed words.
        return values.view(np.int8)
    return values.view(np.uint32) if picture.mode == "I" and _sample_format(picture) == _UNSIGNED else values


def _levels_by_range(values: NDArray[Any], no_data: str | None) -> NDArray[np.floating[Any]]:
    """From 0 for the least finite value to 255 for the greatest. Gaps are 0, and infinities lie beyond the ends."""
    gaps = np.isnan(values)
    with np.errstate(over="ignore", invalid="ignore"):
        with contextlib.suppress(TypeError, ValueError):
            gaps |= values == float(no_data or "nan")
        counted = values[np.isfinite(values) & ~gaps]
        low, high = (float(counted.min()), float(counted.max())) if counted.size else (0.0, 0.0)
        del counted
        if low == high or (values.dtype.kind == "f" and low >= 0 and high <= 1 and high - low >= _MIN_UNIT_SPAN):
            levels: NDArray[np.floating[Any]] = values * np.float32(255)  # 0 is black and 1 is white, as is usual
        else:
            levels = np.subtract(values, low, dtype=np.float64)  # which holds any difference of two samples
            levels *= 255 / (high - low)
    levels[gaps] = 0
    return levels
