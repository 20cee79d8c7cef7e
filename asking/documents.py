"""Turns each document among some items into its pages."""

import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from pathlib import Path

from ..configs.errors import RequestError
from ..media.addresses import page_url
from ..media.pages import DOCUMENT_ENDINGS, PageRanges, page_count
from ..media.reader import ALLOW_ALL, MediaReader
from .endings import MEDIA_ENDINGS
from .items import Item

log = logging.getLogger(__name__)

_READERS = 8  # threads that read, download and count
_ITEMS_AT_ONCE = 256


def with_pages(items: Iterable[Item], wanted: PageRanges | None) -> Iterator[Item]:
    """A file of one page keeps its plain name. One that cannot be opened is one failed item."""
    remaining, too_short = iter(items), 0
    with ThreadPoolExecutor(_READERS, "reader") as threads:
        while some := list(islice(remaining, _ITEMS_AT_ONCE)):
            counts = threads.map(_count, filter(_may_have_pages, some))
            for item in some:
                pages = list(_pages(item, next(counts), wanted)) if _may_have_pages(item) else [item]
                too_short += not pages
                yield from pages
    if too_short:
        log.warning("Passing over %d of the documents: they have none of these pages", too_short)


def _may_have_pages(item: Item) -> bool:
    """A file that the user has named may have any ending, or none."""
    name = item.name.lower()
    return (
        item.page is None and not item.fault and (name.endswith(DOCUMENT_ENDINGS) or not name.endswith(MEDIA_ENDINGS))
    )


def _count(item: Item) -> int | Item:
    try:
        return page_count(MediaReader(ALLOW_ALL, Path.cwd()).lease(item.url).content, item.name)
    except RequestError as error:
        return Item.failed(item.name, item.url, error)


def _pages(item: Item, count: int | Item, wanted: PageRanges | None) -> Iterator[Item]:
    if isinstance(count, Item):
        yield count
    elif count == 1 and not item.name.lower().endswith(".pdf"):  # an ordinary picture
        yield item
    else:
        for page in wanted.within(count) if wanted else range(1, count + 1):
            name = page_url(item.name, page)
            yield item if count == 1 else replace(item, name=name, key=name, url=page_url(item.url, page), page=page)
