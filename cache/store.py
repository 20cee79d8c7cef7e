"""Embeddings, looked up tier by tier."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from .entry import Entry
from .keys import Key
from .memory import MemoryTier
from .redis_tier import RedisTier

Tier = Literal["local", "redis"]


class Hit(NamedTuple):
    entry: Entry
    tier: Tier


class EmbeddingStore:
    def __init__(self, memory: MemoryTier, redis: RedisTier) -> None:
        self._memory, self._redis = memory, redis

    def get(self, keys: Iterable[Key]) -> dict[Key, Hit]:
        wanted = dict.fromkeys(keys)
        hits = {key: Hit(entry, "local") for key in wanted if (entry := self._memory.get(key))}
        for key, entry in self._redis.get([key for key in wanted if key not in hits]).items():
            hits[key] = Hit(entry, "redis")
            self._memory.put(key, entry)
        return hits

    def put(self, key: Key, entry: Entry) -> None:
        self._memory.put(key, entry)
        self._redis.put({key: entry})

    def get_tile_keys(self, item_key: Key) -> list[Key] | None:
        hit = self.get([item_key]).get(item_key)
        return hit.entry.tensor.tobytes().decode().split() if hit else None

    def put_tile_keys(self, item_key: Key, tile_keys: list[Key]) -> None:
        self.put(item_key, Entry(np.frombuffer(" ".join(tile_keys).encode(), np.uint8)))
