"""What a Redis or a cache folder holds of ours, and its removal."""

import contextlib
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from pydantic import SecretStr
from redis import RedisError

from ..configs.errors import SetupError
from ..configs.settings import Settings
from .disk import DiskTier, holds_cache
from .entry import Entry
from .keys import Key, kind_and_producer, label_key
from .redis_link import Link, check_url
from .redis_tier import NAMESPACE, RedisTier

_KEYS_A_TRIP = 1000


class InspectedTier(Protocol):
    def sizes(self) -> list[tuple[Key, int]]: ...

    def get(self, key: Key) -> Entry | None: ...

    def delete(self, keys: Iterable[Key]) -> None: ...


class Holding(NamedTuple):
    model: str
    kind: str
    entries: int
    size_bytes: int


class _InspectedRedis:
    def __init__(self, url: SecretStr) -> None:
        check_url(url, trials=[("STRLEN", f"{NAMESPACE}tile:")])  # a user who may only read can still look
        self._link = Link(url)

    def sizes(self) -> list[tuple[Key, int]]:
        keys = [name.decode(errors="surrogateescape").removeprefix(NAMESPACE) for name in self._link.our_keys()]
        lengths = self._send_each("STRLEN", keys)
        return [(key, size if isinstance(size, int) else 0) for key, size in zip(keys, lengths, strict=True)]

    def get(self, key: Key) -> Entry | None:
        return RedisTier(self._link.send).get([key]).get(key)

    def delete(self, keys: Iterable[Key]) -> None:
        for reply in self._send_each("UNLINK", list(keys)):
            if isinstance(reply, Exception):
                raise reply

    def _send_each(self, command: str, keys: list[Key]) -> Iterator[object]:
        for start in range(0, len(keys), _KEYS_A_TRIP):
            names = ((NAMESPACE + key).encode(errors="surrogateescape") for key in keys[start : start + _KEYS_A_TRIP])
            yield from self._link.send([(command, name) for name in names])


def named_tiers(settings: Settings) -> Iterator[tuple[str, InspectedTier | None]]:
    """By a name without a password. None for a folder that holds no cache, so that looking makes none."""
    if settings.redis:
        tier, address = _InspectedRedis(settings.redis), urlsplit(settings.redis.get_secret_value())
        yield f"Redis at {address.netloc.rpartition('@')[2]}{address.path}", tier
    if folder := settings.cache_dir:
        yield str(folder), DiskTier(folder, settings.disk_cache_bytes) if holds_cache(folder) else None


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
        sizes = dict(tier.sizes())
        tier.delete(sizes)
    return sum(sizes.values())


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (RedisError, sqlite3.Error) as error:
        raise SetupError(f"cannot use the cache: {error}") from None
