"""KV blocks in Redis, under a byte budget of their own, moved beside compute.

Redis has no priorities, and KV is twenty times the size of an embedding and a tenth of its worth. So blocks form a
ring: a counter gives each its offset in the stream of all KV bytes ever written, an index lists them by offset, and a
writer first deletes what lies more than a budget behind. No total is kept that a crash could leave wrong.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, takewhile
from typing import Any, TypeVar

from numpy.typing import NDArray

from .entry import Entry, pack
from .keys import Key
from .redis_tier import NAMESPACE, Command, RedisTier

DEFAULT_BUDGET_BYTES = 10**9
LIFETIME_S = 24 * 3600

_WRITTEN, _INDEX = f"{NAMESPACE}kv-written", f"{NAMESPACE}kv-index"
_TRIP_BYTES = 4 << 20  # moves fastest
_MAX_BACKLOG_BYTES = 128 << 20  # past this, blocks go unpublished rather than hold up the worker

T = TypeVar("T")


class KvStore:
    def __init__(self, redis: RedisTier, budget_bytes: int, block_bytes: int) -> None:
        self._redis, self._budget_bytes = redis, budget_bytes
        self._blocks_a_trip = max(1, min(_TRIP_BYTES, budget_bytes // 2) // block_bytes)
        self._backlog = threading.Semaphore(max(1, _MAX_BACKLOG_BYTES // (self._blocks_a_trip * block_bytes)))
        self._reader, self._writer = ThreadPoolExecutor(1, "kv-read"), ThreadPoolExecutor(1, "kv-write")

    def fetch(self, keys: Sequence[Key]) -> Future[list[NDArray[Any]]]:
        """The blocks of a chain, as far as it is unbroken."""
        return self._reader.submit(self._read, keys)

    def publish(self, blocks: Sequence[tuple[Key, NDArray[Any]]]) -> None:
        """Copies the blocks before it returns."""
        for trip in self._trips(blocks):
            if self._redis.up and self._backlog.acquire(blocking=False):
                written = self._writer.submit(self._write, [(key, block.copy()) for key, block in trip])
                written.add_done_callback(lambda _: self._backlog.release())

    def flush(self) -> None:
        self._writer.submit(int).result()

    def _read(self, keys: Sequence[Key]) -> list[NDArray[Any]]:
        blocks = []
        for trip in self._trips(keys):
            found = self._redis.get(trip)
            blocks += [found[key].tensor for key in takewhile(found.__contains__, trip)]
            if len(found) < len(trip):
                break
        return blocks

    def _write(self, blocks: list[tuple[Key, NDArray[Any]]]) -> None:
        values = {NAMESPACE + key: pack(key, Entry(block)) for key, block in blocks}
        size_bytes = sum(map(len, values.values()))
        if size_bytes > self._budget_bytes:
            return
        [end] = self._redis.send([("INCRBY", _WRITTEN, size_bytes)])
        if isinstance(end, Exception):
            return
        [stale] = self._redis.send([("ZRANGEBYSCORE", _INDEX, "-inf", f"({end - self._budget_bytes}")])
        if isinstance(stale, Exception):
            return
        commands: list[Command] = [("DEL", name) for name in stale] + [("ZREM", _INDEX, name) for name in stale]
        offsets = accumulate(map(len, values.values()), initial=end - size_bytes)
        for (name, value), offset in zip(values.items(), offsets, strict=False):
            commands += [("ZADD", _INDEX, offset, name), ("SET", name, value, "EX", LIFETIME_S)]
        self._redis.send(commands)

    def _trips(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        return (items[start : start + self._blocks_a_trip] for start in range(0, len(items), self._blocks_a_trip))
