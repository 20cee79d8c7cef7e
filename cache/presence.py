"""Which tiles the lasting tiers hold. Unlike a store, it copies nothing between them and makes no folder."""

from pathlib import Path

from .disk import DiskTier
from .disk_folder import holds_cache
from .redis_tier import RedisTier
from .schema.entry import Entry
from .schema.keys import NAMESPACE, Key


class Presence:
    def __init__(self, redis: RedisTier, folder: Path | None, disk_bytes: int) -> None:
        self._redis = redis
        self._disk = DiskTier(folder, disk_bytes) if folder and holds_cache(folder) else None

    def cached_tiles(self, *item_keys: Key) -> int:
        """How many tiles of one item are held under any of its keys: the pool's own, and its lenders'.

        None of an unknown item count, since only its pixels could show that it shares a tile with another.
        """
        listings = self._redis.get(list(item_keys))
        return len({tile for key in item_keys for tile in self._held_tiles(key, listings.get(key))})

    def _held_tiles(self, item_key: Key, listing: Entry | None) -> list[int]:
        listing = listing or (self._disk.peek(item_key) if self._disk else None)
        keys = listing.text.split() if listing else []
        replies = self._redis.send([("EXISTS", NAMESPACE + key) for key in keys])
        return [tile for tile, key in enumerate(keys) if replies[tile] == 1 or self._is_on_disk(key)]

    def _is_on_disk(self, key: Key) -> bool:
        return bool(self._disk and self._disk.peek(key))
