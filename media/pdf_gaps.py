"""What pdfium leaves blank without a word: letters that no font has, and pictures that it cannot decode.

This runs in the process of `pdf_child.py`.
"""

import ctypes
import io
import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import Any

from PIL import ImageFont
from pypdfium2 import raw  # type: ignore[import-untyped]

_LEAST_UNKNOWN_CODES = 3  # One or two are stray control characters, or bullets.
_OPENTYPE_STARTS = b"\0\1\0\0", b"OTTO", b"ttcf", b"true"
_NO_LETTER = "\U0010ffff"
_LEAST_PICTURE_PIXELS = 1024  # Smaller ones are spacers and rules.


def undecoded_pictures(page: Any, objects: list[Any]) -> Iterator[str]:
    """Each in words for the user."""
    for picture in (it for it in objects if it.type == raw.FPDF_PAGEOBJ_IMAGE):
        raw.FPDFImageObj_GetImageMetadata(picture, page, found := raw.FPDF_IMAGEOBJ_METADATA())
        if found.width * found.height >= _LEAST_PICTURE_PIXELS and not found.bits_per_pixel:
            yield f"a picture of {found.width} by {found.height} pixels on this page is damaged, or too large to decode"


def missing_fonts(page: Any, objects: list[Any]) -> Iterator[str]:
    """The names of the fonts that the file does not hold, and whose stand-ins lack some letter of this page."""
    runs = [it for it in objects if it.type == raw.FPDF_PAGEOBJ_TEXT and _shows_in_stand_in(it)]
    for run in runs:  # pdfium lists no text that has no width, as a lone missing letter has. An outline gives it one.
        raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_STROKE)
        raw.FPDFPageObj_SetStrokeWidth(run, 1)
        raw.FPDFPageObj_Transform(run, 1, 0, 0, 1, 0, 0)
    for font in _fonts_lacking_letters(page.get_textpage()) if runs else ():
        raw.FPDFFont_GetBaseFontName(font, name := ctypes.create_string_buffer(256), len(name))
        yield name.value.decode(errors="replace")


def _fonts_lacking_letters(text: Any) -> Iterator[Any]:
    unknown_codes = set()
    for index in range(text.count_chars()):
        run = raw.FPDFText_GetTextObject(text, index)
        if not run or not _shows_in_stand_in(run):
            continue
        font, code = raw.FPDFTextObj_GetFont(run), raw.FPDFText_GetUnicode(text, index)
        if raw.FPDFText_HasUnicodeMapError(text, index):  # Only the missing font could tell which letter it is.
            if code > ord(" ") and not raw.FPDFFont_GetGlyphPath(font, code, 1):
                unknown_codes.add(code)
            if len(unknown_codes) >= _LEAST_UNKNOWN_CODES:
                yield font
        elif 0x7F < code < 0x110000 and _carries_meaning(chr(code)) and not _has_glyph(font, code):
            yield font


def _has_glyph(font: Any, code: int) -> bool:
    """Where a built-in font has no glyph, one of this machine's has its box for unknown letters."""
    return bool(raw.FPDFFont_GetGlyphPath(font, code, 1)) and not _is_box(ctypes.addressof(font.contents), code)


@cache
def _is_box(font_address: int, code: int) -> bool:
    face = _machine_face(font_address)
    return face is not None and bytes(face.getmask(chr(code))) == bytes(face.getmask(_NO_LETTER))


@cache
def _machine_face(font_address: int) -> ImageFont.FreeTypeFont | None:
    font = ctypes.cast(font_address, raw.FPDF_FONT)
    raw.FPDFFont_GetFontData(font, None, 0, size := ctypes.c_size_t())
    raw.FPDFFont_GetFontData(font, data := (ctypes.c_ubyte * size.value)(), size.value, size)
    if bytes(data[:4]) not in _OPENTYPE_STARTS:  # The built-in fonts are all PostScript.
        return None
    return ImageFont.truetype(io.BytesIO(data), 32, layout_engine=ImageFont.Layout.BASIC)


def _carries_meaning(character: str) -> bool:
    """Letters, digits, and signs of currency and mathematics. pdfium gives a rare Chinese letter as two surrogates."""
    return character.isalnum() or unicodedata.category(character) in ("Sc", "Sm", "Cs")


def _shows_in_stand_in(run: Any) -> bool:
    """Whether this text is drawn with a built-in font in place of its own. The text that OCR adds is not drawn."""
    if raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
        return False
    return bool(font := raw.FPDFTextObj_GetFont(run)) and _is_stand_in(ctypes.addressof(font.contents))


@cache
def _is_stand_in(font_address: int) -> bool:
    """A font whose letters are drawings in the file does not count as embedded either, but it has no font data."""
    font = ctypes.cast(font_address, raw.FPDF_FONT)
    raw.FPDFFont_GetFontData(font, None, 0, data_bytes := ctypes.c_size_t())
    return bool(data_bytes.value) and not raw.FPDFFont_GetIsEmbedded(font)
