"""A video's file as packets, none of which is decoded here: their index, and a segment as a small file of its own.

A header's frame count, rate and duration are never believed. Import this late: FFmpeg is slow to load.
"""

import contextlib
import io
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile, islice
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from ..configs.errors import RequestError
from .addresses import Segment
from .content import MAX_PIXELS, check_size
from .members import Snapshot
from .video_ends import is_cut_short

MAX_REORDERED_FRAMES = 32
_CONTAINERS = "mov,matroska,avi,mpegts"  # with MP4 and WebM; others, such as playlists, could name further files
_TIME_TOLERANCE_S = 0.001  # Matroska rounds times to milliseconds
_ORIGIN_TAG = "PREFILL_POOL_SEGMENT"
_SEEK_MARGINS_S = (0, 2, 20)  # MPEG-TS has no index, and a seek in it can land too late.


class Origin(NamedTuple):
    """What a segment's file cannot say in Matroska's own terms. It has this in a tag, and any other file implies it."""

    container: str  # FFmpeg's name for it
    codec_tag: str
    pixel_aspect: float
    start_s: float = 0  # The frames before it are there only because later ones are decoded from them.
    duration_s: float | None = None

    @classmethod
    def of(cls, container: InputContainer, stream: Any) -> Self:
        if tag := container.metadata.get(_ORIGIN_TAG):
            return cls(*json.loads(tag))
        is_tagged = container.format.name.startswith("mov")  # Other containers' tags need not be text.
        codec_tag = stream.codec_context.codec_tag if is_tagged else ""
        return cls(container.format.name, codec_tag, float(stream.sample_aspect_ratio or 1))


@dataclass
class Run:
    """Packets `start` to `stop`, which hold the frames of `times`."""

    start: int
    stop: int
    times: list[int]


@dataclass(frozen=True)
class Index:
    """Packets are counted in the file's order, and times in `tick_s`."""

    times: NDArray[np.int64]  # of each packet
    keyframes: NDArray[np.intp]
    shown: NDArray[np.intp]  # the packets that a player shows, by time
    tick_s: float
    duration_s: float
    origin: Origin

    def runs(self, times_s: Iterable[float]) -> list[Run]:
        """What to decode for the frames shown at these times: each one's packet, back to its keyframe."""
        shown_s = (self.times[self.shown] - self.times[self.shown[0]]) * self.tick_s - self.origin.start_s
        runs: list[Run] = []
        for time_s in times_s:
            packet = int(self.shown[max(0, int(np.searchsorted(shown_s, time_s + _TIME_TOLERANCE_S, "right")) - 1)])
            usable = self.keyframes[(self.keyframes <= packet) & (self.times[self.keyframes] <= self.times[packet])]
            if (start := int(usable.max(initial=0))) > (runs[-1].stop if runs else -1):
                runs.append(Run(start, start, []))
            runs[-1].stop = max(runs[-1].stop, packet + 1)
            runs[-1].times.append(int(self.times[packet]))
        return runs


class VideoFile:
    """It holds a packet or two at a time. Each method raises RequestError for a file that is damaged."""

    def __init__(self, snapshot: Snapshot, name: str) -> None:
        self._snapshot, self._name = snapshot, name

    def is_cut_short(self, container: InputContainer) -> bool:
        return is_cut_short(self._snapshot, container.format.name)

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[InputContainer, Any]]:
        options = {"format_whitelist": _CONTAINERS, "max_pixels": str(MAX_PIXELS)}
        cause = "it is not a whole MP4, MOV, WebM, MKV, AVI or MPEG-TS file"
        cause = cause if self._snapshot.size_bytes else "it is empty"
        try:
            with av.open(_Cursor(self._snapshot), "r", options=options, metadata_errors="ignore") as container:
                cause = ""
                if (stream := container.streams.best("video")) is None:
                    raise ValueError("it has no video")
                yield container, stream
        except RequestError:
            raise
        except Exception as error:  # damaged files make decoders raise nearly anything
            cause = cause or getattr(error, "strerror", None) or str(error)
            raise RequestError(f"cannot read {self._name}: {cause}", code="media_error") from None

    def index(self) -> Index:
        """It takes a pass over the file."""
        with self.opened() as (container, stream):
            fields = ((p.pts, p.duration or 0, p.is_keyframe, p.is_discard) for p in packets_of(container, stream))
            times, lengths, is_key, is_hidden = np.fromiter(fields, np.dtype((np.int64, 4))).T
            lacks_frames = any(entry.pos + entry.size > self._snapshot.size_bytes for entry in stream.index_entries)
            if lacks_frames or self.is_cut_short(container):
                raise ValueError("it is cut short")
            if container.format.name == "mpegts" and (np.diff(times[is_key != 0]) <= 0).any():
                raise ValueError("its clock starts again midway, as in joined recordings: convert it to MP4")
            keyframes, by_time = np.flatnonzero(is_key), np.argsort(times, kind="stable")
            if not len(keyframes):
                raise ValueError("it has no frame to start from")
            shown = by_time[(is_hidden[by_time] == 0) & (times[by_time] >= times[keyframes[0]])]
            last_length = lengths[shown[-1]] or np.diff(times[shown[-2:]]).sum()
            tick_s, origin = float(stream.time_base), Origin.of(container, stream)
            duration_s = round(float(times[shown[-1]] + last_length - times[shown[0]]) * tick_s, 2)
            return Index(times.copy(), keyframes, shown, tick_s, float(origin.duration_s or duration_s), origin)

    def cut(self, index: Index, segment: Segment) -> bytes:
        """The segment's packets as they are, in a Matroska file whose bytes depend on nothing else."""
        with self.opened() as (container, stream):
            if segment.start_s >= index.duration_s:
                raise ValueError(f"it ends at {index.duration_s:g} s")
            duration_s = round(min(segment.end_s, index.duration_s) - segment.start_s, 3)
            first, stop = _packets_for(index, segment.start_s, segment.start_s + duration_s)
            times, ahead_s = index.times[first:stop], (index.times[first] - index.times[index.shown[0]]) * index.tick_s
            start_s = round(index.origin.start_s + segment.start_s - float(ahead_s), 6)
            origin, clip = index.origin._replace(start_s=start_s, duration_s=duration_s), io.BytesIO()
            with av.open(clip, "w", "matroska", options={"fflags": "+bitexact"}) as target:
                target.metadata[_ORIGIN_TAG] = json.dumps(origin)
                copy = _stream_like(stream, target)
                # Matroska keeps only the times of showing, but its writer wants times of decoding that never pass them.
                limits = np.minimum.accumulate(times[::-1])[::-1] - times.min()
                for packet, limit in zip(_seek(container, stream, index, first, stop), limits.tolist(), strict=True):
                    packet.stream, packet.pts, packet.dts = copy, packet.pts - int(times.min()), limit
                    target.mux(_shown(packet) if packet.is_discard else packet)
                    check_size(clip.tell())
            return clip.getvalue()


def packets_of(container: InputContainer, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.pts is not None)


def _packets_for(index: Index, start_s: float, end_s: float) -> tuple[int, int]:
    """They begin one keyframe early, since with intra refresh a keyframe only begins to renew the picture."""
    [opening], [closing] = index.runs([start_s]), index.runs([end_s])
    place = int(np.searchsorted(index.keyframes, opening.start))
    first, stop = int(index.keyframes[max(0, place - 1)]), min(len(index.times), closing.stop + MAX_REORDERED_FRAMES)
    is_inside = (index.times[first:stop] >= opening.times[0]) & (index.times[first:stop] <= closing.times[0])
    if not np.isin(first + np.flatnonzero(is_inside), index.shown).all():
        raise ValueError("it has been edited there without being encoded again: export it anew")
    return first, stop


def _seek(container: InputContainer, stream: Any, index: Index, first: int, stop: int) -> Iterator[Any]:
    """Those very packets."""
    times = index.times[first:stop].tolist()
    for margin_s in (*_SEEK_MARGINS_S, math.inf):
        if first:  # A file that has just been opened stands at its first packet, which a seek can miss.
            container.seek(int(max(times[0] - margin_s / index.tick_s, index.times.min() - 1)), stream=stream)
        packets = dropwhile(lambda it: it.pts < times[0] or not it.is_keyframe, packets_of(container, stream))
        if (opening := next(packets, None)) is not None and opening.pts == times[0]:
            yield opening
            for packet, time in zip(islice(packets, len(times) - 1), times[1:], strict=True):
                if packet.pts != time:
                    raise ValueError("its times change where one seeks in it: convert it to MP4")
                yield packet
            return
    raise ValueError("one cannot seek in it: convert it to MP4")


def _stream_like(stream: Any, target: Any) -> Any:
    if stream.name != "rawvideo":  # Matroska would not keep the order of its channels and rows.
        with contextlib.suppress(ValueError):
            return target.add_stream_from_template(stream, opaque=True)
    raise ValueError(f"a video in {stream.name} cannot be cut into segments: convert it to H.264")


def _shown(packet: Any) -> Any:
    """A copy without the mark by which an MP4 hides the frames before its start. `Origin` hides them instead."""
    copy = av.Packet(bytes(packet))
    copy.stream, copy.time_base, copy.is_keyframe = packet.stream, Fraction(packet.time_base), packet.is_keyframe
    copy.pts, copy.dts, copy.duration = packet.pts, packet.dts, packet.duration
    return copy


class _Cursor(io.RawIOBase):
    """A snapshot as the file that FFmpeg reads."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._at = snapshot, 0

    def read(self, size: int = -1) -> bytes:
        data = self._snapshot.scan(self._at, size)
        self._at += len(data)
        return data

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._snapshot.size_bytes)[whence])
        return self._at
