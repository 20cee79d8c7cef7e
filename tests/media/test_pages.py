"""What the pages of PDFs and TIFFs look like, and how bad ones fail."""

import io
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from prefill_pool.configs.errors import RequestError
from prefill_pool.media import pages
from prefill_pool.media.pages import page_count
from prefill_pool.storage.content import Content, content_of
from tests.support.documents import numbered_pdf, pdf, stream, text, tiff
from tests.support.pages import BLUE, FORM, SQUARE, WHITE, page_file, pixels, quarters
from tests.support.samples import drawing, file_bytes

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")

CHINESE = (
    "/Subtype/Type0/BaseFont/STSong-Light/Encoding/{}/DescendantFonts[<</Type/Font/Subtype/CIDFontType2"
    "/BaseFont/STSong-Light/CIDSystemInfo<</Registry(Adobe)/Ordering({})/Supplement 2>>>>]"
)
CYRILLIC = (
    "/Subtype/TrueType/BaseFont/NoSuchFont/FontDescriptor<</Flags 32>>/Encoding<</Differences[65/afii10017/afii10018]>>"
)
TIBETAN = CYRILLIC.replace("afii10017", "uni0F40")  # which neither DejaVu nor Liberation has
PORTFOLIO = "/Collection<<>>/Names<</EmbeddedFiles<</Names[(a.pdf)<</Type/Filespec/F(a.pdf)/EF<</F 4 0 R>>>>]>>>>"


def with_picture(data, filter):
    entries = f"/Subtype/Image/Width 64/Height 48/BitsPerComponent 8/ColorSpace/DeviceRGB/Filter/{filter}"
    return pdf("612 0 0 792 0 0 cm /I Do", resources="/XObject<</I 4 0 R>>", objects=[stream(data, entries)])


def annotated(appearance, flags=4, **options):
    note = f"/Annots[<</Subtype/Stamp/F {flags}/Rect[0 0 612 792]/AP<</N 4 0 R>>>>]"
    return pdf(("", note), objects=[stream(appearance, FORM)], **options)


def filled_form(value):
    field = f"<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V({value})/F 4/Rect[72 600 400 650]/DA(/F 24 Tf 0 g)>>"
    form = "/AcroForm<</Fields[4 0 R]/NeedAppearances true/DR<</Font<</F 3 0 R>>>>>>"
    return pdf(("", "/Annots[4 0 R]"), catalog=form, objects=[field])


@pytest.mark.parametrize(
    ("entries", "size", "wanted"),
    [
        ("", (1583, 2048), [WHITE, WHITE, BLUE, WHITE]),
        ("/Rotate 90", (2048, 1583), [BLUE, WHITE, WHITE, WHITE]),
        ("/CropBox[0 0 306 792]", (1024, 2650), [WHITE, WHITE, BLUE, BLUE]),
        ("/MediaBox[0 0 61.2 79.2]/UserUnit 10", (1583, 2048), [BLUE] * 4),
        ("/MediaBox[0 0 6120 7920]", (1583, 2048), [WHITE] * 4),
        ("/MediaBox[0 0 1 14400]", (1, 16384), [WHITE] * 4),
    ],
)
def test_a_page_is_drawn_on_white_in_its_own_shape(entries, size, wanted):
    picture = pixels(pdf((SQUARE, entries)))
    assert (picture.size, quarters(picture)) == (size, wanted)


def test_a_scan_keeps_its_colours():
    scan = pixels(with_picture(zlib.compress(drawing(1).tobytes()), "FlateDecode")).resize((8, 6), 0)
    assert np.abs(np.asarray(scan, int) - np.asarray(drawing(1).resize((8, 6), 0))).max() < 3


@pytest.mark.parametrize("mode", ["1", "P", "CMYK", "RGBA", "stencil"])
def test_a_scan_is_read_however_it_is_packed(mode):
    """Pillow writes these as a fax, a palette, a JPEG and a JPEG 2000."""
    (scan := Image.new("RGB", (64, 64), "white")).paste("black", (0, 0, 32, 32))
    if mode == "stencil":
        mask = stream(scan.convert("1").tobytes(), "/Subtype/Image/Width 64/Height 64/ImageMask true")
        data = pdf("612 0 0 792 0 0 cm /I Do", resources="/XObject<</I 4 0 R>>", objects=[mask])
    else:
        data = file_bytes(scan.convert(mode), "PDF")
    assert [red > 128 for red, _, _ in quarters(pixels(data))] == [False, True, True, True]


def test_annotations_and_filled_fields_show_as_in_a_viewer():
    assert page_file(annotated(SQUARE)) == page_file(pdf(SQUARE))
    assert page_file(annotated(SQUARE, flags=2)) == page_file(pdf("")) == page_file(filled_form(""))  # 2 hides it
    assert page_file(filled_form("Yes")) != page_file(filled_form("No"))


def test_a_page_is_the_same_whatever_surrounds_it_and_whatever_was_drawn_before():
    forwards, backwards = Content(numbered_pdf(3), ""), Content(numbered_pdf(3), "")
    wanted = [page_file(pdf(text(f"Page {page}"))) for page in (1, 2, 3)]
    assert len(set(wanted)) == 3
    assert [page_file(forwards, page) for page in (1, 2, 3)] == wanted
    assert [page_file(backwards, page) for page in (3, 2, 1)] == wanted[::-1]


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"HTTP/1.1 200 OK\r\n\r\n" + data,
        lambda data: b"\0\x08scan.pdf".ljust(128, b"\0") + data,
        lambda data: bytes(4096) + data,
        lambda data: data + bytes(5000),
        lambda data: data.replace(b"startxref\n", b"startxref\n1"),
        lambda _: pdf(text("Hello"), user_password=""),
    ],
    ids=["text before", "MacBinary", "zeros before", "padded", "wrong index", "owner's password"],
)
def test_a_file_that_viewers_open_gives_the_same_page(save):
    assert page_file(save(clean := pdf(text("Hello")))) == page_file(clean)


def test_the_fonts_of_this_machine_play_no_part_where_the_built_in_ones_do():
    """A font by a name that no machine has can only be drawn with a built-in one."""
    names = ["NoSuchFont", "DejaVuSerif", "LiberationSerif", "Verdana"]
    assert len({page_file(pdf(text("Hello"), font=f"/Subtype/TrueType/BaseFont/{name}")) for name in names}) == 1


@pytest.mark.skipif(not Path("/usr/share/fonts/truetype/dejavu").is_dir(), reason="needs fonts-dejavu-core")
def test_letters_that_no_built_in_font_has_are_drawn_with_this_machines():
    font = CYRILLIC.replace("afii10018", "greaterequal")
    assert len({page_file(pdf(text(letters), font=font)) for letters in ("", "A", "B")}) == 3
    moved = font.replace("[65/", "[88/")
    assert page_file(pdf(text("XY"), font=moved)) == page_file(pdf(text("AB"), font=font))


@pytest.mark.skipif(not any(Path("/usr/share/fonts").rglob("DroidSansFallback*")), reason="needs fonts-droid-fallback")
def test_chinese_without_its_font_is_drawn_with_any_chinese_font():
    chinese = CHINESE.format("UniGB-UCS2-H", "GB1")
    assert len({page_file(pdf(text(letter), font=chinese)) for letter in ("", "N-", "N.", "N\0")}) == 4


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (pdf(text("Hello"), user_password="secret"), "it is encrypted, and needs a password"),
        (numbered_pdf(1)[:300], "damaged or cut short"),
        (numbered_pdf(1) + b"5 0 obj\n<</Length 9000>>stream\n" + b" " * 5000, "is cut short: copy"),
        (numbered_pdf(1).replace(b"Kids[4", b"Kids[9"), "this page is damaged or missing"),
        (pdf(), "has no pages"),
        (pdf(("", "/MediaBox[0 0 14400 14400]")), "14,400 by 14,400 points, and the limit is 178,000,000"),
        (with_picture(b"nonsense", "DCTDecode"), "a picture of 64 by 48 pixels on this page is damaged"),
        (pdf(text("AB"), font=TIBETAN), "font 'NoSuchFont', which the file does not hold.*fonts-noto-cjk"),
        (annotated(text("AB"), font=TIBETAN), "font 'NoSuchFont', which the file does not hold.*fonts-noto-cjk"),
        (pdf(text("AB"), font=CYRILLIC.replace("Flags 32", "Flags 4")), "font 'NoSuchFont', which .*embedded$"),
        (pdf(text("AAABAC"), font=CHINESE.format("Identity-H", "Identity")), "font 'STSong-Light', which"),
        (numbered_pdf(2), "it has 2 pages: name one by adding #page=1 to #page=2"),
        (tiff(drawing(1), drawing(2), drawing(3)), "it has 3 pages: name one by adding #page=1 to #page=3"),
        (pdf(text("Cover"), catalog=PORTFOLIO, objects=[stream(pdf(SQUARE))]), "it is a portfolio"),
        (pdf(text("Wait"), catalog="/NeedsRendering true/AcroForm<</XFA[]/Fields[3 0 R]>>"), "it is an XFA form"),
        (pdf(text("Wait"), catalog="/AcroForm<</XFA[]/Fields[]>>"), "it is an XFA form"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_pdf_that_cannot_be_shown_says_why(document, cause):
    with pytest.raises(RequestError, match=f"^cannot read x: .*{cause}") as caught:
        page_file(document)
    assert (caught.value.status, caught.value.code) == (400, "media_error")


def test_an_error_is_not_that_of_the_file_before():
    for document, cause in [(pdf("", user_password="secret"), "password"), (pdf(), "no pages"), (b"%PDF-", "damaged")]:
        with pytest.raises(RequestError, match=cause):
            page_file(document)


def test_text_that_needs_no_font_is_not_refused():
    assert page_file(pdf("3 Tr " + text("AB"), font=CYRILLIC)) == page_file(pdf(""))  # invisible, as OCR leaves it
    drawn = (
        "/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/FirstChar 65/LastChar 65/Widths[1]"
        "/Encoding<</Differences[65/afii10017]>>/CharProcs<</afii10017 4 0 R>>"
    )
    assert page_file(pdf(text("A"), font=drawn, objects=[stream("1 0 d0 0 0 1 1 re f")])) != page_file(pdf(""))


def test_only_a_page_that_is_there_can_be_named():
    picture = file_bytes(drawing(1))
    mentions_pdf = file_bytes(drawing(1), "JPEG", comment=b"%PDF-1.7")
    holds_pdf = [file_bytes(drawing(1, (4, 4)), kind) + pdf(SQUARE) for kind in ("PNG", "WEBP", "BMP", "TIFF", "AVIF")]
    for data in (picture, mentions_pdf, tiff(drawing(1)), *holds_pdf):
        assert page_file(data, 1) is page_file(data) is data
    for data, count in [(picture, "1 page,"), (numbered_pdf(2), "2 pages"), (tiff(drawing(1), drawing(2)), "2 pages")]:
        with pytest.raises(RequestError, match=f"it has only {count}"):
            page_file(data, 3)


def varied_pages():
    grey = np.asarray(drawing(4).convert("L"))
    return [
        (drawing(1).convert("P"), {}),
        (drawing(2, (40, 90)).convert("1"), {"compression": "group4", "dpi": (204, 98)}),
        (drawing(3), {"compression": "tiff_lzw", "tiffinfo": {274: 6}}),
        (Image.fromarray(grey.astype(np.uint16) * 200), {}),
        (Image.fromarray(grey.astype(np.float32)), {"compression": "tiff_adobe_deflate"}),
        (drawing(5), {"compression": "jpeg"}),
        (drawing(6).convert("CMYK"), {}),
    ]


@pytest.mark.parametrize("kind", ["varied", "big", "big-endian"])
def test_each_page_of_a_tiff_has_the_pixels_of_a_file_of_its_own(kind):
    own = {
        "varied": varied_pages(),
        "big": [(drawing(seed), {"big_tiff": True}) for seed in range(3)],
        "big-endian": [(Image.frombytes("I;16B", (9, 9), drawing(seed).tobytes()), {}) for seed in range(3)],
    }[kind]
    document = Content(tiff(*own), "")
    assert page_count(document, "x") == len(own)
    for page, alone in reversed([*enumerate(own, 1)]):
        assert pixels(document, page) == pixels(tiff(alone))


def test_thumbnails_and_masks_are_not_pages():
    thumbnail, mask = (drawing(7, (8, 6)), {"tiffinfo": {254: 1}}), (drawing(8).convert("1"), {"tiffinfo": {254: 4}})
    second = (drawing(2), {"tiffinfo": {254: 2}})
    document = content_of(tiff(drawing(1), thumbnail, mask, second, (drawing(9), {"tiffinfo": {255: 2}})))
    assert page_count(document, "x") == 2 and pixels(document, 2) == drawing(2)
    assert page_count(content_of(tiff(drawing(1), thumbnail)), "x") == 1


def test_a_chain_of_directories_ends_where_it_loops_and_a_lost_page_fails():
    data = tiff(drawing(1), drawing(2))
    (picture := Image.open(io.BytesIO(data))).seek(1)
    link_at = picture.tag_v2.offset + 2 + 12 * len(picture.tag_v2)
    assert page_count(content_of(data[:link_at] + data[4:8] + data[link_at + 4 :]), "x") == 2
    cut = data[:link_at] + struct.pack("<I", len(data) + 99) + data[link_at + 4 :]
    assert pixels(cut, 2) == drawing(2)
    with pytest.raises(RequestError, match="this page is damaged, cut off"):
        page_file(cut, 3)


def test_a_damaged_page_of_a_tiff_does_not_pass_for_a_black_one():
    data = tiff(drawing(1), drawing(2), black := Image.new("RGB", (9, 9)), compression="tiff_lzw")
    (picture := Image.open(io.BytesIO(data))).seek(1)
    at = data.index(struct.pack("<H", 278), picture.tag_v2.offset) + 8
    damaged = data[:at] + bytes(4) + data[at + 4 :]  # no rows in a strip
    with pytest.raises(RequestError):
        page_file(damaged, 2)
    assert pixels(damaged, 3) == black


def test_a_late_page_of_a_tiff_reads_no_more_directories_than_the_first(monkeypatch):
    document, loads, load = (
        Content(tiff(*[drawing(1, (4, 4))] * 60), ""),
        [],
        TiffImagePlugin.ImageFileDirectory_v2.load,
    )
    monkeypatch.setattr(TiffImagePlugin.ImageFileDirectory_v2, "load", lambda *given: loads.append(load(*given)))
    page_file(document, 1)
    for_first = len(loads)
    page_file(document, 60)
    assert len(loads) == 2 * for_first > 0


def test_too_many_pages_are_refused(monkeypatch):
    monkeypatch.setattr(pages, "MAX_PAGES", 2)
    for data in (numbered_pdf(3), tiff(*[drawing(1)] * 5)):
        with pytest.raises(RequestError, match="more pages than the limit of 2"):
            page_count(Content(data, ""), "x")


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(8, len(data))
        new = chance.choice([chance.randbytes(1), b"\0", b"\xff" * 4, b"9", b"-", b"99999999", data[at // 2 :][:20]])
        data[at : at + chance.choice([len(new), len(new), len(new), 0, 30])] = new
    return bytes(data[: chance.randrange(8, len(data))] if chance.random() < 0.1 else data)


@pytest.mark.parametrize("rounds", [1, pytest.param(30, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("kind", "count"), [("pdf", 20), ("tiff", 150)])
def test_a_mutated_document_gives_pages_or_a_clear_error(kind, count, rounds):
    chance, outcomes = random.Random(2), set()
    if kind == "pdf":
        scan = with_picture(file_bytes(drawing(1), "JPEG"), "DCTDecode")
        seeds = [numbered_pdf(2), filled_form("Yes"), annotated(text("a")), scan, pdf(SQUARE, user_password="")]
    else:
        small = [(picture.resize((4, 4)), options) for picture, options in varied_pages()]
        seeds = [tiff(*small[:3]), tiff(*small[3:]), tiff(*[drawing(1, (4, 4))] * 3, big_tiff=True)]
    for _ in range(count * rounds):
        document = Content(mutated(chance.choice(seeds), chance), "")
        try:
            outcomes.add(pixels(document, chance.randint(1, page_count(document, "x"))).mode)
        except RequestError as error:
            outcomes.add(error.status)
    assert outcomes == {"RGB", 400}
