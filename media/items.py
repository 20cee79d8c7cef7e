"""A file as an item of a prompt: opened as what its tiling says it is, and named by its digest."""

from collections.abc import Mapping

from ..cache.schema.keys import canonical, item_digest
from ..models.layout import Item, Tiling
from ..storage.content import Content
from .corrections import correction_of
from .pictures import Picture


def open_item(data: bytes, name: str, tiling: Tiling) -> Item:
    if tiling.fps and tiling.max_frames:
        from .videos import Video  # FFmpeg takes long to load, and most runs have no use for it

        return Video(data, name, tiling.fps, tiling.max_frames)
    return Picture(data, name)


def digest_of(data: bytes, options: Mapping[str, object]) -> str:
    return item_digest(data, options, correction_of(data))


def shared_digest(content: Content, options: Mapping[str, object]) -> str:
    """`digest_of`, computed once for all the requests that hold this content."""
    return content.derived(canonical(options), lambda: item_digest(content.data, options, shared_correction(content)))


def shared_correction(content: Content) -> str:
    return content.derived("correction", lambda: correction_of(content.data))
