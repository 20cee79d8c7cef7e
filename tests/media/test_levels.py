"""Samples of more than 8 bits are scaled so that the picture shows."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.corrections import correction_of
from prefill_pool.media.pictures import Picture, picture_bytes
from prefill_pool.media.tiff_pages import Tiff
from tests.support.odd_pictures import deep_png, tiff

RAMP = np.tile(np.arange(256), (8, 1))
COLOURS = np.stack([RAMP, 255 - RAMP, RAMP // 2], axis=-1)


def shown(data):
    return np.asarray(next(Picture(data, "x").frames()))


def in_bits(levels, bits):
    return np.rint(levels * (((1 << bits) - 1) / 255)).astype("u2")


def colour_tiff(samples, planes=False, **options):
    samples = np.moveaxis(samples, -1, 0) if planes else samples
    layout = "separate" if planes else "contig"
    tifffile.imwrite(file := io.BytesIO(), samples, photometric="rgb", planarconfig=layout, **options)
    return file.getvalue()


def with_alpha(samples, alpha):
    return np.dstack([samples, np.full(RAMP.shape, alpha, "u2")])


GREY_FILES = {
    "PNG": lambda words: deep_png(words[..., None]),
    "PNG with alpha": lambda words: deep_png(with_alpha(words, 65535)),
    "TIFF": tiff,
    "big-endian, compressed TIFF": lambda words: tiff(words, ">", compressed=True),
}
COLOUR_FILES = {
    "PNG": deep_png,
    "PNG with alpha": lambda words: deep_png(with_alpha(words, 65535)),
    "PNG with alpha of as few bits": lambda words: deep_png(with_alpha(words, words.max())),
    "TIFF": lambda words: colour_tiff(words, rowsperstrip=3),
    "big-endian TIFF": lambda words: colour_tiff(words, byteorder=">"),
    "compressed TIFF": lambda words: colour_tiff(words, byteorder=">", compression="zlib", predictor=True),
}


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("kind", GREY_FILES)
def test_grey_is_scaled_to_the_bits_in_use(kind, bits):
    data = GREY_FILES[kind](in_bits(RAMP, bits))
    assert np.array_equal(shown(data)[..., 0], RAMP) and bool(correction_of(data)) == (bits < 16)


@pytest.mark.parametrize("bits", [8, 12, 16])
@pytest.mark.parametrize("kind", COLOUR_FILES)
def test_colour_is_scaled_to_the_bits_in_use(kind, bits):
    data = COLOUR_FILES[kind](in_bits(COLOURS, bits))
    assert np.array_equal(shown(data), COLOURS) and bool(correction_of(data)) == (bits < 16)
    assert np.array_equal(shown(picture_bytes(Image.open(io.BytesIO(data)), "x")), COLOURS)


@pytest.mark.parametrize("bits, compression", [(12, None), (16, None), (16, "zlib")])
def test_colours_in_planes_are_read(bits, compression):
    data = colour_tiff(in_bits(COLOURS, bits), planes=True, compression=compression)
    assert np.array_equal(shown(data), COLOURS) and bool(correction_of(data)) == (not compression)


def test_compressed_planes_whose_low_bytes_are_needed_are_refused():
    data = colour_tiff(in_bits(COLOURS, 12), planes=True, compression="zlib")
    with pytest.raises(RequestError, match="save it with interleaved samples"):
        shown(data)
    assert correction_of(data)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_each_page_has_its_own_bits(compression):
    data = colour_tiff(np.stack([in_bits(COLOURS[:, ::-1], 16), in_bits(COLOURS, 10)]), compression=compression)
    (opened := Image.open(io.BytesIO(data))).seek(1)
    assert np.array_equal(Tiff(data, 9).draw(2), COLOURS) and np.array_equal(shown(picture_bytes(opened, "x")), COLOURS)


def test_neither_a_hot_pixel_nor_tagged_gaps_count_for_the_bits():
    hot, gaps = in_bits(RAMP, 12), in_bits(RAMP, 12)
    hot[0, 0] = gaps[:4] = 65535
    for data in (tiff(hot), tiff(gaps, tags={42113: 65535})):
        assert np.array_equal(shown(data)[-1, :, 0], RAMP[-1])


@pytest.mark.parametrize("words", [RAMP * 0, RAMP // 8 * 257, RAMP * 100], ids=["black", "widened bytes", "dim"])
def test_a_dark_picture_of_16_bits_stays_dark_and_keeps_its_digest(words):
    data = tiff(words.astype("u2"))
    assert np.array_equal(shown(data)[..., 0], np.rint(words / 257)) and not correction_of(data)


@pytest.mark.parametrize(
    "kind, step, outliers",
    [
        ("f4", 100 / 255, [-9999]),
        ("f4", 1 / 255, [-9999]),
        ("f4", 30, [-9999] * 1500),
        ("f4", 1, [-3.4e38] * 500 + [-9999] * 500 + [9999] * 500),
        ("f4", 1, [5000, 71234.5, -2000]),
        ("i2", 8, [-32768] * 900),
        ("i4", 1, [2**31 - 1] * 900),
    ],
)
def test_outliers_do_not_count_for_the_range(kind, step, outliers):
    values = (RAMP * step).astype(kind)
    values.flat[: len(outliers)] = outliers
    levels = shown(data := tiff(values))[..., 0]
    assert np.array_equal(levels[-1], RAMP[-1]) and correction_of(data) == "levels by range, outliers"
    assert levels.flat[: len(outliers)].tolist() == [255 * (value > 0) for value in outliers]


@pytest.mark.parametrize(
    "values",
    [RAMP * 1e7, RAMP - 99, (RAMP > 99) * 9999, np.where(RAMP > 200, 5000, RAMP), np.eye(8, 256) * 500, RAMP**4.0],
    ids=["huge", "from -99", "a mask", "a bright object", "a few dots", "a long tail"],
)
def test_extremes_that_are_the_picture_count(values):
    data, wanted = tiff(values.astype("f4")), (values - values.min()) * 255 / np.ptp(values)
    np.testing.assert_allclose(shown(data)[..., 0], wanted, atol=0.51)
    assert correction_of(data) == "levels by range"
