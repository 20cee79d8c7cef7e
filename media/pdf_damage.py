"""Finds what a PDF's page needs and its file has lost. pdfium leaves that out without a word.

This runs in the process of `pdf_child.py`.
"""

import contextlib
import io
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pikepdf
from pikepdf import Array, Dictionary, Name, Stream
from pypdfium2 import raw  # type: ignore[import-untyped]

from .pdf_streams import is_picture, is_whole, listed

_OPERATORS = set(
    b"b B b* B* BDC BMC BT BX c cm CS cs d d0 d1 Do DP EMC ET EX f F f* G g gs h i j J K k l m M MP n q Q re RG rg "
    b"ri s S SC sc SCN scn sh T* Tc Td TD Tf Tj TJ TL Tm Tr Ts Tw Tz v w W W* y ' \"".split()
)
_CATEGORIES = {b"Do": "/XObject", b"Tf": "/Font", b"sh": "/Shading", b"gs": "/ExtGState"}
_CATEGORIES |= {b"scn": "/Pattern", b"SCN": "/Pattern", b"cs": "/ColorSpace", b"CS": "/ColorSpace"}
_NOUNS = {"/XObject": "a picture", "/Font": "a font", "/Shading": "a gradient", "/Pattern": "a pattern"}
_INLINE = b"INLINE IMAGE"  # pikepdf's one operator for BI, ID and EI
_FONT_FILES = "/FontFile", "/FontFile2", "/FontFile3"
_PARTS = "/SMask", "/Mask", "/G", "/ColorSpace", "/Shading", "/DescendantFonts", "/FontDescriptor", *_FONT_FILES
_NONSYMBOLIC = 32  # a flag of a font
_MAX_SPELLCHECKED_BYTES = 1 << 20  # Listing every operator of a large map would take longer than drawing it.
_LEAST_BINARY_OPERATORS = 3  # Producers leave a stray byte or two.
_LEAST_ZERO_FILL = bytes(64)
_MAX_TREE_DEPTH = 256
_MAX_OBJECT_NUMBER = 4 << 20  # pdfium's
_CONTENT = "this page's content is damaged or missing"

warnings.filterwarnings("ignore", module=r"pikepdf\.")  # It warns of operands that no operator follows.


class Inspection:
    """Follows what a page draws. A resource that the page only lists, as it may list every page's, is not read."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()
        self.needs_original_font = False  # Some text names glyphs by their numbers in a font that the file lacks.

    def of_page(self, page: Any, scopes: list[Any]) -> Iterator[str]:
        """A message for each fault. `scopes` are the dictionaries of resources, the nearest first."""
        streams = listed(page.get("/Contents"))
        if all(isinstance(stream, Stream) and is_whole(stream, stream.read_raw_bytes()) for stream in streams):
            yield from self._of_content(streams, scopes)
        else:
            yield _CONTENT
        for annotation in listed(page.get("/Annots")):
            if isinstance(appearances := _entry(annotation, "/AP"), Dictionary):
                if _is_lost(appearances, "/N"):
                    yield "an annotation on this page is missing from the file"
                if isinstance(normal := appearances.get("/N"), Dictionary):
                    normal = normal.get(str(annotation.get("/AS", "/Off")))
                yield from self._of_resource(normal, "an annotation", scopes)

    def _of_content(self, streams: list[Any], scopes: list[Any]) -> Iterator[str]:
        content = b"\n".join(
            it.read_bytes(pikepdf.StreamDecodeLevel.all) for it in streams if it.read_raw_bytes().strip()
        )
        instructions, is_broken = _parsed(content)
        operators, used = Counter[bytes](), dict[tuple[str, Name], None]()
        for instruction in instructions:
            operators[operator := instruction.operator.unparse()] += 1
            if category := _CATEGORIES.get(operator):
                used |= {(category, name): None for name in instruction.operands if isinstance(name, Name)}
            elif operator == _INLINE:
                with contextlib.suppress(pikepdf.PdfError):  # pikepdf refuses a key that is given twice.
                    if not is_whole((picture := instruction.iimage).obj, picture.read_raw_bytes()):
                        yield _damaged(picture.obj, "a picture")
        if is_broken or _is_noise(operators) or (_LEAST_ZERO_FILL in content and not operators[_INLINE]):
            yield _CONTENT
        for category, name in used:
            yield from self._of_name(category, name, scopes)

    def _of_name(self, category: str, name: Any, scopes: list[Any]) -> Iterator[str]:
        tables = [table for scope in scopes if isinstance(table := _entry(scope, category), Dictionary)]
        found = next((table[name] for table in tables if name in table), None)
        noun = _NOUNS.get(category)
        if isinstance(found, Stream) or (found is not None and category != "/XObject"):
            yield from self._of_resource(found, noun or "a colour or mask", scopes)
        elif noun and (category != "/Font" or any(_is_lost(table, name) for table in tables)):
            yield f"{noun} on this page is missing from the file"  # A font that was never declared is Helvetica.

    def _of_resource(self, resource: Any, noun: str, scopes: list[Any]) -> Iterator[str]:
        if not isinstance(resource, Array | Dictionary | Stream) or resource.objgen in self._seen:
            return
        if resource.is_indirect:
            self._seen.add(resource.objgen)
        self.needs_original_font |= _numbers_its_glyphs(resource)
        if isinstance(resource, Stream) and "/N" not in resource:  # pdfium does well without a colour profile.
            if not is_whole(resource, resource.read_raw_bytes()):
                yield _damaged(resource, noun)
            elif resource.get("/Subtype") == "/Form" or "/PaintType" in resource:  # or a tiling pattern
                yield from self._of_content([resource], [resource.get("/Resources"), *scopes])
        for part in resource if isinstance(resource, Array) else map(resource.get, _PARTS):
            yield from self._of_resource(part, noun, scopes)


class Structure:
    """A PDF's objects, which pdfium does not show, as qpdf reads them."""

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
        if page is None or (_is_lost(page, "/Contents") and not re.search(rb"/Contents\s+null", self._data)):
            yield _CONTENT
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


def _is_lost(dictionary: Any, key: Any) -> bool:
    """Whether the entry is there, and leads nowhere."""
    return any(name == key and value is None for name, value in dictionary.items())


def _entry(dictionary: Any, key: str) -> Any:
    return dictionary.get(key) if isinstance(dictionary, Dictionary) else None


def _numbers_its_glyphs(font: Any) -> bool:
    """Whether it is a font that the file lacks, and pdfium would take another's glyphs by number and not by letter."""
    descriptor = _entry(font, "/FontDescriptor")
    if any(_entry(descriptor, key) is not None for key in _FONT_FILES):
        return False
    if _entry(font, "/Subtype") == "/TrueType" and _entry(font.get("/Encoding"), "/Differences") is not None:
        return not int(_entry(descriptor, "/Flags") or 0) & _NONSYMBOLIC
    return bool(_entry(_entry(font, "/CIDSystemInfo"), "/Ordering") == "Identity")


def _parsed(content: bytes) -> tuple[list[Any], bool]:
    """The instructions, and whether the syntax is so broken that the rest is lost."""
    wanted = "" if len(content) <= _MAX_SPELLCHECKED_BYTES else b" ".join([*_CATEGORIES, b"BI ID EI"]).decode()
    with pikepdf.new() as scratch:
        try:
            instructions = pikepdf.parse_content_stream(scratch.make_stream(content), wanted)
        except (TypeError, pikepdf.PdfError):  # Alone, an operator inside an array does no harm.
            return [], bool(scratch.get_warnings())
        return instructions, any(re.search("EOF.* while reading|too many errors", it) for it in scratch.get_warnings())


def _is_noise(operators: Counter[bytes]) -> bool:
    """Producers misspell an operator now and then, and viewers pass over it."""
    unknown = Counter({word: count for word, count in operators.items() if word not in _OPERATORS and word != _INLINE})
    binary = sum(not re.fullmatch(rb"[!-~]+", word) for word in unknown)
    return binary >= _LEAST_BINARY_OPERATORS or 2 * unknown.total() > operators.total()


def _damaged(entries: Any, noun: str) -> str:
    if is_picture(entries):
        noun = f"a picture of {entries.Width} by {entries.Height} pixels"
    return f"{noun} on this page is damaged"
