"""A file's bytes, of which this process holds one copy however many requests use them, under whatever names."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from blake3 import blake3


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
