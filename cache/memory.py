"""The tier inside a worker."""

from cachetools import LRUCache

from .entry import Entry
from .keys import Key

_BOOKKEEPING_BYTES = 512  # of one entry, so that small ones are bounded too


class MemoryTier:
    """Drops the least recently used entries past `max_bytes`. For one thread."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Key, Entry] = LRUCache(max_bytes, getsizeof=_size_bytes)

    @property
    def used_bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        """An entry larger than the whole tier is not kept, and pushes out only the one that it replaces."""
        self._entries.pop(key, None)
        if _size_bytes(entry) <= self._entries.maxsize:
            self._entries[key] = entry


def _size_bytes(entry: Entry) -> int:
    return entry.tensor.nbytes + _BOOKKEEPING_BYTES
