"""The kinds of file that a release decoded wrongly, or refused."""

import contextlib
import io
import random

import numpy as np
import pytest
from PIL import Image, ImageFile

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.corrections import correction_of
from prefill_pool.media.pictures import Picture, picture_bytes
from tests.support.clips import clip_bytes, footage
from tests.support.odd_pictures import (
    CORRECTED,
    DRAWING,
    GREY,
    ORDINARY,
    REFUSED,
    XMP,
    cropped_avif,
    cut_then_zeros,
    tiff,
)
from tests.support.samples import drawing, file_bytes

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin", "ignore:Image size")

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def shown(data):
    picture = next(Picture(data, "x").frames())
    picture.info = {}  # so that only pixels are compared
    return picture


def levels(data):
    return np.asarray(shown(data))[..., 0].tolist()


def turned(orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    return exif


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize(
    "kind, low, step",
    [
        ("f4", 0, 1),
        ("f4", -40, 0.25),
        ("f4", 0, 1e-6),
        ("f4", -3e38, 2e36),
        ("i4", 0, 1),
        ("i4", -(2**31), 2**24),
        ("i4", 2**31 - 256, 1),
        ("i2", -1024, 16),
        ("i1", -128, 1),
    ],
)
def test_measurements_are_scaled_by_the_values_that_occur(kind, low, step, order, compressed):
    data = tiff((low + RAMP.astype(float) * step).astype(kind), order, compressed)
    assert levels(data) == RAMP.tolist() and correction_of(data)


def test_unsigned_words_past_the_sign_bit_are_bright():
    assert levels(tiff(RAMP.astype("u4") << 24)) == RAMP.tolist()


def test_gaps_and_infinities_do_not_count_for_the_range():
    values = np.array([[np.nan, -np.inf, np.inf, -99, 20, 21, 25]], "f4")
    assert levels(tiff(values, tags={42113: b"-99\0"})) == [[0, 0, 255, 0, 0, 51, 255]]


@pytest.mark.parametrize("value, level", [(np.nan, 0), (np.inf, 255), (-5, 0), (0, 0), (0.2, 51), (3e38, 255)])
def test_a_constant_picture_is_read(value, level):
    assert levels(tiff(np.full((1, 2), value, "f4"))) == [[level, level]]


def test_floats_from_0_to_1_keep_their_brightness():
    assert levels(tiff(np.array([[0.2, 0.4, np.nan]], "f4"))) == [[51, 102, 0]]


@pytest.mark.parametrize(
    "dpi, orientation, size",
    [
        ((204, 98), 1, (320, 240)),
        ((204, 98), 6, (240, 320)),
        ((204, 196), 1, (320, 120)),
        ((200, 400), 1, (640, 115)),
        ((300, 299.99), 1, (320, 115)),
        ((72, 1), 1, (320, 115)),
        ((0, 98), 1, (320, 115)),
    ],
)
def test_a_fax_gets_square_pixels(dpi, orientation, size):
    data = file_bytes(Image.new("1", (320, 115)), "TIFF", dpi=dpi, compression="group3", tiffinfo={274: orientation})
    assert Picture(data, "x").size == shown(data).size == size
    assert bool(correction_of(data)) == (size != (320, 115))
    (loaded := Image.open(io.BytesIO(data))).load()
    assert shown(picture_bytes(loaded, "x")) == shown(data)


def test_a_stretched_picture_keeps_to_the_limit():
    with pytest.raises(RequestError, match="more pixels than the limit"):
        _ = Picture(tiff(RAMP, tags={256: 10_000, 257: 10_000, 282: 204, 283: 98}), "x").size


def test_each_frame_of_a_tiff_gets_its_own_corrections():
    frames = [DRAWING.copy(), Image.fromarray(GREY.astype("f4") - 99), DRAWING.convert("1"), DRAWING.copy()]
    options = [{"dpi": (72, 72)}, {"dpi": (72, 72)}, {"dpi": (204, 98)}, {"dpi": (72, 72)}]
    alone = [shown(file_bytes(frame, "TIFF", **own)) for frame, own in zip(frames, options, strict=True)]
    for frame, own in zip(frames[1:], options[1:], strict=True):
        frame.encoderinfo = own
    document = Image.open(io.BytesIO(file_bytes(frames[0], "TIFF", save_all=True, append_images=frames[1:])))
    for number in (2, 1, 3, 0):
        document.seek(number)
        assert shown(picture_bytes(document, "x")) == alone[number]


@pytest.mark.parametrize("name", CORRECTED | ORDINARY)
def test_an_opened_picture_shows_as_its_file(name):
    data = (CORRECTED | ORDINARY)[name]
    assert shown(picture_bytes(Image.open(io.BytesIO(data)), name)) == shown(data)


RAW_IN_TIFF = {
    "DNG": tiff(GREY, tags={50706: 1}),
    "NEF": tiff(GREY, ">", child={259: 34713, 262: 32803}),
    "ARW": tiff(GREY, child={259: 32767}),
    "linear": tiff(GREY, child={262: 34892}),
    "CR2": tiff(GREY, signature=b"CR\2\0"),
}
OTHER_RAW = {
    "PEF": tiff(GREY, ">", tags={262: 32803}),
    "ORF": b"IIRO" + bytes(99),
    "CR3": b"\0\0\0\x18ftypcrx \0\0\0\1",
}


@pytest.mark.parametrize("kind", RAW_IN_TIFF | OTHER_RAW)
def test_camera_raw_is_refused_from_its_header(kind):
    with pytest.raises(RequestError, match="camera RAW is not read"):
        _ = Picture((RAW_IN_TIFF | OTHER_RAW)[kind], "x").size
    if kind in RAW_IN_TIFF:
        with pytest.raises(RequestError, match="camera RAW is not read"):
            picture_bytes(Image.open(io.BytesIO(RAW_IN_TIFF[kind])), "x")


def test_a_cameras_name_or_a_smaller_copy_makes_no_tiff_raw():
    data = tiff(GREY, tags={271: b"DJI\0"}, child={254: 1, 259: 7, 262: 6})
    assert levels(data) == GREY.tolist() and not correction_of(data)


@pytest.mark.parametrize("orientation", [None, 3, 6])
def test_xmp_does_not_turn_an_avif(orientation):
    options = {"exif": turned(orientation).tobytes()} if orientation else {}
    data = file_bytes(DRAWING, "AVIF", xmp=XMP, **options)
    assert shown(data) == shown(file_bytes(DRAWING, "AVIF", **options))
    assert bool(correction_of(data)) == (orientation is None)


@pytest.mark.parametrize("box", [(0, 0, 63, 47), (8, 4, 40, 44), (31, 7, 64, 48)])
def test_an_avif_is_cropped_and_then_turned(box):
    wanted = shown(cropped_avif(DRAWING, (0, 0, 64, 48))).crop(box)
    assert shown(cropped_avif(DRAWING, box)) == wanted
    assert shown(cropped_avif(DRAWING, box, exif=turned(6))) == wanted.transpose(Image.Transpose.ROTATE_270)


@pytest.mark.parametrize("box", [(0, 0, 64, 48), (-2, 0, 30, 30), (0, 0, 66, 48), (8, 8, 8, 20)])
def test_a_crop_box_that_is_whole_or_invalid_changes_nothing(box):
    data = cropped_avif(DRAWING, box)
    assert shown(data).size == DRAWING.size and not correction_of(data)


KINDS_OF_JPEG = [{}, {"optimize": True}, {"progressive": True}, {"progressive": True, "restart_marker_blocks": 2}]


@pytest.mark.parametrize("options", KINDS_OF_JPEG)
@pytest.mark.parametrize("zeros", [False, True], ids=["alone", "before zeros"])
def test_a_cut_jpeg_is_refused_unless_every_pixel_is_there(options, zeros):
    whole = file_bytes(drawing(1, (75, 41)), "JPEG", **options)
    wanted, read = shown(whole), []
    ends_of_parts = (at for at in range(len(whole) - 1) if whole[at] == 0xFF and whole[at + 1])
    for length in sorted({*range(2, len(whole), 37), *ends_of_parts, *range(len(whole) - 30, len(whole) + 1)}):
        with contextlib.suppress(RequestError):
            assert shown(cut_then_zeros(whole, length) if zeros else whole[:length]) == wanted, length
            read.append(len(whole) - length)
    assert {0, 2} <= set(read) and max(read) < 8


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_progressive_jpeg_that_lacks_only_its_end_marker_shows_as_with_it(mode):
    for seed, trailer in enumerate([b"", b"", clip_bytes(footage(3))]):
        whole = file_bytes(drawing(seed).convert(mode), "JPEG", progressive=True, exif=turned(6))
        assert shown(whole[:-2] + trailer) == shown(whole)


@pytest.mark.parametrize("options", [*KINDS_OF_JPEG, {"restart_marker_blocks": 2}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_cut_jpeg_that_was_given_an_end_marker_is_told_from_a_grey_one(options, mode):
    picture = drawing(1, (320, 240)).convert(mode)
    picture.paste((128,) * len(mode), (160, 120, 320, 240))
    whole = file_bytes(picture, "JPEG", **options)
    assert shown(whole).size == picture.size
    with pytest.raises(RequestError, match="cut short"):
        shown(whole[: whole.index(b"\xff\xda") + 60] + whole[-2:])


def test_a_thumbnails_end_marker_does_not_hide_a_cut():
    whole = file_bytes(DRAWING, "JPEG", comment=ORDINARY["plain.jpg"])
    with pytest.raises(RequestError, match="truncated"):
        shown(cut_then_zeros(whole, len(whole) - 100))


def test_a_correction_of_an_8_bit_picture_is_known_without_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", lambda _: pytest.fail("decoded"))
    files = CORRECTED | REFUSED | ORDINARY
    for name in files.keys() - {"float.tif", "int32.tif", "12-bit.tif", "16-bit.tif"}:
        assert bool(correction_of(files[name])) == (name not in ORDINARY)


def test_the_names_of_earlier_corrections_stay():
    files = CORRECTED | REFUSED
    names = [correction_of(files[name]) for name in ("float.tif", "fax.tif", "xmp.avif", "crop.avif", *REFUSED)]
    assert names == ["levels by range", "square pixels", "XMP ignored", "crop box", "zero fill", "camera RAW"]


@pytest.mark.parametrize("name", CORRECTED | REFUSED)
def test_a_damaged_header_is_read_or_refused(name):
    chance = random.Random(name)
    for _ in range(60):
        data = bytearray((CORRECTED | REFUSED)[name])
        for _ in range(3):
            data[chance.randrange(-130, 330) % len(data)] = chance.choice([0, 1, 255, chance.randrange(256)])
        correction_of(bytes(data))
        with contextlib.suppress(RequestError):
            picture = Picture(bytes(data), name)
            assert max(picture.size) > 1000 or next(picture.frames()).size == picture.size
