"""A file's bytes: how many there may be, and the one copy that this process holds however many requests use them."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from blake3 import blake3

MAX_MEDIA_BYTES = 1 << 30  # of a file, an object or a member, and of all that one request names
MAX_PIXELS = 178_000_000  # of a picture or a frame: just under where Pillow itself refuses
MAX_INFLATED_BYTES = 256 << 20  # of a compressed member or download, since a tiny one could otherwise fill the memory


class Content:
    def __init__(self, data: bytes, checksum: str) -> None:
        self.data, self.checksum = data, checksum
        self.lock = threading.RLock()  # over slow work on the bytes, so that it is done once
        self._derived: dict[str, str] = {}

    def derived(self, name: str, compute: Callable[[], str]) -> str:
        """Remembers a value that follows from the bytes, such as a digest."""
        with self.lock:
            if name not in self._derived:
                self._derived[name] = compute()
            return self._derived[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return content_of, (self.data, self.checksum)


_in_use: WeakValueDictionary[str, Content] = WeakValueDictionary()
_in_use_lock = threading.Lock()


def content_of(data: bytes, checksum: str = "") -> Content:
    checksum = checksum or blake3(data).hexdigest()
    with _in_use_lock:
        return _in_use.setdefault(checksum, Content(data, checksum))


def check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MEDIA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")


def check_inflated_size(size_bytes: int, kind: str = "member") -> None:
    if size_bytes > MAX_INFLATED_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_INFLATED_BYTES >> 20} MiB for a compressed {kind}")
