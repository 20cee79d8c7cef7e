"""What pdfium leaves blank without a word: annotations, letters that no font has, and pictures that it cannot decode.

This runs in the process of `pdf_child.py`.
"""

import ctypes
import io
import unicodedata
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from PIL import ImageFont
from pypdfium2 import raw  # type: ignore[import-untyped]

_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
# Links, pop-ups and players add nothing to what a page says, and pdfium draws the other kinds.
_NEVER_DRAWN = {"Line", "Polygon", "PolyLine", "Stamp", "Caret", "Redact", "Watermark"}
_ICONS = {"FileAttachment", "Sound"}
_CHOICES = {raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX}
_ADVICE = "print the file to a new PDF from a viewer"
_LEAST_UNKNOWN_CODES = 3  # One or two are stray control characters, or bullets.
_OPENTYPE_STARTS = b"\0\1\0\0", b"OTTO", b"ttcf", b"true"
_NO_LETTER = "\U0010ffff"
_LEAST_PICTURE_PIXELS = 1024  # Smaller ones are spacers and rules.


class Annotations:
    """The annotations and form fields that one page shows. One that brings no appearance is the viewer's to draw."""

    def __init__(self, page: Any, form: Any) -> None:
        """Lets the form fill in the page's fields, and relabels what pdfium draws only as another kind."""
        every = (raw.FPDFPage_GetAnnot(page, index) for index in range(raw.FPDFPage_GetAnnotCount(page)))
        self._form, self._shown = form, [it for it in every if it and _is_shown(it)]
        self._bare = [it for it in self._shown if not _has_appearance(it)]
        raw.FORM_OnAfterLoadPage(page, form)
        for annotation in self._shown:
            kind, is_bare = _entry(annotation, "Subtype"), not _has_appearance(annotation)
            if kind == "Widget" and not is_bare and raw.FPDFAnnot_GetFormFieldType(form, annotation) <= 0:
                _relabel(annotation, "Stamp")  # It has lost its field, as in a file that was split or merged.
            elif kind in _ICONS and is_bare:
                _relabel(annotation, "Text")

    def undrawn(self) -> Iterator[str]:
        """A message for each that was not drawn. Ask once the page is drawn, since that makes the appearances."""
        for annotation in self._bare:
            kind = _entry(annotation, "Subtype")
            is_missed = kind in _NEVER_DRAWN and not raw.FPDFAnnot_HasKey(annotation, b"AP")
            if is_missed or (self._words(annotation) and not _has_appearance(annotation)):
                what = "form field" if kind == "Widget" else f"{kind} annotation"
                yield f"a {what} on this page has no appearance stream, so it cannot be drawn: {_ADVICE}"

    def letters_to_typeset(self) -> set[str]:
        """Letters that pdfium drops if a field's or note's font lacks them. All have ASCII; long text is clipped."""
        typed = (it for it in self._bare if raw.FPDFAnnot_GetFormFieldType(self._form, it) not in _CHOICES)
        return {letter for it in typed for letter in self._words(it) if letter.isalnum() and not letter.isascii()}

    def _words(self, annotation: Any) -> str:
        """The text that the reader should see in a note or a field."""
        if (kind := _entry(annotation, "Subtype")) != "Widget":
            return _entry(annotation, "Contents").strip() if kind == "FreeText" else ""
        if (field := raw.FPDFAnnot_GetFormFieldType(self._form, annotation)) <= 0:
            return _entry(annotation, "V").strip().removeprefix("Off")
        is_password = raw.FPDFAnnot_GetFormFieldFlags(self._form, annotation) & raw.FPDF_FORMFLAG_TEXT_PASSWORD
        if field not in (raw.FPDF_FORMFIELD_TEXTFIELD, *_CHOICES) or is_password:
            return ""
        return _text(raw.FPDFAnnot_GetFormFieldValue, self._form, annotation).strip()


def _is_shown(annotation: Any) -> bool:
    if raw.FPDFAnnot_GetSubtype(annotation) == raw.FPDF_ANNOT_LINK:  # An index has thousands.
        return False
    raw.FPDFAnnot_GetRect(annotation, box := raw.FS_RECTF())
    return (box.left, box.top) != (box.right, box.bottom) and not raw.FPDFAnnot_GetFlags(annotation) & _NOT_SHOWN


def _has_appearance(annotation: Any) -> bool:
    return bool(raw.FPDFAnnot_GetAP(annotation, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL, None, 0) > 2)  # its final zero


def _relabel(annotation: Any, kind: str) -> None:
    wide = ctypes.create_string_buffer(f"{kind}\0".encode("utf-16-le"))
    raw.FPDFAnnot_SetStringValue(annotation, b"Subtype", ctypes.cast(wide, raw.FPDF_WIDESTRING))


def _entry(annotation: Any, key: str) -> str:
    return _text(raw.FPDFAnnot_GetStringValue, annotation, key.encode())


def _text(get: Callable[..., int], *arguments: Any) -> str:
    buffer = ctypes.create_string_buffer(get(*arguments, None, 0))
    get(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw[:-2].decode("utf-16-le", errors="replace")


def undecoded_pictures(page: Any, objects: list[Any]) -> Iterator[str]:
    """A message for each picture that pdfium could not decode."""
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
