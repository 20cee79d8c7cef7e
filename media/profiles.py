"""Finds what a picture's file says of its colours, and from that the conversion to sRGB."""

import contextlib
import io
import re
import zlib
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from .avif_boxes import colour_codes
from .colour_spaces import ColourSpace

Conversion = Callable[[Image.Image], Image.Image]  # from a picture of 8 bits to RGB, without its transparency

_MAX_PROFILE_BYTES = 16 << 20  # as much as a JPEG can hold
_PNG_CODES = re.compile(rb"\0\0\0\x04cICP(.)(.)", re.DOTALL)
_PNG_PROFILE = re.compile(rb"iCCP[^\0]{1,79}\0\0")
_PNG_GREYS = (b"\0", b"\4")  # as its colour type
_GIF_PROFILE = b"!\xff\x0bICCRGBG1012"
_HDR_CODES_IN_PROFILE = re.compile(rb"cicp\0\0\0\0(.)([\x10\x12])", re.DOTALL)
# Some sRGB profiles approximate its curve by a gamma of 2.2, and so move colours by up to this many levels.
_SRGB_MAX_ERROR = 10


def conversion_of(picture: Image.Image, data: bytes | None) -> Conversion | None:
    """None if the picture is in sRGB already. No pixels are decoded. `data` is the picture's file, if at hand."""
    info, data = picture.info, data or b""
    header = data[: data.find(b"IDAT")] if picture.format == "PNG" else b""
    if codes := _PNG_CODES.search(header):
        return ColourSpace.of_codes(ord(codes[1]), ord(codes[2]))
    profile = info.get("icc_profile") or _profile_that_pillow_omits(picture.format, data, header)
    if isinstance(profile, bytes) and 0 < len(profile) <= _MAX_PROFILE_BYTES:
        # Pillow opens a PNG of 16-bit grey with alpha as RGBA.
        is_grey = Image.getmodebase(picture.mode) == "L" or header[25:26] in _PNG_GREYS
        return _conversion_by(profile, "L" if is_grey else picture.mode if picture.mode in ("CMYK", "LAB") else "RGB")
    if nclx := info.get("nclx_profile"):
        return ColourSpace.of_codes(nclx["color_primaries"], nclx["transfer_characteristics"])
    if picture.format == "AVIF":
        return ColourSpace.of_codes(*colour_codes(io.BytesIO(data)))
    return None if "srgb" in info else ColourSpace.of_png(info.get("gamma"), info.get("chromaticity"))


@lru_cache(8)
def _conversion_by(profile: bytes, mode: str) -> Conversion | None:
    """Like viewers, it passes over a profile that is damaged, or is for other channels than the picture's."""
    if mode == "LAB":  # These samples say what they mean without a profile.
        return None
    if codes := _HDR_CODES_IN_PROFILE.search(profile):  # The rest of such a profile is only a stand-in.
        return ColourSpace.of_codes(ord(codes[1]), ord(codes[2]))
    intent, flags = ImageCms.Intent.RELATIVE_COLORIMETRIC, ImageCms.Flags.BLACKPOINTCOMPENSATION
    if mode == "L":  # The quick way for grey is coarse in the shadows.
        flags |= ImageCms.Flags.NOOPTIMIZE
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.ImageCmsTransform(
            source, ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")), mode, "RGB", intent, flags=flags
        )
    except (OSError, ValueError):
        return None

    def convert(picture: Image.Image) -> Image.Image:
        if mode == "L":
            levels = transform.apply(Image.frombytes("L", (256, 1), bytes(range(256)))).getchannel("G")
            return picture.convert("L").point(list(levels.tobytes())).convert("RGB")
        return transform.apply(picture.convert(mode))

    return convert if mode == "CMYK" or _moves_colours(convert, mode) else None


def _moves_colours(convert: Conversion, mode: str) -> bool:
    cube = np.stack(np.meshgrid(*[np.arange(0, 256, 17, dtype=np.uint8)] * 3), axis=-1).reshape(1, -1, 3)
    colours = Image.linear_gradient("L") if mode == "L" else Image.fromarray(cube)
    errors = np.abs(np.asarray(convert(colours), int) - np.asarray(colours.convert("RGB")))
    return bool(errors.max() > _SRGB_MAX_ERROR)


def _profile_that_pillow_omits(format: str | None, data: bytes, png_header: bytes) -> bytes | None:
    if format == "BMP" and data[14:18] == b"\x7c\0\0\0" and data[70:74] == b"DEBM":  # the header of version 5
        start = 14 + int.from_bytes(data[126:130], "little")
        return data[start : start + int.from_bytes(data[130:134], "little")]
    if format == "GIF" and (start := data.find(_GIF_PROFILE)) > 0:
        blocks, profile = io.BytesIO(data[start + len(_GIF_PROFILE) : start + _MAX_PROFILE_BYTES]), bytearray()
        while block := blocks.read(int.from_bytes(blocks.read(1))):
            profile += block
        return bytes(profile)
    if found := _PNG_PROFILE.search(png_header):  # It is past Pillow's limit, or damaged.
        packed = memoryview(png_header)[found.end() :]
        with contextlib.suppress(zlib.error):
            if zlib.decompressobj().decompress(packed, 40).endswith(b"acsp"):
                return zlib.decompressobj().decompress(packed, _MAX_PROFILE_BYTES)
    return None
