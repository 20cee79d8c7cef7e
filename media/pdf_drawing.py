"""Opens a PDF and draws a page of it whole, or says why not. This runs in the process of `pdf_child.py`."""

from collections.abc import Iterable
from typing import Any

from pypdfium2 import PdfBitmap, PdfDocument, PdfiumError, PdfSysfontBase, raw  # type: ignore[import-untyped]

from .pdf_damage import Inspection, Structure
from .pdf_gaps import Annotations, missing_fonts, undecoded_pictures

_LONGEST_EDGE_PIXELS = 2048  # what SmolVLM and granite-docling resize to
_LEAST_STRIP_WIDTH_PIXELS = 1024  # or else a till receipt would be too narrow to read
_MOST_STRIP_LENGTH_PIXELS = 16384
_MAX_SQUARE_POINTS = 178_000_000  # the largest picture that is read, at one pixel a point
_WIDE_FONTS = b"DejaVu Sans Book", b"DejaVu Sans", b"Liberation Sans"
_LINE_END_HYPHEN = "\ufffe"
_FORM_OPTIONS = raw.FPDF_FORMFILLINFO(version=2)

# The machine's fonts differ from node to node, so only a page that cannot do without them gets them.
raw.FPDF_SetSystemFontInfo(None)


class Refusal(Exception):
    """Says, in words for the user, why there is no result."""


class _MissingFont(Refusal):
    pass


class _MachineFonts(PdfSysfontBase):  # type: ignore[misc]
    def MapFont(self, handler: Any, weight: int, is_italic: int, charset: int, *others: Any) -> Any:
        """pdfium takes any font for Chinese, Japanese and Korean, but otherwise only one of the very name."""
        wide = (self.GetFont(handler, name) for name in _WIDE_FONTS if charset != raw.FXFONT_SYMBOL_CHARSET)
        return super().MapFont(handler, weight, is_italic, charset, *others) or next(filter(None, wide), None)


class Document:
    def __init__(self, data: bytes) -> None:
        self._data, self._pdfium = data, _open(data)
        self.page_count = len(self._pdfium)
        try:
            self._structure = Structure(data, self._pdfium)
            cause = self._structure.why_pages_mislead()
        except Exception:  # A damaged file may have any type of object anywhere.
            cause = "this PDF is damaged or cut short"
        if cause:
            raise Refusal(cause)

    def close(self) -> None:
        self._pdfium.close()

    def draw(self, number: int) -> tuple[int, int, bytes]:
        """The width, the height and the BGR pixels. Call it in a fork: it changes the state of both libraries."""
        try:
            page = self._pdfium[number - 1]
        except PdfiumError:
            raise Refusal("this page is damaged or missing") from None
        _refuse_any(self._structure.damage(number, inspection := Inspection()))
        try:
            return _drawn(self._pdfium, page, number)
        except _MissingFont:
            if inspection.needs_original_font:  # Another font would draw other letters.
                raise
        _MachineFonts().setup()
        again = PdfDocument(self._data)  # The first remembers its stand-ins.
        try:
            return _drawn(again, again[number - 1], number)
        except _MissingFont as refusal:
            packages = "fonts-noto-cjk for Chinese, Japanese and Korean, fonts-dejavu-core for most others"
            raise Refusal(f"{refusal}, or install a font that has the letters ({packages})") from None

    def text(self, number: int) -> str:
        """The page's text layer on one line, with the words joined that pdfium takes for hyphenated."""
        text: str = self._pdfium[number - 1].get_textpage().get_text_range()
        return " ".join(text.replace(_LINE_END_HYPHEN, "").split())


def _open(data: bytes) -> Any:
    try:
        document = PdfDocument(data)
    except PdfiumError as error:
        if empty := raw.FPDF_LoadMemDocument64(data, len(data), None):  # Then the error's code is an earlier file's.
            raw.FPDF_CloseDocument(empty)
            raise Refusal("it has no pages") from None
        causes = {
            raw.FPDF_ERR_PASSWORD: "it is encrypted, and needs a password: save a copy without one",
            raw.FPDF_ERR_SECURITY: "it is encrypted in a way that only its own viewer opens: save an unprotected copy",
        }
        raise Refusal(causes.get(error.err_code, "this PDF is damaged or cut short")) from None
    # pdfium would make do with what is there, and draw pages without their content.
    if b" obj" in data[max(0, data.rfind(b"%%EOF")) :] and not raw.FPDF_DocumentHasValidCrossReferenceTable(document):
        raise Refusal("this PDF is cut short: copy or download it again")
    # Looking for the last page finds all on the way, which each fork would otherwise do for itself.
    raw.FPDF_GetPageSizeByIndexF(document, len(document) - 1, raw.FS_SIZEF())
    return document


def _drawn(document: Any, page: Any, number: int) -> tuple[int, int, bytes]:
    form = raw.FPDFDOC_InitFormFillEnvironment(document, _FORM_OPTIONS)  # A file without a form may have fields.
    annotations = Annotations(page, form)
    width, height = _size_in_pixels(*page.get_size())
    bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    whole_page = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
    raw.FPDF_RenderPageBitmap(*whole_page)
    raw.FPDF_FFLDraw(form, *whole_page)
    _refuse_any(annotations.undrawn())
    letters = annotations.letters_to_typeset()
    is_flattened = raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS
    flat = document[number - 1] if is_flattened else page  # to check its annotations too
    objects = list(flat.get_objects([raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_TEXT]))
    _refuse_any(undecoded_pictures(flat, objects))
    for font in missing_fonts(flat, objects):
        cause = f"this page has text in the font {font!r}, which the file does not hold"
        raise _MissingFont(f"{cause}: save it again with its fonts embedded")
    if letters and (dropped := letters - set(flat.get_textpage().get_text_range())):
        cause = f"a form field or a note on this page has letters that its font lacks, such as {min(dropped)!r}"
        raise _MissingFont(f"{cause}: print the file to a new PDF from a viewer")
    return width, height, bytes(bitmap.buffer)


def _refuse_any(causes: Iterable[str]) -> None:
    for cause in causes:
        raise Refusal(cause)


def _size_in_pixels(width_points: float, height_points: float) -> tuple[int, int]:
    """Only the page's shape counts. Scanners write any size, and pdfium does not tell a page's `UserUnit`."""
    short, long = sorted((width_points, height_points))
    if not 0 < short * long <= _MAX_SQUARE_POINTS:
        size = f"{width_points:,.0f} by {height_points:,.0f} points"
        raise Refusal(f"this page is {size}, and the limit is {_MAX_SQUARE_POINTS:,} square points: scale it down")
    scale = min(max(_LONGEST_EDGE_PIXELS / long, _LEAST_STRIP_WIDTH_PIXELS / short), _MOST_STRIP_LENGTH_PIXELS / long)
    return max(1, round(width_points * scale)), max(1, round(height_points * scale))
