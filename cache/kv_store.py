"""KV blocks in Redis, under a byte budget of their own, moved beside compute.

Redis has no priorities, and KV is twenty times the size of an embedding and a tenth of its worth. So blocks form a
ring: a counter gives each its offset in the stream of all KV bytes ever written, an index lists them by offset, and a
writer first deletes what lies more than a budget behind. No total is kept that a crash could leave wrong.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate, takewhile
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from .redis_tier import Command, RedisTier
from .schema.entry import Entry, pack
from .schema.keys import NAMESPACE, Key, piece_key

DEFAULT_BUDGET_BYTES = 10**9
LIFETIME_S = 24 * 3600

_WRITTEN, _INDEX = f"{NAMESPACE}kv-written", f"{NAMESPACE}kv-index"
_TRIP_BYTES = 4 << 20  # moves fastest
_FLUSH_TIMEOUT_S = 10.0  # the longest that a slow Redis may keep a finished run waiting

KV_TRIALS: list[Command] = [  # each command that KV needs, in a form that changes nothing
    ("GET", f"{NAMESPACE}kv:"),
    ("SET", f"{NAMESPACE}kv:", "", "XX"),
    ("DEL", f"{NAMESPACE}kv:"),
    ("INCRBY", _WRITTEN, "no number"),
    ("ZADD", _INDEX, "XX", 0, ""),
    ("ZRANGEBYSCORE", _INDEX, 1, 0),
    ("ZREM", _INDEX, ""),
]

T = TypeVar("T")
_MAX_COPIED_BYTES = 128 << 20
_MAX_WAITING_STATES = 4


class StoredState(NamedTuple):
    key: Key
    blocks: list[NDArray[Any]]  # of KV, up to the one that it ends in
    tail: NDArray[Any]  # that one
    pieces: list[NDArray[Any]]  # of its floats


class KvStore:
    """`redis` must be its alone, so that a failed transfer of KV never turns off embeddings or claims."""

    def __init__(self, redis: RedisTier, budget_bytes: int, kv: NDArray[Any]) -> None:
        self._redis, self._budget_bytes, self._backlog = redis, budget_bytes, KvBacklog(kv)
        self._blocks_a_trip = max(1, min(_TRIP_BYTES, budget_bytes // 2) // kv[:, 0].nbytes)
        self._reader, self._writer = ThreadPoolExecutor(1, "kv-read"), ThreadPoolExecutor(1, "kv-write")
        self._unstored = 0  # blocks that had their turn in vain
        self._room_for_states = threading.Semaphore(_MAX_WAITING_STATES)
        redis.probe_soon()  # so that no request has to find out that it is down

    def counts(self) -> Counter[str]:
        """KV's faults, by the stats' dotted names. A failed transfer is an error, but no sign that Redis is down."""
        faults, late = self._redis.faults, self._backlog.dropped
        counts = {"errors": faults.total(), "refused": faults["refused"], "damaged": faults["damaged"]}
        counts |= {"kv_blocks_late": late, "kv_blocks_dropped": late + self._unstored}
        return Counter({f"redis.{name}": count for name, count in counts.items()})

    def fetch(self, keys: Sequence[Key]) -> Future[list[NDArray[Any]]]:
        """The blocks of a chain, as far as it is unbroken."""
        return self._reader.submit(self._read, keys)

    def publish(self, blocks: Sequence[tuple[Key, int]]) -> None:
        """The blocks are read later, and must not change without `vacate`."""
        self._backlog.add(blocks)
        for trip in self._trips([key for key, _ in blocks]):
            self._writer.submit(self._write_trip, trip)

    def fetch_state(self, wanted: dict[Key, int], chain: Sequence[Key], size_bytes: int) -> Future[StoredState | None]:
        """The first of these recurrent states that is here whole. Each needs so many blocks from the chain's start."""
        return self._reader.submit(self._read_state, wanted, chain, size_bytes)

    def publish_state(self, key: Key, tail: NDArray[Any], floats: NDArray[Any]) -> None:
        """Neither array may change any more. A state that would push out most of the budget is left out."""
        if 2 * floats.nbytes <= self._budget_bytes and self._room_for_states.acquire(blocking=False):
            self._writer.submit(self._write_state, key, tail, floats)
        else:
            self._backlog.dropped += self._redis.exists

    def vacate(self, blocks: Iterable[int]) -> None:
        """These blocks are about to be written to."""
        self._backlog.vacate(blocks)

    def flush(self) -> None:
        """Returns once all that was published is stored, or counted as dropped."""
        emptied = self._writer.submit(int)
        if wait([emptied], _FLUSH_TIMEOUT_S).not_done:
            self._backlog.drop_all()
        emptied.result()

    def _read(self, keys: Sequence[Key]) -> list[NDArray[Any]]:
        blocks = []
        for trip in self._trips(keys):
            found = self._redis.get(trip)
            blocks += [found[key].tensor for key in takewhile(found.__contains__, trip)]
            if len(found) < len(trip):
                break
        return blocks

    def _read_state(self, wanted: dict[Key, int], chain: Sequence[Key], size_bytes: int) -> StoredState | None:
        tails = self._redis.get(list(wanted))
        blocks = self._read(chain[: max((wanted[key] for key in tails), default=0)])
        for key in (key for key, count in wanted.items() if key in tails and count <= len(blocks)):
            keys = [piece_key(key, number) for number in range(-(-size_bytes // _TRIP_BYTES))]
            pieces = [entry.tensor for piece in keys for entry in self._redis.get([piece]).values()]
            if len(pieces) == len(keys):
                return StoredState(key, blocks[: wanted[key]], tails[key].tensor, pieces)
        return None

    def _write_state(self, key: Key, tail: NDArray[Any], floats: NDArray[Any]) -> None:
        """The value under its own key comes last, so that a reader who finds it is likely to find the rest."""
        count = _TRIP_BYTES // floats.itemsize
        starts = enumerate(range(0, len(floats), count))
        values = {piece_key(key, number): floats[start : start + count] for number, start in starts} | {key: tail}
        self._unstored += not (self._redis.up and all(self._write({name: it}) for name, it in values.items()))
        self._room_for_states.release()

    def _write_trip(self, keys: Sequence[Key]) -> None:
        if not self._redis.up:
            self._redis.probe_soon()
            self._unstored += self._backlog.discard(keys)
        elif blocks := self._backlog.take(keys):
            self._unstored += len(blocks) - self._write(blocks)

    def _write(self, blocks: dict[Key, NDArray[Any]]) -> int:
        """Returns how many Redis took."""
        values = {NAMESPACE + key: pack(key, Entry(block)) for key, block in blocks.items()}
        size_bytes = sum(map(len, values.values()))
        if size_bytes > self._budget_bytes:
            return 0
        [end] = self._redis.send([("INCRBY", _WRITTEN, size_bytes)])
        if isinstance(end, Exception):
            return 0
        [stale] = self._redis.send([("ZRANGEBYSCORE", _INDEX, "-inf", f"({end - self._budget_bytes}")])
        if isinstance(stale, Exception):
            return 0
        commands: list[Command] = [("DEL", name) for name in stale] + [("ZREM", _INDEX, name) for name in stale]
        offsets = accumulate(map(len, values.values()), initial=end - size_bytes)
        for (name, value), offset in zip(values.items(), offsets, strict=False):
            commands += [("ZADD", _INDEX, offset, name), ("SET", name, value, "EX", LIFETIME_S)]
        replies = zip(commands, self._redis.send(commands), strict=True)
        return sum(command[0] == "SET" and not isinstance(reply, Exception) for command, reply in replies)

    def _trips(self, items: Sequence[T]) -> Iterator[Sequence[T]]:
        return (items[start : start + self._blocks_a_trip] for start in range(0, len(items), self._blocks_a_trip))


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
