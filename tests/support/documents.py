"""PDFs and TIFFs, made by code."""

import hashlib
import io
import struct

from PIL import Image, TiffImagePlugin

HELVETICA = "/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding"
ENDLESS = "/G gs " + "0 0 612 792 re f " * 20_000  # blends the whole page again and again, for many minutes
_PASSWORD_PADDING = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
_FILE_ID = b"0123456789abcdef"


def text(words):
    """A page's content."""
    return f"BT /F 24 Tf 72 700 Td ({words}) Tj ET"


def stream(data, entries=""):
    return entries, data.encode("latin-1") if isinstance(data, str) else data


def pdf(*pages, font=HELVETICA, resources="", catalog="", objects=(), user_password=None):
    """A page is its content, or that and more entries for its dictionary. `objects` are numbered from 4."""
    resources = f"/Resources<</Font<</F 3 0 R>>/ExtGState<</G<</ca 0.5/BM/Hue>>>>{resources}>>"
    first = 4 + len(objects)
    kids = " ".join(f"{first + 2 * index} 0 R" for index in range(len(pages)))
    all_objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]/MediaBox[0 0 612 792]{resources}>>",
        f"<</Type/Font{font}>>",
        *objects,
    ]
    for page in pages:
        content, entries = page if isinstance(page, tuple) else (page, "")
        all_objects += [f"<</Type/Page/Parent 2 0 R/Contents {len(all_objects) + 2} 0 R{entries}>>", stream(content)]
    key, encryption = (None, "") if user_password is None else _encryption(user_password)
    file, offsets = bytearray(b"%PDF-1.7\n"), []
    for number, body in enumerate(all_objects, 1):
        if isinstance(body, tuple):
            entries, data = body
            data = _rc4(hashlib.md5(key + struct.pack("<IB", number, 0)).digest()[:10], data) if key else data
            body = f"<</Length {len(data)}{entries}>>stream\n{data.decode('latin-1')}\nendstream"
        offsets.append(len(file))
        file += f"{number} 0 obj\n{body}\nendobj\n".encode("latin-1")
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    trailer = f"trailer<</Size {len(offsets) + 1}/Root 1 0 R{encryption}>>\nstartxref\n{len(file)}\n%%EOF\n"
    return bytes(file) + f"xref\n0 {len(offsets) + 1}\n0000000000 65535 f \n{table}{trailer}".encode()


def numbered_pdf(count):
    return pdf(*(text(f"Page {number}") for number in range(1, count + 1)))


def _encryption(user_password):
    """The standard's second revision, with 40 bits of RC4."""
    user = (user_password.encode() + _PASSWORD_PADDING)[:32]
    owner_entry = _rc4(hashlib.md5((b"owner" + _PASSWORD_PADDING)[:32]).digest()[:5], user)
    key = hashlib.md5(user + owner_entry + struct.pack("<i", -64) + _FILE_ID).digest()[:5]
    entries = f"/Filter/Standard/V 1/R 2/P -64/O<{owner_entry.hex()}>/U<{_rc4(key, _PASSWORD_PADDING).hex()}>"
    return key, f"/Encrypt<<{entries}>>/ID[<{_FILE_ID.hex()}><{_FILE_ID.hex()}>]"


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, i, j = bytearray(), 0, 0
    for byte in data:
        i = (i + 1) % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def tiff(*pages, **options):
    """A page is a picture, or that and its own options for saving."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for page in pages:
            picture, own = (page, {}) if isinstance(page, Image.Image) else page
            picture.save(writer, "TIFF", **options | own)
            writer.newFrame()
    return file.getvalue()
