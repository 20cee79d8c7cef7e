"""Tells a JPEG that is cut from one that lacks only its end marker. Its decoder would fill in whatever is missing."""

import contextlib
import io
import math
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from blake3 import blake3
from PIL import Image

JPEG_START, _END = b"\xff\xd8", b"\xff\xd9"

_PROGRESSIVE_FRAME, _START_OF_SCAN, _RESTART_INTERVAL = 0xC2, 0xDA, 0xDD
_HUFFMAN_FRAMES = (0xC0, 0xC1, _PROGRESSIVE_FRAME)
_MAX_SEGMENTS = 4096
_LEAST_FILL = bytes(4)  # A whole scan can end in a zero or two.
_SEGMENT = re.compile(rb"\xff{1,64}([^\xff\xd9])(..)", re.DOTALL)
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
# A marker other than a restart, or the first box of the video that a phone appends.
_PAST_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]|\x00\x00\x00.ftyp", re.DOTALL)
_NOISE = blake3().digest(256)
# Each bit is 0 in one and 1 in another. Within a scan, the byte 255 is followed by 0.
_PADDINGS = [bytes(byte ^ flip for byte in _NOISE).replace(b"\xff", b"\xff\0") for flip in (0, 0xFF, 0x55, 0xAA)]


class _Segment(NamedTuple):
    marker: int
    body: bytes
    end: int  # of its body, where a scan's data begins


def without_zero_fill(data: bytes) -> bytes | None:
    """Cuts off the zeros that a broken download leaves for a JPEG's end, which decode as pixels. Else None."""
    if not (data.endswith(_LEAST_FILL) and data.startswith(JPEG_START)):
        return None
    scan = next((segment for segment in _segments(data) if segment.marker == _START_OF_SCAN), None)
    if scan is None or data.rfind(_END, scan.end) >= 0:
        return None
    length = max(len(data.rstrip(b"\0")), scan.end)
    return data[: length + (data[length - 1] == 0xFF)]  # The zero after 255 is the scan's own.


def with_end_mended(jpeg: bytes) -> bytes | None:
    """The JPEG with a sound end, or None if pixels are missing and so depend on what follows the last scan."""
    segments = list(_segments(jpeg))
    if not (scans := [segment for segment in segments if segment.marker == _START_OF_SCAN]):
        return None
    latest = {segment.marker: segment.body for segment in segments}
    if frame := latest.get(_PROGRESSIVE_FRAME):
        bare = jpeg[: _end_of_scan(jpeg, scans[-1].end)]
        restarts = _restarts_in(scans[-1], frame, int.from_bytes(latest.get(_RESTART_INTERVAL, b"")))
        if not _cover_every_bit(scans, frame) or len(_RESTART.findall(bare, scans[-1].end)) != restarts:
            return None
        endings = [_END, *(padding + _END for padding in _PADDINGS)]  # It shows nothing before that marker.
    else:
        # The decoder only reads a few bytes ahead. Without the marker, a file that is really cut still runs out.
        bare, endings = jpeg[: _end_of_scan(jpeg, scans[0].end)], [bytes(16), *_PADDINGS[:2]]
    with contextlib.suppress(OSError):
        checksum = _checksum_of_pixels(bare + endings[0])
        if all(_checksum_of_pixels(bare + ending) == checksum for ending in endings[1:]):
            return bare + endings[0]
    return None


def stops_before_its_end(jpeg: bytes, decoded: Image.Image) -> bool:
    """Whether a marker comes where pixels are still due. The decoder then paints all the rest in middle grey."""
    corner = decoded.crop((decoded.width - 1, decoded.height - 1, *decoded.size))
    if not set(corner.tobytes()) <= {127, 128}:
        return False
    segments = list(_segments(jpeg))
    frame = next((segment.body for segment in segments if segment.marker in _HUFFMAN_FRAMES), None)
    if not frame or not (scans := [segment for segment in segments if segment.marker == _START_OF_SCAN]):
        return False
    scan, end = scans[0], _end_of_scan(jpeg, scans[0].end)
    intervals = [segment.body for segment in segments[: segments.index(scan)] if segment.marker == _RESTART_INTERVAL]
    if intervals and len(_RESTART.findall(jpeg, scan.end, end)) < _restarts_in(
        scan, frame, int.from_bytes(intervals[-1])
    ):
        return True
    return _checksum_of_pixels(jpeg[:end] + _END) != _checksum_of_pixels(jpeg[:end] + _PADDINGS[0] + _END)


def _segments(jpeg: bytes) -> Iterator[_Segment]:
    start = len(JPEG_START)
    for _ in range(_MAX_SEGMENTS):
        if not (found := _SEGMENT.match(jpeg, start)):
            return
        if (start := found.start(2) + int.from_bytes(found[2])) > len(jpeg):
            return
        yield _Segment(found[1][0], jpeg[found.end() : start], start)
        if found[1][0] == _START_OF_SCAN:
            start = _end_of_scan(jpeg, start)


def _end_of_scan(jpeg: bytes, start: int) -> int:
    past = _PAST_SCAN.search(jpeg, start)
    return past.start() if past else len(jpeg)


def _cover_every_bit(scans: list[_Segment], frame: bytes) -> bool:
    """Whether each of the 64 coefficients of each colour component has a scan that brings its lowest bit."""
    missing = {(component, index) for component in frame[6:18:3] for index in range(64)}
    for scan in scans:
        if len(scan.body) >= 6 and scan.body[-1] & 0x0F == 0:
            first, last = scan.body[-3:-1]
            missing -= {(component, index) for component in scan.body[1:-3:2][:4] for index in range(first, last + 1)}
    return not missing


def _restarts_in(scan: _Segment, frame: bytes, interval: int) -> int:
    """How many restart markers a whole scan has. The decoder passes over all padding once one is missing."""
    if not interval:
        return 0
    sampling = {component: divmod(both, 16) for component, both in zip(frame[6::3], frame[7::3], strict=False)}
    # A scan of one component goes block by block, and any other by groups of blocks.
    own = sampling.get(scan.body[1], (1, 1)) if len(scan.body) == 6 else (1, 1)
    units = 1
    for axis, pixels in enumerate([int.from_bytes(frame[3:5]), int.from_bytes(frame[1:3])]):
        finest = max([1, *(factors[axis] for factors in sampling.values())])
        units *= math.ceil(pixels * own[axis] / (8 * finest))
    return math.ceil(units / interval) - 1


def _checksum_of_pixels(jpeg: bytes) -> int:
    with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as picture:
        return zlib.crc32(picture.tobytes())
