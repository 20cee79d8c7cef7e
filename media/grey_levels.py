"""Grey levels for pictures whose samples are not plain bytes, which Pillow would clip."""

import contextlib
import math
from bisect import bisect_left, bisect_right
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

FULL_WHITE = 65535
_MAX_SENSOR_WHITE = 16383  # Sensors give up to 14 bits. A picture that reaches higher is taken to be meant as it is.
_STRAY_SHARE = 0.005  # of the samples, at either end
_STRAY_DISTANCE = 4  # from the other samples, in units of their span
_FILLS = (99, 999, 8888, 9999, 32767, 32768, 65535, 99999, 999999)  # With either sign, these mark gaps by custom.
_MIN_HUGE_FILL = 1e6


def holds_measurements(picture: Image.Image) -> bool:
    """Whether its samples are floating-point, signed or of 32 bits, so that their type does not say what is white."""
    return picture.mode in ("I", "F") or (picture.mode == "L" and _sample_format(picture) == _SIGNED)


def holds_words(picture: Image.Image) -> bool:
    """Whether it is 16-bit grey of a format into which sensors put fewer bits without saying so."""
    bits = getattr(picture, "tag_v2", {}).get(Base.BitsPerSample)
    return picture.mode.startswith("I;16") and picture.format != "HEIF" and bits != (12,)


def may_leave_bits_unused(samples: NDArray[Any], white: int) -> bool:
    """A quick test that most pictures fail. `white` is the greatest value of the samples' type."""
    return bool(np.count_nonzero(samples > white * _MAX_SENSOR_WHITE // FULL_WHITE) <= _strays(samples.size))


def white_in_use(picture: Image.Image, words: NDArray[Any]) -> int:
    """The greatest value of as many bits as these 16-bit samples of the picture use."""
    counted = _counted(picture, words) if _GDAL_NO_DATA in getattr(picture, "tag_v2", {}) else words
    # Multiples of 257 are bytes that were widened, and such a picture is truly dark.
    if not may_leave_bits_unused(counted, FULL_WHITE) or not (counted % 257).any():
        return FULL_WHITE
    greatest = int(_without_strays(np.sort(counted, axis=None))[-1])
    return (1 << greatest.bit_length()) - 1 if 0 < greatest <= _MAX_SENSOR_WHITE else FULL_WHITE


def has_outliers(picture: Image.Image) -> bool:
    """Whether some of its measurements are left out of their range. It loads the picture."""
    ordered = np.sort(_counted(picture, _measurements(picture)))
    return _black_and_white(ordered) != _black_and_white(_without_outliers(ordered))


def with_8_bit_levels(picture: Image.Image) -> Image.Image:
    tags = getattr(picture, "tag_v2", {})  # of a TIFF
    if holds_measurements(picture):
        values = _measurements(picture)
        levels = _levels_by_range(picture, values)
    elif picture.mode.startswith("I;16"):
        values = np.asarray(picture)
        white = 4095 if tags.get(Base.BitsPerSample) == (12,) else FULL_WHITE
        levels = values * np.float32(255 / (white_in_use(picture, values) if holds_words(picture) else white))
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


def _levels_by_range(picture: Image.Image, values: NDArray[Any]) -> NDArray[np.floating[Any]]:
    """From 0 for the least value to 255 for the greatest. Gaps are 0. Outliers and infinities lie beyond the ends."""
    black, white = _black_and_white(_without_outliers(np.sort(_counted(picture, values))))
    with np.errstate(over="ignore", invalid="ignore"):
        if (black, white) == (0, 1):
            levels: NDArray[np.floating[Any]] = values * np.float32(255)
        else:
            levels = np.subtract(values, black, dtype=np.float64)  # which holds any difference of two samples
            levels *= 255 / (white - black)
    levels[_gaps(picture, values)] = 0
    return levels


def _gaps(picture: Image.Image, values: NDArray[Any]) -> NDArray[np.bool_]:
    gaps: NDArray[np.bool_] = np.isnan(values)
    with np.errstate(over="ignore", invalid="ignore"), contextlib.suppress(TypeError, ValueError):
        gaps |= values == float(getattr(picture, "tag_v2", {}).get(_GDAL_NO_DATA) or "nan")
    return gaps


def _counted(picture: Image.Image, values: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(values[np.isfinite(values) & ~_gaps(picture, values)])


def _black_and_white(ordered: NDArray[Any]) -> tuple[float, float]:
    low, high = (float(ordered[0]), float(ordered[-1])) if ordered.size else (0.0, 0.0)
    is_unit = ordered.dtype.kind == "f" and low >= 0 and high <= 1 and high - low >= _MIN_UNIT_SPAN
    return (0, 1) if is_unit or low == high else (low, high)


def _without_outliers(ordered: NDArray[Any]) -> NDArray[Any]:
    """A value that by custom marks gaps may fill any share of the picture. Other outliers must be rare."""
    core = ordered
    for _ in range(2):  # A map may have two such values at one end.
        if core.size and _is_fill(float(core[0])):
            core = core[core.searchsorted(core[0], "right") :]
        if core.size and _is_fill(float(core[-1])):
            core = core[: core.searchsorted(core[-1])]
    return _without_strays(_near(ordered, core, distance=1))


def _is_fill(value: float) -> bool:
    return abs(value) >= _MIN_HUGE_FILL or int(abs(value)) in _FILLS


def _without_strays(ordered: NDArray[Any]) -> NDArray[Any]:
    strays = _strays(ordered.size)
    return _near(ordered, ordered[strays:-strays], _STRAY_DISTANCE)


def _strays(samples: int) -> int:
    return math.ceil(samples * _STRAY_SHARE)


def _near(ordered: NDArray[Any], core: NDArray[Any], distance: float) -> NDArray[Any]:
    """The values within `distance` spans of the core. If the core is blank, all count, as the rest is the picture."""
    if not core.size or core[0] == core[-1]:
        return ordered
    reach = distance * (float(core[-1]) - float(core[0]))
    start = bisect_left(ordered, float(core[0]) - reach, key=float)
    return ordered[start : bisect_right(ordered, float(core[-1]) + reach, key=float)]
