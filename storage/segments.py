"""Segments of videos, read where they lie. A video is indexed once, and is never held whole."""

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from cachetools import LRUCache

from .addresses import Segment
from .archives import Archive, archive_key, open_snapshot
from .content import Content, content_of

if TYPE_CHECKING:
    from .video_files import Index, VideoFile

_indexes: LRUCache[Hashable, "Index"] = LRUCache(8)  # An hour's takes 2 MB.
_clips: WeakValueDictionary[tuple[Hashable, Segment], Content] = WeakValueDictionary()
_turns: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()  # for each video
_lock = threading.Lock()


def video_duration_s(video: Archive, name: str, asked_at_s: float) -> float:
    from .video_files import VideoFile

    with open_snapshot(video, None, asked_at_s) as opened:
        version = (archive_key(video), opened.version) if opened.is_settled else None
        return _index(VideoFile(opened.snapshot, name), version).duration_s


def read_segment(video: Archive, segment: Segment, name: str, asked_at_s: float) -> Content:
    from .video_files import VideoFile

    with _lock:
        turn = _turns.setdefault(archive_key(video), threading.Lock())
    with turn, open_snapshot(video, None, asked_at_s) as opened:
        version = (archive_key(video), opened.version) if opened.is_settled else None
        if not (clip := _clips.get((version, segment)) if version else None):
            file = VideoFile(opened.snapshot, name)
            _clips[version, segment] = clip = content_of(file.cut(_index(file, version), segment))
        return clip


def _index(file: "VideoFile", version: Hashable) -> "Index":
    """There is no version for a file so new that a change might not show in its times."""
    with _lock:
        index = _indexes.get(version) if version else None
    index = index or file.index()
    with _lock:
        _indexes[version] = index
    return index
