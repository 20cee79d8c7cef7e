"""A PDF's page is drawn whole or refused, and a fault that costs no pixel is overlooked."""

import random
import zlib

import pikepdf
import pytest

from prefill_pool.media.pdf_process import Pdf
from prefill_pool.media.pdf_streams import is_whole
from tests.support.documents import pdf, stream, text
from tests.support.pdf_pictures import PACKINGS, packed, showing

SQUARE = "0 0 1 rg 0 0 306 396 re f"
WORDS = " ".join(text(f"Line {number * 7919}") for number in range(50)).encode()
FLATE = zlib.compress(WORDS)
FORM = "/Subtype/Form/BBox[0 0 612 792]"
NOISE = random.Random(1).randbytes(200_000)
DAMAGES = {
    "half": lambda data: data[: len(data) // 2],
    "zeros for a half": lambda data: data[: len(data) // 2].ljust(len(data), b"\0"),
    "noise for a half": lambda data: (data[: len(data) // 2] + NOISE)[: len(data)],
    "noise": lambda data: NOISE[: len(data)],
    "empty": lambda _: b"",
}


def drawn(document, page=1):
    return Pdf(document).draw(page)


def passes(data, entries):
    return is_whole(pikepdf.Object.parse(f"<<{entries}>>".encode()), data)


def with_content(data, entries="", contents="4 0 R"):
    return pdf("", objects=[stream(data, entries)]).replace(b"/Contents 6 0 R", f"/Contents {contents}".encode())


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def annotated(entries, *objects, catalog=""):
    return pdf(("", "/Annots[4 0 R]"), catalog=catalog, objects=[f"<</Rect[0 0 612 792]{entries}>>", *objects])


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_picture_passes_only_if_it_is_whole(packing):
    data, entries = packed(packing)
    assert passes(data, entries) and passes(data + b"\r\n", entries)
    kinds = ["half", "empty"] if packing == "plain" else DAMAGES  # Any bytes are pixels there.
    assert [kind for kind in kinds if passes(DAMAGES[kind](data), entries)] == []


@pytest.mark.parametrize("packing", ["Flate", "LZW", "JPEG", "G4", "JBIG2"])
def test_a_page_is_refused_for_a_scratch_in_its_picture(packing):
    data, entries = packed(packing)
    assert len(drawn(showing(data, entries)).getcolors(1 << 24)) > 1
    with pytest.raises(ValueError, match="a picture of 256 by 192 pixels on this page is damaged"):
        drawn(showing(data[:2000] + NOISE[:400] + data[2400:], entries))


@pytest.mark.parametrize(
    ("packing", "save"),
    [
        ("Flate", lambda data: data[:-4]),  # no checksum
        ("plain", lambda data: data[: -256 * 3]),  # no last row
        ("JPEG", lambda data: data[:-2]),  # no end marker
        ("JPEG", lambda data: b"\n" + data[:-2] + bytes(500) + data[-2:]),
        ("G4", lambda data: data[:-3]),  # no end code
    ],
)
def test_a_picture_that_is_only_sloppy_passes(packing, save):
    data, entries = packed(packing)
    assert passes(save(data), entries)


def test_half_a_jpeg_does_not_pass_for_its_end_marker():
    data, entries = packed("JPEG")
    assert not passes(data[: len(data) // 2] + data[-2:], entries)


def test_an_arithmetic_jbig2_must_end_with_its_pixels():
    data, entries = packed("JBIG2")
    header = data[:37] + (18 + 8 + 300 + 2).to_bytes(4) + data[41:58] + b"\0" + b"\x03\xff\xfd\xff\x02\xfe\xfe\xfe"
    assert not passes(header + NOISE[:300].replace(b"\xff", b"\0") + b"\xff\xac", entries)


HALF_JPEG = packed("JPEG")[0][:9000], packed("JPEG")[1]
FONT = "/Subtype/TrueType/BaseFont/Own/FontDescriptor<</FontFile2 4 0 R>>"
PATTERN = "/PatternType 1/PaintType 1/TilingType 1/BBox[0 0 9 9]/XStep 9/YStep 9"
LOSSES = {
    "content is damaged or missing": [
        with_content(FLATE[: len(FLATE) // 2], "/Filter/FlateDecode"),
        with_content(flipped(FLATE, len(FLATE) // 2), "/Filter/FlateDecode"),
        with_content(WORDS, "/Filter/FlateDecode"),
        with_content(WORDS, "/Filter/NoSuchDecode"),
        with_content(WORDS + NOISE[:400]),
        with_content(bytes(400)),
        with_content("these words draw nothing"),
        with_content("BT (never closed Tj ET " + SQUARE),
        with_content("", contents="9 0 R"),
        with_content("", contents="3 0 R"),
        with_content(SQUARE, contents="[4 0 R 9 0 R]"),
        pdf("/X Do", resources="/XObject<</X 4 0 R>>", objects=[stream(NOISE[:400], FORM)]),
    ],
    "a picture on this page is missing": [
        pdf("/I Do"),
        pdf("/I Do", resources="/XObject<</I 9 0 R>>"),
        pdf("/Pattern cs /P scn 0 0 99 99 re f", resources="/Pattern<</P 4 0 R>>", objects=[stream("/I Do", PATTERN)]),
        annotated("/Subtype/Stamp/AP<</N 5 0 R>>", stream("/I Do", FORM)),
    ],
    "pixels on this page is damaged": [
        showing(packed("Flate")[0], packed("Flate")[1] + "/SMask 5 0 R", stream(*HALF_JPEG)),
        pdf(b"BI /W 256/H 192/BPC 8/CS/RGB/F[/AHx/DCT] ID " + HALF_JPEG[0].hex().encode() + b"> EI"),
    ],
    "a font on this page is damaged": [pdf(text("a"), font=FONT, objects=[stream(FLATE[:99], "/Filter/FlateDecode")])],
    "a font on this page is missing": [pdf(text("a")).replace(b"/F 3 0 R", b"/F 9 0 R")],
    "an annotation on this page is missing": [annotated("/Subtype/Stamp/AP<</N 9 0 R>>")],
    "not where the file's index says": [
        pdf(text("a")).replace(b"%010d" % pdf(text("a")).index(b"5 0 obj"), b"%010d" % pdf(text("a")).index(b"3 0 obj"))
    ],
}


@pytest.mark.parametrize(
    ("cause", "document"), [(cause, it) for cause, documents in LOSSES.items() for it in documents], ids=lambda _: ""
)
def test_a_page_that_has_lost_something_says_what(cause, document):
    with pytest.raises(ValueError, match=cause):
        drawn(document)


def test_damage_costs_only_the_page_that_draws_it():
    document = pdf(SQUARE, "/I Do", SQUARE, SQUARE, resources="/XObject<</I 4 0 R>>", objects=[stream(*HALF_JPEG)])
    opened = Pdf(document.replace(b"9 0 R 11 0 R", b"1 0 R 11 0 R").replace(b"7 0 R 1 0 R", b"7 0 R 0 0 R"))
    assert opened.draw(1) == opened.draw(4) == drawn(pdf(SQUARE))
    for page in (2, 3):
        with pytest.raises(ValueError, match="damaged"):
            opened.draw(page)


def test_a_page_that_is_truly_blank_is_drawn():
    blanks = [with_content("", contents=it) for it in ("null ", "[   ]")] + [with_content("", "/Filter/FlateDecode")]
    blanks.append(pdf("").replace(b"/Contents 5 0 R", b" " * 15))
    assert {drawn(blank).getcolors(1)[0][1] for blank in blanks} == {(255, 255, 255)}


def test_content_that_is_only_sloppy_is_drawn():
    unfinished = (packer := zlib.compressobj()).compress(WORDS) + packer.flush(zlib.Z_SYNC_FLUSH)
    sloppy = [with_content(data, "/Filter/FlateDecode") for data in (FLATE[:-4], unfinished)]
    sloppy += [with_content(WORDS + b" Q Q 1 oops /None gs \x01 7"), with_content(WORDS + b" [(a) Tc] pop")]
    sloppy.append(with_content(WORDS).replace(b"/Length %d" % len(WORDS), b"/Length %d" % (len(WORDS) - 99)))
    wanted = drawn(pdf(WORDS))
    assert all(drawn(document) == wanted for document in sloppy)


@pytest.mark.parametrize("field", ["/FT/Tx/T(colour)/V(blue)", ""], ids=["without its form", "without its field"])
def test_a_filled_field_shows_in_a_file_that_was_split(field):
    assert drawn(annotated(f"/Subtype/Widget{field}/AP<</N 5 0 R>>", stream(SQUARE, FORM))) == drawn(pdf(SQUARE))


GEOMETRY = "/C[1 0 0]/L[9 9 99 99]/Vertices[9 9 99 99 99 9]/InkList[[9 9 99 99]]/QuadPoints[9 99 99 99 9 9 99 9]"


@pytest.mark.parametrize(
    "entries",
    [
        *(f"/Subtype/{kind}" for kind in ["Text", "Square", "Circle", "Ink", "Highlight", "FileAttachment"]),
        "/Subtype/FreeText/Contents(red)/DA(/Helv 24 Tf 0 g)",
        "/Subtype/Widget/FT/Tx/T(colour)/V(caf\\351)/DA(/Helv 24 Tf 0 g)",
    ],
)
def test_an_annotation_without_an_appearance_gets_one(entries):
    assert not drawn(annotated(entries + GEOMETRY)).getcolors(1)


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        *((f"/Subtype/{kind}", f"a {kind} annotation") for kind in ["Line", "Polygon", "PolyLine", "Stamp", "Redact"]),
        ("/Subtype/Widget/V(red)", "a form field on this page has no appearance"),
        ("/Subtype/FreeText/Contents<FEFF0F40>/DA(/Helv 24 Tf 0 g)", "letters that its font lacks"),
    ],
)
def test_an_annotation_that_cannot_be_given_an_appearance_is_named(entries, cause):
    with pytest.raises(ValueError, match=cause):
        drawn(annotated(entries + GEOMETRY))


def test_an_annotation_that_shows_nothing_needs_no_appearance():
    unseen = ["/Subtype/Link", "/Subtype/Popup", "/Subtype/Polygon/F 2", "/Subtype/Widget/FT/Sig/T(a)"]
    assert all(drawn(annotated(entries)).getcolors(1) for entries in unseen)
