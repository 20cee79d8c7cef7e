"""Turns each document among some rows into its pages."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from ...configs.errors import RequestError
from ...media.pages import DOCUMENT_ENDINGS, PageRanges, page_count
from ...pipeline.fingerprints import file_status
from ...pipeline.responses import Json
from ...storage.access import READS_AT_ONCE, Access
from ...storage.reader import MediaReader, Unreadable
from ..rows import Row
from .references import MEDIA_ENDINGS

log = logging.getLogger(__name__)

_local_readers = threading.Semaphore(8)  # Each holds a whole document.
_ROWS_AT_ONCE = 256

SavedReply = Callable[[Row], Json | None]  # the newest about a row, to any of the job's questions


def with_pages(
    rows: Iterable[Row], wanted: PageRanges | None, saved_reply: SavedReply, access: Access
) -> Iterator[Row]:
    """A file of one page keeps its plain name. One that cannot be opened is one failed row."""
    remaining, too_short = iter(rows), 0
    first_page = wanted.ranges[0][0] if wanted else 1
    with ThreadPoolExecutor(READS_AT_ONCE, "reader") as threads:
        while some := [(row, may_have_pages(row)) for row in islice(remaining, _ROWS_AT_ONCE)]:
            documents = [row for row, is_document in some if is_document]
            saved = (saved_reply(row.at_page(first_page)) or saved_reply(row) for row in documents)
            counts = threads.map(partial(_count, access), documents, saved)
            for row, is_document in some:
                pages = list(_pages(row, next(counts), wanted)) if is_document else [row]
                too_short += not pages
                yield from pages
    if too_short:
        log.warning("Passing over %d of the documents: they have none of these pages", too_short)


def by_document(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Each run of one file's pages. Any other row stands alone."""
    pages: list[Row] = []
    for row in rows:
        if pages and not (row.file_url == pages[-1].file_url and 0 < (pages[-1].page or 0) < (row.page or 0)):
            yield pages
            pages = []
        pages.append(row)
    yield from filter(None, [pages])


def may_have_pages(row: Row) -> bool:
    """A file that the user has named may have any ending, or none."""
    name = row.name.lower()
    is_whole = row.page is None and row.kind == "image" and not (row.fault or row.parts)
    return is_whole and (name.endswith(DOCUMENT_ENDINGS) or not name.endswith(MEDIA_ENDINGS))


def _count(access: Access, row: Row, saved: Json | None) -> int | Row:
    """A document that is unchanged, or cannot be read for now, has the pages that it had."""
    reader = row.reader(access.reader)
    if saved and saved.get("file_status") and saved["file_status"] == file_status(reader, [row.url]):
        return int(saved.get("pages", 1))
    try:
        return access.call(row.url, partial(_page_count, reader, row.url, row.name))
    except RequestError as error:
        failed = Row.failed(row.name, row.url, error)._replace(id=row.id, cells=row.cells)
        if not (saved and isinstance(error, Unreadable)):
            return failed
        return saved.get("pages") or saved["response"]["body"]["prefill_pool"]["items"][-1].get("pages") or failed


def _page_count(reader: MediaReader, url: str, name: str) -> int:
    with _local_readers:
        return page_count(reader.lease(url).content, name)


def _pages(row: Row, count: int | Row, wanted: PageRanges | None) -> Iterator[Row]:
    if isinstance(count, Row):
        yield count
    elif count == 1 and not row.name.lower().endswith(".pdf"):  # an ordinary picture
        yield row
    else:
        for page in wanted.within(count) if wanted else range(1, count + 1):
            yield row if count == 1 else row.at_page(page)
