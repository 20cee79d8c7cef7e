"""What the formats of archives share: a member's place, and the bytes in which it is found."""

from collections.abc import Callable
from typing import NamedTuple

_SMALL_READ_BYTES = 16 << 10
MAX_LINK_BYTES = 4096  # of a symbolic link's target, as on Linux


class Member(NamedTuple):
    name: str
    offset: int = 0  # of its bytes in a tar, and of its own header in a zip
    size_bytes: int = 0
    packed_bytes: int = 0
    method: int | None = None  # of compression, in a zip
    crc: int = 0
    is_file: bool = True
    fault: str | None = None  # why it cannot be read
    target: str | None = None  # of a symbolic link


class HardLink(NamedTuple):
    name: str
    target: str


class Damaged(ValueError):
    """A fault in an archive's bytes, which another attempt would meet again."""


class Snapshot:
    """One version of an archive or a video. `read(start, size_bytes)` gives fewer bytes only at its end."""

    def __init__(self, size_bytes: int, read: Callable[[int, int], bytes], ahead_bytes: int = 64 << 10) -> None:
        self.size_bytes, self._read, self._ahead_bytes = size_bytes, read, ahead_bytes
        self._start, self._buffer = 0, b""

    @classmethod
    def of(cls, data: bytes) -> "Snapshot":
        return cls(len(data), lambda start, size_bytes: data[start : start + size_bytes])

    def read(self, start: int, size_bytes: int) -> bytes:
        return self._read(start, min(size_bytes, self.size_bytes - start)) if 0 <= start < self.size_bytes else b""

    def scan(self, start: int, size_bytes: int) -> bytes:
        """Reads for a walk through headers: far ahead while they lie close together, but skipping large members."""
        end = self._start + len(self._buffer)
        if start < self._start or min(start + size_bytes, self.size_bytes) > end:
            is_close = bool(self._buffer) and start - end < self._ahead_bytes // 4
            wanted_bytes = max(size_bytes, self._ahead_bytes if is_close else _SMALL_READ_BYTES)
            self._start, self._buffer = start, self.read(start, wanted_bytes)
        return self._buffer[start - self._start : start - self._start + size_bytes]


def decode_name(raw: bytes, encoding: str | None) -> str:
    """`encoding` is that of names which are not UTF-8. Bytes that remain unread become surrogates, as in a folder."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode(encoding or "utf-8", errors="surrogateescape")


def plain_name(name: str) -> str:
    """`tar -cf x.tar .` puts ./ before every name."""
    start = 0
    while name.startswith("./", start):
        start += 2
    return name[start:]
