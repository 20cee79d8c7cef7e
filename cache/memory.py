"""The tier inside a worker."""

from collections import OrderedDict

from .entry import Entry
from .keys import Key

_BOOKKEEPING_BYTES = 512  # of one entry, so that small ones are bounded too


class MemoryTier:
    """Drops the least recently used entries past `max_bytes`. For one thread."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self.used_bytes = 0

    def get(self, key: Key) -> Entry | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        if key in self._entries:
            self._drop(key)
        self._entries[key] = entry
        self.used_bytes += entry.tensor.nbytes + _BOOKKEEPING_BYTES
        while self.used_bytes > self._max_bytes:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Key) -> None:
        self.used_bytes -= self._entries.pop(key).tensor.nbytes + _BOOKKEEPING_BYTES
