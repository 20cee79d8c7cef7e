"""Files that Pillow cannot write, and one of each kind that a release decoded wrongly."""

import struct
import zlib

import numpy as np

from tests.support.profiles import SRGB, SWAPPED
from tests.support.samples import drawing, file_bytes

DRAWING = drawing(1, (64, 48))
GREY = np.asarray(DRAWING.convert("L"))
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6"/></x:xmpmeta>'


def directory(order, tags):
    """Of a TIFF. Each tag has one number, or up to four bytes of text."""
    entries = (
        struct.pack(f"{order}HHI4s", tag, 2, len(value), value)
        if isinstance(value, bytes)
        else struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0)
        if value < 1 << 16 and tag != 330
        else struct.pack(f"{order}HHII", tag, 4, 1, value)
        for tag, value in sorted(tags.items())
    )
    return struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


def tiff(values, order="<", compressed=False, tags=None, child=None, signature=b""):
    """Grey, with samples of the array's type. `child` has the tags of a picture that hangs from this one."""
    strip = values.astype(values.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if compressed else strip
    before = signature.ljust(8, b"\0") + directory(order, child or {})
    own = {256: values.shape[1], 257: values.shape[0], 258: 8 * values.itemsize, 259: 8 if compressed else 1, 262: 1}
    own |= {273: 8 + len(before), 279: len(strip), 339: "uif".index(values.dtype.kind) + 1}
    header = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(before) + len(strip))
    return header + before + strip + directory(order, own | ({330: 16} if child else {}) | (tags or {}))


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def with_chunks(png, *chunks):
    return png[:33] + b"".join(chunks) + png[33:]


def deep_png(samples):
    """Of 16 bits, with one to four channels."""
    height, width, channels = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def cropped_avif(picture, box, **options):
    """Pillow writes no crop box, so one takes the place of an ICC profile's, which is as long."""
    left, top, right, bottom = box
    offsets = left + right - picture.width, 2, top + bottom - picture.height, 2
    crop = b"clap" + struct.pack(">8i", right - left, 1, bottom - top, 1, *offsets)
    data = file_bytes(picture, "AVIF", icc_profile=b"p" * 28, **options)
    data = bytearray(data.replace(b"colrprof" + b"p" * 28, crop))
    data[data.index(b"ipma") + 18] |= 0x80  # The fourth property of the first item is now essential.
    return bytes(data)


def cut_then_zeros(jpeg, length):
    return jpeg[:length] + bytes(4 * len(jpeg))


JPEG = file_bytes(DRAWING, "JPEG")
# With these sizes, a wrong decoding has the same prompt as the right one, so only the digest can tell them apart.
CORRECTED = {
    "float.tif": tiff(GREY.astype("f4") + 20),
    "int32.tif": tiff(GREY[::-1].astype("i4")),
    "fax.tif": file_bytes(DRAWING.convert("1"), "TIFF", dpi=(204, 196), compression="group3"),
    "xmp.avif": file_bytes(drawing(2, (48, 48)), "AVIF", xmp=XMP),
    "crop.avif": cropped_avif(DRAWING, (8, 6, 40, 30)),
    "profile.tif": file_bytes(drawing(3, (64, 48)), "TIFF", icc_profile=SWAPPED),
    "12-bit.tif": tiff(GREY[:, ::-1].astype("u2") * 16),
}
REFUSED = {"cut.jpg": cut_then_zeros(JPEG, len(JPEG) - 200), "raw.tif": tiff(GREY, tags={50706: 1})}
ORDINARY = {
    "plain.jpg": JPEG,
    "padded.jpg": JPEG + bytes(100),
    "plain.png": file_bytes(DRAWING),
    "srgb.jpg": file_bytes(drawing(4, (64, 48)), "JPEG", icc_profile=SRGB),
    "8-bit.tif": file_bytes(DRAWING, "TIFF", dpi=(300, 299.99)),
    "16-bit.tif": tiff(GREY.astype("u2") * 200),
    "plain.avif": file_bytes(DRAWING, "AVIF"),
    "tagged.avif": file_bytes(DRAWING, "AVIF", xmp=XMP.replace(b'"6"', b'"1"')),
}
