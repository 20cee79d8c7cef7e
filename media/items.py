"""Opens a file's bytes as what its tiling says they are."""

from ..models.layout import Item, Tiling
from .pictures import Picture


def open_item(data: bytes, name: str, tiling: Tiling) -> Item:
    if tiling.fps and tiling.max_frames:
        from .videos import Video  # FFmpeg takes long to load, and most runs have no use for it

        return Video(data, name, tiling.fps, tiling.max_frames)
    return Picture(data, name)
