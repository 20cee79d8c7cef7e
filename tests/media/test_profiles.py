"""A picture's colours are converted to sRGB from whatever its file states."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from prefill_pool.media.corrections import correction_of
from prefill_pool.media.pictures import FORMATS, Picture, picture_bytes
from tests.support.odd_pictures import DRAWING, deep_png, png_chunk, with_chunks
from tests.support.profiles import CYAN_PRINTS_RED, LINEAR_GREY, SRGB, SWAPPED, profile
from tests.support.samples import file_bytes

RED, BLUE = (220, 20, 20), (20, 20, 220)


def flat(colour, mode="RGB"):
    return Image.new(mode, (16, 16), colour)


def shown(data):
    return np.asarray(next(Picture(data, "x").frames()))


def assert_converted(data, colour, tolerance=6):
    np.testing.assert_allclose(shown(data)[8, 8], colour, atol=tolerance)
    assert correction_of(data) == "sRGB"


def with_profile(picture, format, icc):
    data = file_bytes(picture, format, icc_profile=icc)
    if format == "GIF":
        blocks = b"".join(bytes([len(icc[at : at + 255])]) + icc[at : at + 255] for at in range(0, len(icc), 255))
        start = 13 + (6 << (data[10] & 7))
        return data[:start] + b"!\xff\x0bICCRGBG1012" + blocks + b"\0" + data[start:]
    if format == "BMP":
        more = struct.pack("<16x4s52xII4x", b"DEBM", len(data) + 70, len(icc))
        return data[:10] + struct.pack("<II", 138, 124) + data[18:54] + more + data[54:] + icc
    return data


@pytest.mark.parametrize("format", FORMATS)
def test_a_profile_is_applied_in_every_format(format):
    data = with_profile(flat(RED), format, SWAPPED)
    assert_converted(data, BLUE)
    assert np.array_equal(shown(picture_bytes(Image.open(io.BytesIO(data)), "x")), shown(data))
    np.testing.assert_allclose(next(Picture(data, "x").frames(4)).getpixel((1, 1)), BLUE, atol=6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("icc", [SRGB, SWAPPED[:200], CYAN_PRINTS_RED], ids=["sRGB", "damaged", "for other channels"])
def test_a_profile_that_says_nothing_new_changes_no_pixel_and_no_digest(format, icc):
    data = with_profile(DRAWING, format, icc)
    assert np.array_equal(shown(data), shown(file_bytes(DRAWING, format))) and not correction_of(data)


@pytest.mark.parametrize(
    "picture, format, icc, colour",
    [
        (flat(RED).quantize(), "PNG", SWAPPED, BLUE),
        (flat((255, 0, 0, 128), "RGBA"), "PNG", SWAPPED, (127, 127, 255)),
        *((flat(55, "L"), format, LINEAR_GREY, (128,) * 3) for format in ("JPEG", "PNG", "TIFF")),
        (flat((55, 128), "LA"), "PNG", LINEAR_GREY, (191,) * 3),
        (flat(55 * 257, "I;16"), "PNG", LINEAR_GREY, (128,) * 3),
        *((flat((255, 0, 0, 0), "CMYK"), format, CYAN_PRINTS_RED, (255, 0, 0)) for format in ("JPEG", "TIFF")),
    ],
    ids=lambda value: getattr(value, "mode", value if isinstance(value, str) else ""),
)
def test_a_profile_is_applied_in_every_mode(picture, format, icc, colour):
    assert_converted(file_bytes(picture, format, icc_profile=icc), colour, tolerance=12)


def profile_chunk(icc):
    return png_chunk(b"iCCP", b"ICC\0\0" + zlib.compress(icc))


def test_16_bit_grey_with_alpha_takes_a_grey_profile():
    png = deep_png(np.full((16, 16, 2), (55 * 257, 65535)))
    assert_converted(with_chunks(png, profile_chunk(LINEAR_GREY)), (128,) * 3)


def test_a_loaded_picture_keeps_its_profile():
    resized = Image.open(io.BytesIO(with_profile(flat(RED), "PNG", SWAPPED))).resize((9, 9))
    np.testing.assert_allclose(shown(picture_bytes(resized, "x"))[8, 8], BLUE, atol=1)


def test_a_png_that_needs_mending_keeps_its_colours():
    png, bad_text = file_bytes(flat(RED)), png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)
    assert_converted(with_chunks(png, profile_chunk(SWAPPED + bytes(2 << 20))), BLUE)
    assert_converted(with_chunks(png, bad_text, profile_chunk(SWAPPED)), BLUE)
    assert_converted(with_chunks(file_bytes(flat(55, "L")), bad_text, gamma(1)), (128,) * 3)


def with_codes(picture, format, primaries, transfer):
    if format == "PNG":
        return with_chunks(file_bytes(picture), png_chunk(b"cICP", bytes([primaries, transfer, 0, 1])))
    if format == "HEIF":
        return file_bytes(picture, format, color_primaries=primaries, transfer_characteristics=transfer)
    data = file_bytes(picture, format)
    start = data.index(b"nclx") + 4
    return data[:start] + struct.pack(">HH", primaries, transfer) + data[start + 4 :]


@pytest.mark.parametrize("format", ["PNG", "AVIF", "HEIF"])
@pytest.mark.parametrize(
    "primaries, transfer, stored",
    [(12, 13, (202, 49, 38)), (9, 16, (127, 79, 58)), (9, 18, (166, 62, 36))],
    ids=["Display P3", "PQ", "HLG"],
)
def test_colour_codes_are_applied(format, primaries, transfer, stored):
    assert_converted(with_codes(flat(stored), format, primaries, transfer), RED, tolerance=12)


def test_an_hdr_profile_is_read_by_its_codes():
    icc = profile(b"mntr", b"RGB ", b"XYZ ", {b"cicp": b"cicp\0\0\0\0" + bytes([9, 16, 0, 1])})
    assert_converted(file_bytes(flat((127, 79, 58)), icc_profile=icc), RED)


def gamma(value):
    return png_chunk(b"gAMA", struct.pack(">I", round(value * 1e5)))


def chromaticities(*points):
    return png_chunk(b"cHRM", struct.pack(">8I", *(round(value * 1e5) for point in points for value in point)))


WHITE_RED_GREEN_BLUE = (0.3127, 0.329), (0.64, 0.33), (0.3, 0.6), (0.15, 0.06)


def test_a_pngs_gamma_and_chromaticities_are_applied():
    white, red, green, blue = WHITE_RED_GREEN_BLUE
    assert_converted(with_chunks(file_bytes(flat(55, "L")), gamma(1)), (128,) * 3, tolerance=0)
    assert_converted(with_chunks(file_bytes(flat(RED)), chromaticities(white, blue, green, red)), BLUE, tolerance=0)


@pytest.mark.parametrize(
    "chunks",
    [
        [gamma(0.45455), chromaticities(*WHITE_RED_GREEN_BLUE)],
        [gamma(0), chromaticities(*[(0, 0)] * 4)],
        [png_chunk(b"sRGB", b"\0"), gamma(1)],
        [png_chunk(b"cICP", bytes([1, 13, 0, 1])), profile_chunk(SWAPPED)],
    ],
    ids=["roughly sRGB", "zeros", "sRGB before gamma", "codes before a profile"],
)
def test_a_png_that_states_srgb_keeps_its_pixels_and_its_digest(chunks):
    data = with_chunks(file_bytes(DRAWING), *chunks)
    assert np.array_equal(shown(data), DRAWING) and not correction_of(data)
