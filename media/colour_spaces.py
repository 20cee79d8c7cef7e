"""Converts to sRGB from a colour space that a file states in numbers, and tone-maps HDR."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Chromaticities = tuple[float, ...]  # x and y of white, red, green and blue
Floats = NDArray[np.floating[Any]]

_SRGB = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_BT_2020 = (0.3127, 0.329, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# These tables go by the codes of ITU-T H.273 (CICP). Viewers show the other codes in use, those of SDR TV, as sRGB.
_PRIMARIES = {9: _BT_2020, 11: (0.314, 0.351, *_P3), 12: (0.3127, 0.329, *_P3)}
_TRANSFERS: dict[int, float | str] = {8: 1.0, 16: "PQ", 17: 2.6, 18: "HLG"}

_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_PAPER_WHITE_NITS = 203  # in HDR, by ITU-R BT.2408
_HLG_PEAK_NITS, _HLG_GAMMA = 1000, 1.2  # of the reference display
_KNEE = 0.75  # of paper white. Darker light is kept as it is, and all brighter light shares the levels that remain.
_STEPS = 65535  # of a table over 0 to 1
_PIXELS_AT_ONCE = 1 << 15  # so that their floats stay in the CPU's cache


@dataclass(frozen=True)
class ColourSpace:
    chromaticities: Chromaticities = _SRGB
    transfer: float | str = "sRGB"  # A number is the exponent that turns a sample into light.

    @classmethod
    def of_codes(cls, primaries: int, transfer: int) -> Self | None:
        """None stands for sRGB."""
        space = cls(_PRIMARIES.get(primaries, _SRGB), _TRANSFERS.get(transfer, "sRGB"))
        return None if space == cls() else space

    @classmethod
    def of_png(cls, gamma: float | None, chromaticities: Chromaticities | None) -> Self | None:
        """From the chunks gAMA and cHRM. None stands for sRGB, which many writers state roughly in this way."""
        transfer = 1 / gamma if gamma and 0.1 < gamma < 10 and abs(gamma * 2.2 - 1) > 0.05 else "sRGB"
        if not (chromaticities and _is_gamut(chromaticities)) or np.allclose(chromaticities, _SRGB, rtol=0, atol=0.02):
            chromaticities = _SRGB
        return None if (space := cls(chromaticities, transfer)) == cls() else space

    @property
    def is_hdr(self) -> bool:
        return self.transfer in ("PQ", "HLG")

    def __call__(self, picture: Image.Image) -> Image.Image:
        return Image.fromarray(self.to_srgb(np.asarray(picture.convert("RGB"))))

    def to_srgb(self, rgb: NDArray[Any]) -> NDArray[np.uint8]:
        """`rgb` is [height, width, 3], of 8 or 16 bits. No step uses BLAS, whose sums differ between CPUs."""
        light_of = _light_table(self.transfer)[:: _STEPS // np.iinfo(rgb.dtype).max]
        matrix = np.linalg.solve(_to_cones(_SRGB), _to_cones(self.chromaticities)).round(6).astype(np.float32)
        samples, shown = rgb.reshape(-1, 3), np.empty((rgb.size // 3, 3), np.uint8)
        for start in range(0, len(samples), _PIXELS_AT_ONCE):
            light = light_of.take(samples[start : start + _PIXELS_AT_ONCE].T)  # [3, pixels]; 1 is white
            if self.transfer == "HLG":  # It holds the scene's light, to which a display adds contrast.
                light *= _looked_up(_hlg_gain, 0.2627 * light[0] + 0.678 * light[1] + 0.0593 * light[2])
            light = matrix[:, :1] * light[0] + matrix[:, 1:2] * light[1] + matrix[:, 2:] * light[2]
            if self.is_hdr:  # One factor for all three channels keeps the hue.
                excess = np.maximum(light.max(axis=0) - _KNEE, 0)
                light *= (_KNEE + excess / (1 + excess / (1 - _KNEE))) / (_KNEE + excess)
            shown[start : start + _PIXELS_AT_ONCE] = _looked_up(_srgb_level, light).T
        return shown.reshape(rgb.shape)


def _is_gamut(chromaticities: Chromaticities) -> bool:
    """Whether white lies inside the triangle of the primaries. Some writers leave zeros there."""
    if len(chromaticities) != len(_SRGB):
        return False
    white, *primaries = np.reshape(chromaticities, (4, 2))
    x, y = (primaries - white).T
    turns = x * np.roll(y, 1) - y * np.roll(x, 1)
    return bool((turns > 0).all() or (turns < 0).all())


def _to_cones(chromaticities: Chromaticities) -> Floats:
    """The matrix from linear RGB to the eye's responses, once the eye has adapted to that space's white."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    primaries = cones[:, 1:] / cones[:, :1]
    return np.asarray(primaries * np.linalg.solve(primaries, np.ones(3)))


@lru_cache(8)
def _light_table(transfer: float | str) -> Floats:
    signal = np.linspace(0, 1, _STEPS + 1)
    if transfer == "PQ":  # The constants of PQ and HLG are those of ITU-R BT.2100.
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
        light = nits / _PAPER_WHITE_NITS
    elif transfer == "HLG":
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    elif transfer == "sRGB":
        light = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    else:
        light = signal ** float(transfer)
    return np.asarray(light, np.float32)


def _hlg_gain(luminance: Floats) -> Floats:
    return np.asarray(luminance ** (_HLG_GAMMA - 1) * (_HLG_PEAK_NITS / _PAPER_WHITE_NITS))


def _srgb_level(light: Floats) -> Floats:
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * signal))


def _looked_up(curve: Callable[[Floats], Floats], values: Floats) -> Floats:
    return np.asarray(_table(curve).take((values.clip(0, 1) * _STEPS + 0.5).astype(np.uint16)))


@lru_cache
def _table(curve: Callable[[Floats], Floats]) -> Floats:
    return curve(np.linspace(0, 1, _STEPS + 1)).astype(np.float32)
