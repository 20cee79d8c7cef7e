"""A file's bytes, of which this process holds one copy however many requests use them, under whatever names."""

import threading
from collections.abc import Mapping
from weakref import WeakValueDictionary

from blake3 import blake3

from ..cache.keys import canonical, item_digest
from .corrections import correction_of


def digest_of(data: bytes, options: Mapping[str, object]) -> str:
    """The one way from a file to its item digest, for drivers and workers alike."""
    return item_digest(data, options, correction_of(data))


class Content:
    def __init__(self, data: bytes, checksum: str) -> None:
        self.data, self.checksum = data, checksum
        self.lock = threading.RLock()  # over slow work on the bytes, so that it is done once
        self._digests: dict[str, str] = {}

    def digest(self, options: Mapping[str, object]) -> str:
        with self.lock:
            if (key := canonical(options)) not in self._digests:
                self._digests[key] = digest_of(self.data, options)
            return self._digests[key]


_in_use: WeakValueDictionary[str, Content] = WeakValueDictionary()
_in_use_lock = threading.Lock()


def content_of(data: bytes) -> Content:
    checksum = blake3(data).hexdigest()
    with _in_use_lock:
        return _in_use.setdefault(checksum, Content(data, checksum))
