"""A video's frames, chosen by time and as a player shows them."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation
from PIL import Image

from ..configs.errors import RequestError
from ..models.layout import Sampling
from ..storage.content import MAX_PIXELS
from ..storage.members import Snapshot
from ..storage.video_files import MAX_REORDERED_FRAMES, Index, Origin, Run, VideoFile, packets_of
from .colour_spaces import ColourSpace

_TO_RGB = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT  # the same on every CPU


def sample(duration_s: float, fps: float, max_frames: int) -> Sampling:
    """The stride doubles rather than stretches, so that cuts with the same start share frames."""
    while (count := math.ceil(round(duration_s * fps, 6))) > max_frames:
        fps /= 2
    return Sampling(max(count, 1), 1 / fps, duration_s)


class _NoFrame(RequestError):
    """Decoding began too late to give the first frame that was wanted."""


@dataclass(frozen=True)
class Video:
    """A video's file as a `models.layout.Item`. Besides the file's bytes, it holds a frame or two at a time."""

    data: bytes
    name: str
    fps: float
    max_frames: int

    @cached_property
    def sampling(self) -> Sampling:
        return sample(self._index.duration_s, self.fps, self.max_frames)

    @cached_property
    def size(self) -> tuple[int, int]:
        """Takes the first frame, since only frames tell their rotation."""
        [first] = self._frames_at([0.0])
        return first.size

    def frames(self, least_pixels: int | None = None) -> Iterator[Image.Image]:
        return self._frames_at(self.sampling.times_s)

    def corrections(self) -> dict[str, bool]:
        """Which of the corrections in `corrections.py` apply to this video, by its header."""
        with (file := self._file()).opened() as (container, stream):
            return {
                "cut short": file.is_cut_short(container),
                "sRGB": _colour_space(stream.codec_context) is not None,
                "Dolby Vision": _is_only_dolby_vision(Origin.of(container, stream), stream),
            }

    def _frames_at(self, times_s: list[float]) -> Iterator[Image.Image]:
        runs, done = self._index.runs(times_s), 0
        with contextlib.suppress(_NoFrame):
            for frame in self._frames_of(runs):
                yield frame
                done += 1
        # With intra refresh, a keyframe only begins to renew the picture, and so decoding cannot start at it.
        if done < len(times_s):
            times = [time for run in runs for time in run.times]
            yield from self._frames_of([Run(0, runs[-1].stop, times[done:])])

    def _frames_of(self, runs: list[Run]) -> Iterator[Image.Image]:
        with self._file().opened() as (container, stream):
            packets, passed, origin = packets_of(container, stream), 0, self._index.origin
            if _is_only_dolby_vision(origin, stream):
                raise ValueError("its colours are Dolby Vision's own (profile 5): export it as HDR10, HLG or SDR")
            # Decoding overwrites what the container says of the colours with what the frames say, even if nothing.
            show = partial(_upright, aspect=origin.pixel_aspect, space=_colour_space(stream.codec_context))
            if _lacks_showing_times(origin, stream):
                times = [time for run in runs for time in run.times]
                decoded = _decode(stream, islice(packets, runs[-1].stop + MAX_REORDERED_FRAMES))
                frames = _shown_at(times, _timed(decoded, self._index.times[self._index.shown]), self.name)
                yield from map(show, frames)
                return
            for run in runs:
                own, passed = islice(packets, run.start - passed, run.stop - passed), run.stop
                yield from map(show, _shown_at(run.times, _decode(stream, own), self.name))

    @cached_property
    def _index(self) -> Index:
        return self._file().index()

    def _file(self) -> VideoFile:
        return VideoFile(Snapshot.of(self.data), self.name)


def _lacks_showing_times(origin: Origin, stream: Any) -> bool:
    """AVI stores only the order of decoding, from which FFmpeg can work out the rest for older codecs alone."""
    return origin.container == "avi" and stream.name in ("h264", "hevc") and stream.codec_context.has_b_frames


def _timed(frames: Iterable[av.VideoFrame], times: Iterable[int]) -> Iterator[av.VideoFrame]:
    """A decoder gives frames in the order of showing, so from the clip's start they can be counted off."""
    for frame, time in zip(frames, times, strict=False):
        frame.pts = int(time)
        yield frame


def _decode(stream: Any, packets: Iterable[Any]) -> Iterator[av.VideoFrame]:
    stream.codec_context.flush_buffers()
    for packet in chain(packets, [None]):  # None brings out the frames that the decoder holds back
        yield from stream.decode(packet)


def _shown_at(times: Iterable[int], frames: Iterator[Any], name: str) -> Iterator[av.VideoFrame]:
    """Some packets give no frame, and then the one before stays on show."""
    shown, coming = None, next(frames, None)
    for time in times:
        while coming and coming.pts <= time:
            shown, coming = coming, next(frames, None)
        if shown is None:
            raise _NoFrame(f"cannot read {name}: a frame of it cannot be decoded", code="media_error")
        yield shown
    deque(frames, maxlen=0)  # the next run counts on all packets having been taken


def _colour_space(tagged: Any) -> ColourSpace | None:
    return ColourSpace.of_codes(tagged.color_primaries, tagged.color_trc)


def _is_only_dolby_vision(origin: Origin, stream: Any) -> bool:
    """Dolby Vision's other profiles, which phones record, are also plain HDR."""
    return origin.codec_tag in ("dvh1", "dvhe") and not _colour_space(stream.codec_context)


def _upright(frame: av.VideoFrame, aspect: float, space: ColourSpace | None) -> Image.Image:
    width = round(frame.width * aspect)
    if width * frame.height > MAX_PIXELS:
        raise ValueError(f"its {width} x {frame.height} pixels pass the limit of {MAX_PIXELS:,}")
    options: dict[str, Any] = {"interpolation": _TO_RGB, "src_color_range": frame.color_range, "threads": 1}
    space = _colour_space(frame) or space
    pixels = frame.to_ndarray(width=width, height=frame.height, format="rgb48le" if space else "rgb24", **options)
    if space:
        pixels = space.to_srgb(pixels)
    if matrix := frame.side_data.get("DISPLAYMATRIX"):  # it says how much each old axis adds to each new one
        (x_to_x, x_to_y), (y_to_x, y_to_y) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]
        if abs(x_to_y) > abs(x_to_x):
            pixels, x_to_x, y_to_y = pixels.swapaxes(0, 1), y_to_x, x_to_y
        pixels = pixels[:: -1 if y_to_y < 0 else 1, :: -1 if x_to_x < 0 else 1]
    return Image.fromarray(pixels)
