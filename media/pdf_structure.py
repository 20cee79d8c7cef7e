"""A PDF's objects, which pdfium does not show, as qpdf reads them. This runs in the process of `pdf_child.py`."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import pikepdf
from pikepdf import Dictionary
from pypdfium2 import raw  # type: ignore[import-untyped]

from .pdf_damage import Inspection, is_lost
from .pdf_streams import listed

_MAX_TREE_DEPTH = 256
_MAX_OBJECT_NUMBER = 4 << 20  # pdfium's


class Structure:
    def __init__(self, data: bytes, document: Any) -> None:
        """The two libraries mend a wrong index differently. pdfium's way counts, so then qpdf reads pdfium's copy."""
        if raw.FPDF_DocumentHasValidCrossReferenceTable(document):
            with contextlib.suppress(pikepdf.PdfError, pikepdf.PasswordError):
                self._read(data)
                if not self._was_mended():
                    return
        document.save(copy := io.BytesIO(), flags=raw.FPDF_REMOVE_SECURITY)
        # qpdf drops an object whose number is above a third of the file's size.
        body, keyword, end = copy.getvalue().rpartition(b"startxref")
        self._read(body.ljust(3 * _MAX_OBJECT_NUMBER) + keyword + end)

    def why_pages_mislead(self) -> str | None:
        """Some files have a page only to tell other viewers that they need Adobe's."""
        root: Any = self._pdf.Root
        if "/Collection" in root and self._pdf.attachments:
            return "it is a portfolio, whose pages are only a cover sheet: extract the files in it, and give those"
        form = root.get("/AcroForm")
        if not (isinstance(form, Dictionary) and "/XFA" in form):
            return None
        if root.get("/NeedsRendering") is True or (len(self._pages) == 1 and not listed(form.get("/Fields"))):
            return "it is an XFA form, whose page is only a placeholder: print it to a PDF from Adobe's viewer"
        return None

    def damage(self, number: int, inspection: Inspection) -> Iterator[str]:
        """What the page needs and the file has lost, each in words for the user."""
        page, scopes = self._pages[number - 1] if number <= len(self._pages) else (None, [])
        # A blank page may say null, and qpdf reads a reference to a lost object as null too.
        if page is None or (is_lost(page, "/Contents") and not re.search(rb"/Contents\s+null", self._data)):
            yield "this page's content is damaged or missing"
        yield from inspection.of_page(page, scopes)
        if self._was_mended():  # Then qpdf has found an object that pdfium looks for in vain.
            yield "a part of this page is not where the file's index says"

    def _read(self, data: bytes) -> None:
        self._data, self._pdf = data, pikepdf.open(io.BytesIO(data), inherit_page_attributes=False)
        self._pages = list(_pages(self._pdf.Root.get("/Pages"), []))

    def _was_mended(self) -> bool:
        return any(re.search("reconstruct|number of objects", warning) for warning in self._pdf.get_warnings())


def _pages(node: Any, inherited: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each page with the resources in its reach. qpdf's own list skips a lost page, where pdfium counts it."""
    if not isinstance(node, Dictionary) or len(inherited) > _MAX_TREE_DEPTH:
        yield None, []
        return
    scopes = [node.get("/Resources"), *inherited]
    if "/Kids" not in node:
        yield node, scopes
    for kid in listed(node.get("/Kids")):
        yield from _pages(kid, scopes)
