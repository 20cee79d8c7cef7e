"""Which tiles the lasting tiers hold. Unlike a store, it copies nothing between them and makes no folder."""

from pathlib import Path

from .disk import DiskTier
from .disk_folder import holds_cache
from .keys import Key
from .redis_tier import NAMESPACE, RedisTier


class Presence:
    def __init__(self, redis: RedisTier, folder: Path | None, disk_bytes: int) -> None:
        self._redis = redis
        self._disk = DiskTier(folder, disk_bytes) if folder and holds_cache(folder) else None

    def cached_tiles(self, item_key: Key) -> int:
        """None of an unknown item count, since only its pixels could show that it shares a tile with another."""
        listing = self._redis.get([item_key]).get(item_key) or (self._disk.peek(item_key) if self._disk else None)
        keys = listing.text.split() if listing else []
        replies = self._redis.send([("EXISTS", NAMESPACE + key) for key in keys])
        return sum(reply == 1 or self._is_on_disk(key) for key, reply in zip(keys, replies, strict=True))

    def _is_on_disk(self, key: Key) -> bool:
        return bool(self._disk and self._disk.peek(key))
