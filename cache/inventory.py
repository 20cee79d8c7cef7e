"""What a Redis or a cache folder holds of ours, and its removal."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from pydantic import SecretStr
from redis import RedisError

from ..configs.errors import SetupError
from ..configs.settings import Settings
from .disk import DiskTier
from .disk_folder import DiskFolder, holds_cache
from .redis_link import Link, check_url
from .redis_tier import RedisTier
from .schema.entry import Entry
from .schema.keys import NAMESPACE, Key, kind_and_producer, label_key

_KEYS_A_TRIP = 100  # few enough for a Kvrocks that has to read their values

T = TypeVar("T")


class InspectedTier(Protocol):
    def sizes(self) -> Iterable[tuple[Key, int]]: ...

    def get(self, key: Key) -> Entry | None: ...

    def clear(self) -> int: ...


class Holding(NamedTuple):
    model: str
    kind: str
    entries: int
    size_bytes: int


class _InspectedRedis:
    def __init__(self, url: SecretStr) -> None:
        check_url(url, trials=[("STRLEN", f"{NAMESPACE}tile:")])  # a user who may only read can still look
        self._link = Link(url)

    def sizes(self) -> Iterator[tuple[Key, int]]:
        for names in _trips(self._link.our_keys()):
            for name, size in zip(names, self._link.send([("STRLEN", name) for name in names]), strict=True):
                key = name.decode(errors="surrogateescape").removeprefix(NAMESPACE)
                yield key, size if isinstance(size, int) else 0

    def get(self, key: Key) -> Entry | None:
        return RedisTier(self._link.send).get([key]).get(key)

    def clear(self) -> int:
        freed_bytes = 0
        # Deleting stays a trip behind, since Kvrocks's scan skips a key if the one that it stopped at is gone.
        for trip, _ in pairwise(chain(_trips(self.sizes()), [[]])):
            self._delete(key for key, _ in trip)
            freed_bytes += sum(size_bytes for _, size_bytes in trip)
        return freed_bytes

    def _delete(self, keys: Iterable[Key]) -> None:
        for reply in self._link.send([("UNLINK", (NAMESPACE + key).encode(errors="surrogateescape")) for key in keys]):
            if isinstance(reply, Exception):
                raise reply


def named_tiers(settings: Settings) -> Iterator[tuple[str, InspectedTier | None]]:
    """Each tier, under a name without a password. A folder that holds no cache is None, so that looking makes none."""
    if settings.redis:
        tier, address = _InspectedRedis(settings.redis), urlsplit(settings.redis.get_secret_value())
        yield f"Redis at {address.netloc.rpartition('@')[2]}{address.path}", tier
    if folder := settings.cache_dir:
        yield str(folder), DiskFolder(folder) if holds_cache(folder) else None


def holdings(tier: InspectedTier) -> list[Holding]:
    entries, sizes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    with _explaining():
        for key, size_bytes in tier.sizes():
            if (group := kind_and_producer(key)) and group[0] != "label":
                entries[group] += 1
                sizes[group] += size_bytes

    def model(producer: str) -> str:
        if not producer:
            return "(any)"
        label = tier.get(label_key(producer))
        return label.text if label else f"unnamed ({producer})"

    return sorted(Holding(model(group[1]), group[0], count, sizes[group]) for group, count in entries.items())


def clear(tier: InspectedTier) -> int:
    """Returns the bytes that it freed."""
    with _explaining():
        return tier.clear()


def _trips(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    while trip := list(islice(rest, _KEYS_A_TRIP)):
        yield trip


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (RedisError, sqlite3.Error, OSError) as error:
        raise SetupError(f"cannot use the cache: {error}") from None


class Presence:
    """Which tiles the lasting tiers hold. Unlike a store, it copies nothing between them and makes no folder."""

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
