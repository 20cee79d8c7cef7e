import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.pictures import FORMATS, Picture
from tests.support.samples import drawing, file_bytes

UPRIGHT = drawing(1, (160, 48))
# How a camera stores the picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def assert_shows(data, wanted):
    assert Picture(data, "x").size == wanted.size
    assert np.abs(np.asarray(next(Picture(data, "x").frames()), float) - np.asarray(wanted.convert("RGB"))).mean() < 12


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert_shows(file_bytes(UPRIGHT, format), UPRIGHT)


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize(
    "format, options",
    [*((format, {}) for format in FORMATS if format not in ("GIF", "BMP")), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_a_turned_picture_comes_out_upright(format, options, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    stored = Image.fromarray(STORED[orientation](np.asarray(UPRIGHT)))
    assert_shows(file_bytes(stored, format, exif=exif.tobytes(), **options), UPRIGHT)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_is_passed_over(format):
    assert_shows(file_bytes(UPRIGHT, format, exif=b"Exif\0\0not a TIFF header"), UPRIGHT)


@pytest.mark.parametrize(
    "mode, format",
    [("LA", "PNG"), ("LA", "TIFF"), *(("RGBA", format) for format in ("PNG", "WEBP", "TIFF", "AVIF", "HEIF"))],
)
def test_transparency_lies_on_white(mode, format):
    half_black = Image.new("RGBA", (8, 8), (0, 0, 0, 128)).convert(mode)
    assert_shows(file_bytes(half_black, format), Image.new("L", (8, 8), 127))


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_transparent_palette_entry_is_white(format):
    picture = Image.new("P", (8, 8), 0)
    picture.putpalette([0, 0, 0, 9, 9, 9])
    assert_shows(file_bytes(picture, format, transparency=0), Image.new("L", (8, 8), 255))


GREY = UPRIGHT.convert("L")


@pytest.mark.parametrize(
    "stored, format, wanted",
    [
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG", GREY),
        (Image.fromarray((np.asarray(GREY).astype(np.uint16) * 257).astype(">u2")), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "HEIF", GREY),
        *((GREY, format, GREY) for format in FORMATS),
        *((UPRIGHT.quantize(), format, UPRIGHT) for format in ("PNG", "GIF", "BMP", "TIFF")),
        (UPRIGHT.convert("YCbCr"), "JPEG", UPRIGHT),
        (UPRIGHT.convert("LAB"), "TIFF", UPRIGHT),
        (UPRIGHT.convert("CMYK"), "JPEG", UPRIGHT),
        (UPRIGHT.convert("CMYK"), "TIFF", UPRIGHT),
        (UPRIGHT.convert("1"), "BMP", UPRIGHT.convert("1")),
    ],
)
def test_unusual_modes_look_as_in_a_viewer(stored, format, wanted):
    assert_shows(file_bytes(stored, format), wanted)


def test_a_16_bit_tiff_whose_zero_is_white_is_not_a_negative():
    stored = Image.fromarray((255 - np.asarray(GREY)).astype(np.uint16) * 257)
    assert_shows(file_bytes(stored, "TIFF", tiffinfo={262: 0}), GREY)


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "AVIF", "MPO"])
def test_of_several_frames_the_first_is_shown(format):
    assert_shows(file_bytes(UPRIGHT, format, save_all=True, append_images=[drawing(2, UPRIGHT.size)]), UPRIGHT)


@pytest.mark.parametrize(
    "data", [b"", b"<html>404</html>", file_bytes(UPRIGHT)[:-80], file_bytes(UPRIGHT, "JPEG")[:-400]]
)
def test_what_is_no_whole_picture_is_refused_by_name(data):
    with pytest.raises(RequestError, match=r"photo\.png") as refusal:
        next(Picture(data, "photo.png").frames())
    assert refusal.value.status == 400


def test_the_size_is_known_without_decoding(monkeypatch):
    files = [file_bytes(UPRIGHT, format) for format in FORMATS]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert {Picture(data, "x").size for data in files} == {UPRIGHT.size}


def test_a_small_file_that_declares_a_huge_picture_is_refused():
    data = file_bytes(UPRIGHT)
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + data[24:29]
    with pytest.raises(RequestError, match="limit"):
        _ = Picture(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], "x").size


@pytest.mark.parametrize("format", ["PNG", "HEIF", "TIFF"])
def test_where_pillow_refuses_a_size_our_own_limit_is_named(format, monkeypatch):
    data = file_bytes(UPRIGHT, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(RequestError, match="more pixels than the limit of 178,000,000"):
        _ = Picture(data, "x").size


def test_a_kind_of_tiff_that_is_not_read_is_told_from_what_is_no_picture():
    float_rgb = file_bytes(UPRIGHT, "TIFF", tiffinfo={339: (3, 3, 3)})
    for data, cause in [(float_rgb, "this kind of TIFF is not read"), (b"<html>", "not one of JPEG")]:
        with pytest.raises(RequestError, match=cause):
            _ = Picture(data, "x").size
