"""Annotations and form fields that pdfium would leave out. One that brings no appearance is the viewer's to draw.

This runs in the process of `pdf_child.py`.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

_NOT_SHOWN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
# Links, pop-ups and players add nothing to what a page says, and pdfium draws the other kinds.
_NEVER_DRAWN = {"Line", "Polygon", "PolyLine", "Stamp", "Caret", "Redact", "Watermark"}
_ICONS = {"FileAttachment", "Sound"}
_CHOICES = {raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX}
_ADVICE = "print the file to a new PDF from a viewer"


class Annotations:
    """Those that one page shows."""

    def __init__(self, page: Any, form: Any) -> None:
        """It lets the form fill in the page's fields, and relabels what pdfium draws only as another kind."""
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
        """Each in words for the user. Ask once the page is drawn, since that makes the appearances."""
        for annotation in self._bare:
            kind = _entry(annotation, "Subtype")
            is_missed = kind in _NEVER_DRAWN and not raw.FPDFAnnot_HasKey(annotation, b"AP")
            if is_missed or (self._words(annotation) and not _has_appearance(annotation)):
                what = "form field" if kind == "Widget" else f"{kind} annotation"
                yield f"a {what} on this page has no appearance stream, so it cannot be drawn: {_ADVICE}"

    def letters_to_typeset(self) -> set[str]:
        """pdfium drops those that a field's or a note's font lacks. Each font has ASCII, and long text is clipped."""
        typed = (it for it in self._bare if raw.FPDFAnnot_GetFormFieldType(self._form, it) not in _CHOICES)
        return {letter for it in typed for letter in self._words(it) if letter.isalnum() and not letter.isascii()}

    def _words(self, annotation: Any) -> str:
        """What the reader should see in it."""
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
