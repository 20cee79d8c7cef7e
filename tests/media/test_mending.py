import tracemalloc
import zlib

import pytest
from PIL import Image

from prefill_pool.configs.errors import RequestError
from prefill_pool.media.pictures import Picture
from tests.support.clips import clip_bytes, footage
from tests.support.samples import drawing, file_bytes

DRAWING = drawing(1, (160, 48))
PNG = file_bytes(DRAWING)
VIDEO = clip_bytes(footage(9))


def shown(data):
    return next(Picture(data, "x").frames())


def chunk(kind, body, damage=0):
    return len(body).to_bytes(4) + kind + body + (zlib.crc32(kind + body) ^ damage).to_bytes(4)


@pytest.mark.parametrize("trailer", [b"", VIDEO], ids=["alone", "before a video"])
@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"restart_marker_rows": 1}, {"optimize": True}])
def test_a_jpeg_that_lacks_only_its_end_marker_shows_as_with_it(options, trailer):
    exif = Image.Exif()
    exif[0x112] = 6
    for seed in range(8):
        whole = file_bytes(drawing(seed, (160, 48)), "JPEG", exif=exif, **options)
        assert shown(whole[:-2] + trailer) == shown(whole)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_cut_anywhere_is_refused(progressive):
    whole = file_bytes(DRAWING, "JPEG", progressive=progressive)
    for length in [*range(0, len(whole) - 60, 13), *range(len(whole) - 60, len(whole) - 3)]:
        with pytest.raises(RequestError):
            shown(whole[:length])


ENORMOUS = zlib.compress(bytes(30 << 20))
METADATA = {
    "XMP": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + ENORMOUS),
    "text": chunk(b"zTXt", b"Comment\0\0" + ENORMOUS),
    "profile": chunk(b"iCCP", b"ICC\0\0" + ENORMOUS),
    "damaged text": chunk(b"tEXt", b"Software\0x", damage=1),
    "damaged density": chunk(b"pHYs", bytes(9), damage=1),
}


@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("kind", METADATA)
def test_a_png_shows_as_without_its_bad_metadata_in_little_memory(kind, place):
    wanted = shown(PNG)
    tracemalloc.start()
    try:
        assert shown(PNG[:place] + METADATA[kind] + PNG[place:]).tobytes() == wanted.tobytes()
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


def test_a_mended_png_keeps_its_transparency_and_orientation():
    xmp = chunk(b"iTXt", b'XML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>')
    png = file_bytes(DRAWING.quantize(), transparency=0)
    assert shown(png[:33] + xmp + METADATA["profile"] + png[33:]) == shown(png[:33] + xmp + png[33:])


def test_a_cut_png_is_not_mended():
    with pytest.raises(RequestError):
        shown(PNG[:33] + METADATA["profile"] + PNG[33:-80])
