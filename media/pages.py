"""A page of a PDF or TIFF becomes a picture file of its own, which is all that keys and workers ever see."""

import contextlib
import io
import operator
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from cachetools import LRUCache
from PIL import Image, ImageChops

from ..configs.errors import RequestError, SetupError
from ..storage.content import Content, content_of
from ..storage.origins import Lease
from ..storage.reader import Unreadable
from .pdf_process import Pdf
from .tiff_pages import Tiff, is_tiff

DOCUMENT_ENDINGS = (".pdf", ".tif", ".tiff")
MAX_PAGES = 100_000
_REMEMBERED_PAGES = 16  # of each document, since the questions about a page come together
_LINGER_S = 20.0
_PDF_HEADER = b"%PDF-"
_MAX_BYTES_BEFORE_HEADER = 8192
_OTHER_FORMAT = re.compile(
    rb"\xff\xd8|\x89PNG|GIF8|RIFF|BM....\0{4}|\x1aE\xdf\xa3|FLV\x01|OggS|PK\x03\x04|.{4}(ftyp|moov|mdat)|.{257}ustar",
    re.DOTALL,
)
_RANGE = re.compile(r"(?P<first>\d{1,18})?\s*(?:(?P<dash>[-\u2010-\u2015\u2212])\s*(?P<last>\d{1,18})?)?")
_EXAMPLE = "give all, or pages such as 1-3,7,10-"


class Shown(NamedTuple):
    """What a URL shows the model."""

    content: Content  # the file itself, or the picture of its page
    pages: int  # that the file has
    lease: Lease  # of the file


def is_pdf(data: bytes) -> bool:
    """Mail programs and servers leave bytes before the header. A picture, video or archive may only hold a PDF."""
    before, header, _ = data[:_MAX_BYTES_BEFORE_HEADER].partition(_PDF_HEADER)
    return bool(header) and not _OTHER_FORMAT.match(before) and not is_tiff(data)


def page_count(content: Content, name: str) -> int:
    """A file that is no PDF or TIFF has one page."""
    if not (is_pdf(content.data) or is_tiff(content.data)):
        return 1
    with _explaining(name):
        return _document(content).opened().page_count


def shown_by(lease: Lease, name: str) -> Shown:
    content, page = lease.content, lease.page
    count = page_count(content, name)
    with _explaining(name):
        if page is not None and not 1 <= page <= count:
            raise ValueError(f"it has only {count} page{'s' * (count > 1)}, and the first is 1")
        if page is None and count > 1:
            raise ValueError(f"it has {count} pages: name one by adding #page=1 to #page={count} to its URL")
        if is_pdf(content.data) or count > 1:
            content = content_of(_document(content).picture_file(page or 1))
    if count > 1:
        _latest.keep(lease)
    return Shown(content, count, lease)


def text_layer(lease: Lease) -> str | None:
    """The text that a PDF holds for its page, which may differ from what the page shows. Other files have none."""
    if is_pdf(lease.content.data):
        with contextlib.suppress(ValueError, OSError):  # No answer depends on it.
            if isinstance(pdf := _document(lease.content).opened(), Pdf):
                return pdf.text(lease.page or 1)
    return None


class _Document:
    """A PDF or TIFF with its latest pages. It remembers faults too, since finding one can take the whole time limit."""

    def __init__(self, data: bytes) -> None:
        self._data, self._lock = data, threading.Lock()
        self._opened: Pdf | Tiff | str | None = None
        self._pages: LRUCache[int, bytes | str] = LRUCache(_REMEMBERED_PAGES)

    def opened(self) -> Pdf | Tiff:
        with self._lock:
            if self._opened is None:
                try:
                    data = self._data
                    self._opened = Pdf(data[data.index(_PDF_HEADER) :]) if is_pdf(data) else Tiff(data, MAX_PAGES)
                except ValueError as error:
                    self._opened = str(error)
        if isinstance(self._opened, str):
            raise ValueError(self._opened)
        if self._opened.page_count > MAX_PAGES:
            raise ValueError(f"it has more pages than the limit of {MAX_PAGES:,}: split it")
        return self._opened

    def picture_file(self, page: int) -> bytes:
        opened = self.opened()
        with self._lock:
            if page not in self._pages:
                try:
                    self._pages[page] = _lossless_file(opened.draw(page))
                except ValueError as error:
                    self._pages[page] = str(error)
            if isinstance(drawn := self._pages[page], str):
                raise ValueError(drawn)
            return drawn


class _Latest:
    """A client that asks for one page after another holds no lease in between, so the latest is kept for a while."""

    def __init__(self) -> None:
        self._lease: Lease | None = None
        self._timer = threading.Timer(0, self.forget)

    def keep(self, lease: Lease) -> None:
        self._timer.cancel()
        self._lease = lease
        self._timer = timer = threading.Timer(_LINGER_S, self.forget)
        timer.daemon = True
        timer.start()

    def forget(self) -> None:
        self._lease = None


_latest = _Latest()
_documents: WeakKeyDictionary[Content, _Document] = WeakKeyDictionary()
_documents_lock = threading.Lock()


def _document(content: Content) -> _Document:
    with _documents_lock:
        return _documents.setdefault(content, _Document(content.data))


def _lossless_file(page: Image.Image) -> bytes:
    """Most pages are grey, and one channel is three times as quick to pack as three."""
    red, green, blue = page.split()
    is_grey = not (ImageChops.difference(red, green).getbbox() or ImageChops.difference(red, blue).getbbox())
    (red if is_grey else page).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise RequestError(f"cannot read {name}: {error}", code="media_error") from None
    except OSError as error:
        raise Unreadable(f"cannot read {name}: {error}", 500, "media_error") from None


@dataclass(frozen=True)
class PageRanges:
    ranges: tuple[tuple[int, int], ...]  # first and last page of each, sorted; they may overlap

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `all`, or a text such as `1-3,7,10-`."""
        if text.strip().lower() == "all":
            return cls(((1, sys.maxsize),))
        if not (parts := [part.strip() for part in text.split(",") if part.strip()]):
            raise SetupError(f"pages: none is named: {_EXAMPLE}")
        return cls(tuple(sorted(map(_first_and_last, parts))))

    @classmethod
    def of(cls, pages: str | Iterable[int]) -> Self:
        if isinstance(pages, str):
            return cls.parse(pages)
        if isinstance(pages, range) and pages and pages.step == 1:
            return cls.parse(f"{_page_number(pages.start)}-{min(pages[-1], 10**17)}")
        if not isinstance(pages, Iterable):
            raise SetupError(f'pages is {pages!r}: give "all", a text such as "1-3,7", or a list of numbers')
        return cls.parse(",".join(str(_page_number(page)) for page in pages))

    def within(self, count: int) -> Iterator[int]:
        """The wanted pages that a document of `count` pages has, each once and in the document's order."""
        given = 0
        for first, last in self.ranges:
            yield from range(max(first, given + 1), min(last, count) + 1)
            given = max(given, last)


def _first_and_last(part: str) -> tuple[int, int]:
    found = _RANGE.fullmatch(part)
    if not found or not found["first"]:  # Some would mean `-3` as the first three, and some as the last three.
        raise SetupError(f"pages: {part[:40]!r} is no page or range: {_EXAMPLE}")
    first = _page_number(int(found["first"]))
    last = int(found["last"] or sys.maxsize) if found["dash"] else first
    if last < first:
        raise SetupError(f"pages: {part[:40]!r} ends before it begins")
    return first, last


def _page_number(given: int) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < 1:
        raise SetupError(f"pages: {given!r} is no page: they are whole numbers, and the first is 1")
    return operator.index(given)
