"""Tells from a container's own lengths that a video's file stops early. FFmpeg would read it as a shorter clip."""

from .members import Snapshot

_PIECE_BYTES = 1 << 20
_MAX_PARTS = 1 << 19  # that are looked at, which is about a second's work
_SEGMENT = b"\x18\x53\x80\x67"
_AFTER_FRAMES = (b"\x1c\x53\xbb\x6b", b"\x12\x54\xc3\x67")  # Matroska's cues and tags
_UNKNOWN_IN_AVI = (0, 0xFFFFFFFF)  # as the length that a writer could not go back to fill in


def is_cut_short(file: Snapshot, container: str) -> bool:
    """`container` is FFmpeg's name for it. Zeros in place of the end count too, as a broken download leaves them."""
    check = {"matroska": _matroska_is_cut, "mov": _fragment_is_cut, "avi": _avi_is_cut, "mpegts": _packet_is_cut}
    return check[container.partition(",")[0]](file)


def _matroska_is_cut(file: Snapshot) -> bool:
    """A live recording states no length for its segment, and maybe none for its clusters, but each block has one."""
    at, segment_end, end = 0, None, file.size_bytes
    for _ in range(_MAX_PARTS):
        if at >= (segment_end or end):
            return False
        if at >= end:
            return True
        if not (head := file.scan(at, 20))[0]:  # No element begins so.
            return not any(file.read(start, _PIECE_BYTES).strip(b"\0") for start in range(at, end, _PIECE_BYTES))
        size_at = 9 - head[0].bit_length()  # The leading zeros of a number give its width.
        kind, width = head[:size_at], 9 - int.from_bytes(head[size_at : size_at + 1]).bit_length()
        unknown = (1 << 7 * width) - 1
        size, at = int.from_bytes(head[size_at : size_at + width]) & unknown, at + size_at + width
        if kind == _SEGMENT:
            segment_end = None if size in (0, unknown) else at + size
        elif size != unknown:
            at += size
        if at > end:
            return kind not in _AFTER_FRAMES
    return False


def _fragment_is_cut(file: Snapshot) -> bool:
    """Checks an MP4 in fragments. Any other MP4 has an index of all its frames, which tells more exactly."""
    at, has_fragments = 0, False
    for _ in range(_MAX_PARTS):
        size, kind = int.from_bytes((head := file.scan(at, 16))[:4]), head[4:8]
        size = int.from_bytes(head[8:]) if size == 1 else size
        has_fragments |= kind == b"moof"
        if size < 8:
            return has_fragments and kind == bytes(4)
        if (at := at + size) > file.size_bytes:
            return has_fragments and kind in (b"moof", b"mdat", b"sidx", b"styp")
    return False


def _avi_is_cut(file: Snapshot) -> bool:
    at, frames_end, end = 0, 0, file.size_bytes
    for _ in range(_MAX_PARTS):
        kind, size = (head := file.scan(at, 12))[:4], int.from_bytes(head[4:8], "little")
        if len(kind) < 4 or kind == bytes(4):
            return at < frames_end if frames_end else at < end
        if kind in (b"RIFF", b"LIST"):
            if head[8:] == b"movi" and size not in _UNKNOWN_IN_AVI:
                frames_end = at + 8 + size
            at += 12
        elif (at := at + 8 + size + size % 2) > end + size % 2:
            return kind[:2].isdigit() or frames_end > end  # The name of a frame begins with its stream's number.
    return False


def _packet_is_cut(file: Snapshot) -> bool:
    """MPEG-TS states no length, but all its packets are of one size and have a mark at one place."""
    marks = ((188, 188), (188, 192), (204, 204))  # how far from a packet's end it is, and how far from the next mark
    tail = file.read(max(0, file.size_bytes - 1024), 1024)
    return not any(tail[-from_end::-size][:3] == b"GGG" for from_end, size in marks)
