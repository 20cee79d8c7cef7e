"""What keeps a file's bytes in memory while requests may still want them."""

import threading
import time
from functools import lru_cache
from typing import NamedTuple

from . import buckets
from .content import Content
from .origins import Origin

_RECENT_ITEMS = 64
_RECENT_BYTES = 128 << 20
_RECENT_STATUSES = 4096


class Lease(NamedTuple):
    """While one is kept, other requests for its file or URL share its content."""

    content: Content
    origin: Origin | None = None
    page: int | None = None  # that the URL names, from 1; `content` is the whole document all the same


class _Recent:
    """The latest leases, kept so that the next lines about the same item need not read it again."""

    def __init__(self) -> None:
        self._leases: dict[object, Lease] = {}  # by origin, the oldest first
        self._lock = threading.Lock()

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._leases.pop(lease.origin, None)
            self._leases[lease.origin] = lease
            while len(self._leases) > 2 and self._holds_too_much():  # two of any size, for lines that compare them
                del self._leases[next(iter(self._leases))]

    def _holds_too_much(self) -> bool:
        held_bytes = sum(len(lease.content.data) for lease in self._leases.values())
        return len(self._leases) > _RECENT_ITEMS or held_bytes > _RECENT_BYTES


class ReadScope:
    """What the requests of one job share. They were all made at one time, and those about one item come together."""

    def __init__(self) -> None:
        self.asked_at_s = time.monotonic()
        self.items, self.web_archives = _Recent(), _Recent()
        # Remembered for longer than the objects' bytes, so that no status is newer than the bytes it stands for.
        self.object_status = lru_cache(_RECENT_STATUSES)(buckets.stat)
