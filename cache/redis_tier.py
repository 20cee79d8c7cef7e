"""The tier that workers share. Whatever goes wrong with Redis is a counted miss, never an error."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from .schema.entry import Entry, pack, unpack
from .schema.keys import NAMESPACE, Key

if TYPE_CHECKING:
    from redis import Redis, RedisCluster

_PROBE_INTERVAL_S = 1.0
_WRONG_VALUE = re.compile("(Invalid argument: )?(WRONGTYPE|value is not an integer)")  # Kvrocks adds the first part

Fault = Literal["unreachable", "refused", "damaged"]
Command = tuple[str | bytes | int, ...]
# Sends single-key commands in one round trip. The reply to a refused command is its exception.
Transport = Callable[[Sequence[Command]], list[Any]]


def pipelined(client: "Redis | RedisCluster", commands: Sequence[Command]) -> list[Any]:
    """With its client bound, a `Transport`."""
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return pipeline.execute(raise_on_error=False)


class RedisTier:
    exists = True  # A pool that has no Redis has a tier all the same, which is never up.

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._probing = threading.Lock()
        self._next_probe_s = 0.0
        self.up = True
        self.faults: Counter[Fault] = Counter(dict.fromkeys(get_args(Fault), 0))

    @property
    def errors(self) -> int:
        return self.faults.total()

    @property
    def is_kvrocks(self) -> bool:
        """Only a `Link` can lead to one, and it knows once it has connected."""
        return getattr(self._transport, "is_kvrocks", False)

    def get(self, keys: Sequence[Key]) -> dict[Key, Entry]:
        found = {}
        for key, value in zip(keys, self.send([("GET", NAMESPACE + key) for key in keys]), strict=True):
            if isinstance(value, bytes) and (entry := unpack(key, value)):
                found[key] = entry
            elif isinstance(value, bytes):
                self.faults["damaged"] += 1
        return found

    def put(self, entries: Mapping[Key, Entry], lifetime_s: int = 0) -> None:
        expiry = ("EX", lifetime_s) if lifetime_s else ()
        self.send([("SET", NAMESPACE + key, pack(key, entry), *expiry) for key, entry in entries.items()])

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """One reply a command: an exception where it failed. While Redis is down, this takes no time."""
        if not commands:
            return []
        if not self.up:
            self.probe_soon()
            return [ConnectionError("Redis is down")] * len(commands)
        from redis import RedisError, ResponseError  # slow to import, and a run without Redis never comes here

        try:
            replies = self._transport(commands)
        except RedisError as error:
            self.up = False
            self.faults["unreachable"] += 1
            return [error] * len(commands)
        for command, reply in zip(commands, replies, strict=True):
            if isinstance(reply, ResponseError) and _WRONG_VALUE.match(str(reply)):
                self.faults["damaged"] += 1
                self.send([("DEL", command[1])])  # or else it would stand in the way for good
            elif isinstance(reply, Exception):
                self.faults["refused"] += 1
        return replies

    def probe_soon(self) -> None:
        if time.monotonic() >= self._next_probe_s and self._probing.acquire(blocking=False):
            threading.Thread(target=self._probe, daemon=True).start()

    def _probe(self) -> None:
        from redis import RedisError

        try:
            self._transport([("EXISTS", NAMESPACE)])
            self.up = True
        except RedisError:
            self.up = False
            self._next_probe_s = time.monotonic() + _PROBE_INTERVAL_S
        finally:
            self._probing.release()
