"""Embeddings, looked up tier by tier."""

import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple

from cachetools import LRUCache

from ..configs.settings import Precisions
from .claims import claim
from .disk import DiskTier
from .lifetimes import Lifetimes
from .redis_tier import RedisTier
from .schema.description import Description
from .schema.entry import Entry
from .schema.keys import Key, Producer, label_key

Tier = Literal["local", "redis", "disk"]

_REPUBLISH_INTERVAL_S = 30
_BOOKKEEPING_BYTES = 512  # of one entry in memory, so that small ones are bounded too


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
