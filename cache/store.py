"""Embeddings, looked up tier by tier. Kvrocks evicts nothing, so there they have a lifetime, which each use renews."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

from cachetools import LRUCache, TTLCache

from ..configs.settings import Precisions
from .disk import DiskTier
from .redis_tier import RedisTier
from .schema.description import Description
from .schema.entry import Entry
from .schema.keys import NAMESPACE, Key, Producer, label_key

Tier = Literal["local", "redis", "disk"]

_REPUBLISH_INTERVAL_S = 30
_BOOKKEEPING_BYTES = 512  # of one entry in memory, so that small ones are bounded too
KVROCKS_LIFETIME_S = 30 * 24 * 3600

_RENEWALS_A_LIFETIME = 10  # at most, since Kvrocks writes a whole value again to change its lifetime
_CHECK_INTERVAL_S = 600.0
_MAX_CHECKED_KEYS = 20_000
LIFETIME_MS = 3000  # what a dead holder costs the others
_MAX_RENEWALS = 180  # so that a holder that hangs lets go too


class Hit(NamedTuple):
    entry: Entry
    tier: Tier


class MemoryTier:
    """The tier inside a worker. It drops the least recently used entries past `max_bytes`. For one thread."""

    def __init__(self, max_bytes: int) -> None:
        self._entries = LRUCache[Key, Entry](max_bytes, lambda entry: entry.tensor.nbytes + _BOOKKEEPING_BYTES)

    def get(self, key: Key) -> Entry | None:
        return self._entries.get(key)

    def put(self, key: Key, entry: Entry) -> None:
        """An entry larger than the whole tier is not kept, and pushes out only the one that it replaces."""
        self._entries.pop(key, None)
        if self._entries.getsizeof(entry) <= self._entries.maxsize:
            self._entries[key] = entry


class EmbeddingStore:
    """An entry found in one tier is copied to the others."""

    def __init__(
        self, memory: MemoryTier, redis: RedisTier, disk: DiskTier | None, lifetime_s: int | None = None
    ) -> None:
        self._memory, self._redis, self._disk = memory, redis, disk
        self._lifetimes = Lifetimes(redis, lifetime_s)
        self._description: Description | None = None
        self._republish_at_s = 0.0

    @property
    def disk_errors(self) -> int:
        return self._disk.errors if self._disk else 0

    def get(self, keys: Iterable[Key]) -> dict[Key, Hit]:
        wanted = dict.fromkeys(keys)
        hits = {key: Hit(entry, "local") for key in wanted if (entry := self._memory.get(key))}
        for key, entry in self._redis.get([key for key in wanted if key not in hits]).items():
            hits[key] = Hit(entry, "redis")
            self._memory.put(key, entry)
            if self._disk:
                self._disk.put(key, entry, replace=False)
        self._lifetimes.renew(hits)
        for key in wanted.keys() - hits.keys():
            if self._disk and (stored := self._disk.get(key)):
                hits[key] = Hit(stored, "disk")
                self._memory.put(key, stored)
                self._redis.put({key: stored}, self._lifetimes.lifetime_s)
        return hits

    def put(self, key: Key, entry: Entry, expires: bool = True) -> None:
        self._memory.put(key, entry)
        self._redis.put({key: entry}, self._lifetimes.lifetime_s if expires else 0)
        if self._disk:
            self._disk.put(key, entry)

    def claim(self, key: Key) -> AbstractContextManager[bool]:
        return claim(self._redis, key)

    def get_tile_keys(self, item_key: Key) -> list[Key]:
        """The keys of an item's tiles, or none if the item is not known."""
        if self._description and time.monotonic() >= self._republish_at_s:
            self.publish(self._description)
        hit = self.get([item_key]).get(item_key)
        return hit.entry.text.split() if hit else []

    def put_tile_keys(self, item_key: Key, tile_keys: list[Key]) -> None:
        self.put(item_key, Entry.of_text(" ".join(tile_keys)))

    def publish(self, description: Description) -> None:
        """Stores it now, and again at intervals while items are looked up, since Redis may evict it or be down."""
        self._description, self._republish_at_s = description, time.monotonic() + _REPUBLISH_INTERVAL_S
        self._redis.put(description.entries())

    def label(self, producer: Producer, model: str, precisions: Precisions) -> None:
        """Lets `cache info` say whose entries these are. No hit would renew a label, so it has no lifetime."""
        self.put(label_key(producer.encoder), Entry.of_text(f"{model} ({precisions.encoder})"), expires=False)
        self.put(label_key(producer.language_model), Entry.of_text(f"{model} ({precisions.decoder})"), expires=False)


class Lifetimes:
    """Chooses and renews entries' lifetimes. `setting_s` is `redis_lifetime_s`. For one thread."""

    def __init__(self, redis: RedisTier, setting_s: int | None) -> None:
        self._redis, self._setting_s = redis, setting_s
        interval_s = min(_CHECK_INTERVAL_S, (setting_s or KVROCKS_LIFETIME_S) / _RENEWALS_A_LIFETIME)
        self._checked: TTLCache[Key, bool] = TTLCache(_MAX_CHECKED_KEYS, interval_s)

    @property
    def lifetime_s(self) -> int:
        """0 is for ever. The default is only known once the store has been reached."""
        if self._setting_s is not None:
            return self._setting_s
        return KVROCKS_LIFETIME_S if self._redis.is_kvrocks else 0

    def renew(self, used: Iterable[Key]) -> None:
        """Never shortens a life: an entry that another pool stored for longer, or for ever, keeps that."""
        if not (lifetime_ms := self.lifetime_s * 1000):
            return
        keys = [key for key in used if key not in self._checked]
        commands = []
        for key, left_ms in zip(keys, self._redis.send([("PTTL", NAMESPACE + key) for key in keys]), strict=True):
            if isinstance(left_ms, int):
                self._checked[key] = True
                if 0 <= left_ms < lifetime_ms - lifetime_ms // _RENEWALS_A_LIFETIME:
                    commands.append(("PEXPIRE", NAMESPACE + key, lifetime_ms))
        self._redis.send(commands)


@contextlib.contextmanager
def claim(redis: RedisTier, key: Key) -> Iterator[bool]:
    """Never waits: yields False if another worker holds the claim. Without Redis, everyone wins.

    A claim only saves work. If one is lost or released by the wrong worker, a tile is encoded twice, and no more.
    """
    name = f"{NAMESPACE}claim:{key}"
    [reply] = redis.send([("SET", name, "", "NX", "PX", LIFETIME_MS)])
    if not reply:
        _ensure_lifetime(redis, name)
    if not reply or isinstance(reply, Exception):
        yield bool(reply)
        return
    released = threading.Event()

    def renew() -> None:
        for _ in range(_MAX_RENEWALS):
            if released.wait(LIFETIME_MS / 3000):
                return
            redis.send([("PEXPIRE", name, LIFETIME_MS)])

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield True
    finally:
        released.set()
        redis.send([("DEL", name)])


def _ensure_lifetime(redis: RedisTier, name: str) -> None:
    """A damaged claim may have lost it. Kvrocks lacks the NX option, and a Redis user's ACL need not allow PTTL."""
    if not redis.is_kvrocks:
        redis.send([("PEXPIRE", name, LIFETIME_MS, "NX")])
    elif redis.send([("PTTL", name)]) == [-1]:
        redis.send([("PEXPIRE", name, LIFETIME_MS)])
