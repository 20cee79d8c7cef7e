"""KV blocks that wait for their turn to go to Redis."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

from numpy.typing import NDArray

from .schema.keys import Key

_MAX_COPIED_BYTES = 128 << 20


class KvBacklog:
    """A block waits where it lies, so a backlog as large as the KV cache costs no memory. For any thread."""

    def __init__(self, kv: NDArray[Any]) -> None:
        self._kv, self._max_copies = kv, _MAX_COPIED_BYTES // kv[:, 0].nbytes  # [layers * 2, blocks, ...]
        self._in_place: dict[Key, int] = {}
        self._copies: dict[Key, NDArray[Any]] = {}
        self._lock = threading.Lock()
        self.dropped = 0  # blocks

    def add(self, blocks: Iterable[tuple[Key, int]]) -> None:
        with self._lock:
            for key, block in blocks:
                self._in_place[key] = block
                self._copies.pop(key, None)

    def vacate(self, blocks: Iterable[int]) -> None:
        """Copies the waiting blocks among these, or drops them rather than hold up the worker. The oldest are kept."""
        needed = set(blocks)
        with self._lock:
            for key in [key for key, block in self._in_place.items() if block in needed]:
                block = self._in_place.pop(key)
                if len(self._copies) < self._max_copies:
                    self._copies[key] = self._kv[:, block].copy()
                else:
                    self.dropped += 1

    def take(self, keys: Sequence[Key]) -> dict[Key, NDArray[Any]]:
        """Removes the blocks that still wait under these keys, and returns copies of them."""
        taken = {}
        with self._lock:
            for key in keys:
                if key in self._in_place:
                    taken[key] = self._kv[:, self._in_place.pop(key)].copy()
                elif key in self._copies:
                    taken[key] = self._copies.pop(key)
        return taken

    def discard(self, keys: Sequence[Key]) -> int:
        """Returns how many blocks waited under these keys."""
        with self._lock:
            return sum(self._in_place.pop(key, self._copies.pop(key, None)) is not None for key in keys)

    def drop_all(self) -> None:
        with self._lock:
            self.dropped += len(self._in_place) + len(self._copies)
            self._in_place.clear()
            self._copies.clear()
