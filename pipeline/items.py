"""From a request's media parts to items: their bytes, digests, tilings and layouts."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

from cachetools import LRUCache

from ..configs.errors import RequestError
from ..configs.settings import Detail
from ..media.items import open_item, shared_digest
from ..media.pages import Shown, shown_by
from ..models.family import Family
from ..models.layout import Layout, Tiling
from ..storage.content import MAX_MEDIA_BYTES
from ..storage.origins import Lease
from ..storage.reader import MediaReader, media_name
from .bodies import CommonBody
from .messages import MediaPart, Message, TextPart, VideoPart

_REMEMBERED_LAYOUTS = 256


class PlacedItem(NamedTuple):
    digest: str
    name: str
    tiling: Tiling
    layout: Layout
    pages: int = 1
    checksum: str = ""


def media_parts(messages: Sequence[Message]) -> list[MediaPart]:
    return [part for message in messages for part in message.content if not isinstance(part, TextPart)]


def asked_tiling(part: MediaPart, body: CommonBody) -> Tiling:
    """A part's own options beat the request's."""
    options = body.mm_processor_kwargs
    own = part.source if isinstance(part, VideoPart) else options
    return Tiling(
        split=options.do_image_splitting,
        longest_edge=options.size.longest_edge if options.size else None,
        min_pixels=options.min_pixels,
        max_pixels=options.max_pixels,
        fps=own.fps or options.fps,
        max_frames=own.max_frames or options.max_frames,
    )


def hold_item(media: dict[str, Shown], digest: str, shown: Shown) -> None:
    """Adds an item to a request's media, within their limit."""
    media[digest] = shown
    if sum(len(file.data) for file in {held.lease.content for held in media.values()}) > MAX_MEDIA_BYTES:
        media[digest] = shown._replace(lease=Lease(shown.content))  # Its page is all that it needs.
    if sum(len(held.content.data) for held in media.values()) > MAX_MEDIA_BYTES:
        raise RequestError(f"its media pass the limit of {MAX_MEDIA_BYTES >> 20} MiB", 413, "too_large")


class ItemReader:
    """Safe across threads."""

    def __init__(self, family: Family, detail: Detail) -> None:
        self._family, self._detail = family, detail
        # By digest, since a video's layout takes a pass over its file.
        self._layouts: LRUCache[str, Layout] = LRUCache(_REMEMBERED_LAYOUTS)
        self._layouts_lock = threading.Lock()

    def tiling(self, part: MediaPart, body: CommonBody) -> Tiling:
        """A request's own options beat the pool's."""
        asked, source = asked_tiling(part, body), part.source
        is_left_open = source.detail == "auto" and asked.split is None and asked.max_pixels is None
        own_detail = "high" if source.detail in ("auto", "original") else source.detail
        return self._family.tiling(part.kind, asked, self._detail if is_left_open else own_detail)

    def read(self, part: MediaPart, body: CommonBody, reader: MediaReader) -> tuple[PlacedItem, Shown]:
        tiling = self.tiling(part, body)
        name = media_name(part.source.url)
        shown = shown_by(reader.lease(part.source.url), name)
        with shown.content.lock:
            digest = shared_digest(shown.content, tiling.options)
            with self._layouts_lock:  # even a lookup reorders the cache
                layout = self._layouts.get(digest)
            if layout is None:
                layout = self._family.layout(open_item(shown.content.data, name, tiling), tiling)
                with self._layouts_lock:
                    self._layouts[digest] = layout
        return PlacedItem(digest, name, tiling, layout, shown.pages, shown.content.checksum), shown
