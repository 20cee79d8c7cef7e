"""Pictures in each of the ways that a PDF packs them."""

import io
import struct
import zlib
from functools import cache

from PIL import Image, ImageDraw

from .documents import pdf, stream
from .samples import file_bytes

SIZE = 256, 192
_FAXES = {
    "G4": ("group4", {}, "/K -1"),
    "G3": ("group3", {}, "/K 0/EndOfLine true"),
    "G3-2D": ("group3", {292: 1}, "/K 4/EndOfLine true"),
    "G3-aligned": ("tiff_ccitt", {}, "/K 0/EncodedByteAlign true"),
}
PACKINGS = ["plain", "Flate", "LZW", "RunLength", "JPEG", "progressive", "JPX", "JBIG2", "G4-aligned", *_FAXES]


def scan():
    pen = ImageDraw.Draw(picture := Image.new("RGB", SIZE, "white"))
    for row in range(12):
        pen.text((row, row * 16), f"Line {row * 7919} of a page that was scanned", (row * 9, 0, 40), font_size=13)
    return picture


@cache
def packed(packing):
    """The data, and the entries of its dictionary."""
    picture, size = scan(), "/Subtype/Image/Width {}/Height {}".format(*SIZE)
    colour = f"{size}/BitsPerComponent 8/ColorSpace/DeviceRGB"
    bilevel = f"{size}/BitsPerComponent 1/ColorSpace/DeviceGray"
    if packing in _FAXES:
        compression, tags, options = _FAXES[packing]
        data = _strip(picture.convert("1", dither=0), compression, tags)
        return data, f"{bilevel}/Filter/CCITTFaxDecode/DecodeParms<</Columns {SIZE[0]}/BlackIs1 true{options}>>"
    if packing == "G4-aligned":
        options = f"/Columns {SIZE[0]}/BlackIs1 true/K -1/EncodedByteAlign true"
        return _aligned_g4(picture.convert("1", dither=0)), f"{bilevel}/Filter/CCITTFaxDecode/DecodeParms<<{options}>>"
    if packing == "JBIG2":
        return _jbig2(picture.convert("1", dither=0)), f"{bilevel}/Filter/JBIG2Decode"
    data, filter = {
        "plain": lambda: (picture.tobytes(), "[]"),
        "Flate": lambda: (zlib.compress(picture.tobytes()), "/FlateDecode"),
        "LZW": lambda: (_strip(picture, "tiff_lzw"), "/LZWDecode"),
        "RunLength": lambda: (_strip(picture, "packbits") + b"\x80", "/RunLengthDecode"),
        "JPEG": lambda: (file_bytes(picture, "JPEG"), "/DCTDecode"),
        "progressive": lambda: (file_bytes(picture, "JPEG", progressive=True), "/DCTDecode"),
        "JPX": lambda: (file_bytes(picture, "JPEG2000"), "/JPXDecode"),
    }[packing]()
    return data, f"{colour}/Filter{filter}"


def showing(data, entries, *objects):
    page = "612 0 0 792 0 0 cm /I Do"
    return pdf(page, resources="/XObject<</I 4 0 R>>", objects=[stream(data, entries), *objects])


def _strip(picture, compression, tags=None):
    data = file_bytes(picture, "TIFF", compression=compression, strip_size=1 << 30, tiffinfo=tags or {})
    found = Image.open(io.BytesIO(data)).tag_v2
    return data[found[273][0] :][: found[279][0]]


def _aligned_g4(picture):
    """A row's code is what it adds to the code of the rows above it, which ends in two codes of 12 bits."""
    data, done = b"", 0
    for height in range(1, picture.height + 1):
        strip = _strip(picture.crop((0, 0, picture.width, height)), "group4")
        bits = f"{int.from_bytes(strip):0{len(strip) * 8}b}".rstrip("0")[:-24]
        row, done = bits[done:] + "0" * (-len(bits[done:]) % 8), len(bits)
        data += int(row, 2).to_bytes(len(row) // 8)
    return data


def _jbig2(picture):
    """A page of one region, coded as a fax is."""
    page = struct.pack(">4IBH", *SIZE, 0, 0, 0, 0)
    region = struct.pack(">4IBB", *SIZE, 0, 0, 0, 1) + _strip(picture.point(lambda level: 255 - level), "group4")
    segments = enumerate([(48, page), (38, region)])
    return b"".join(struct.pack(">IBBBI", number, kind, 0, 1, len(body)) + body for number, (kind, body) in segments)
