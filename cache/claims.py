"""Lets one worker encode a tile while the others take other tiles."""

import contextlib
import threading
from collections.abc import Iterator

from .redis_tier import RedisTier
from .schema.keys import NAMESPACE, Key

LIFETIME_MS = 3000  # what a dead holder costs the others
_MAX_RENEWALS = 180  # so that a holder that hangs lets go too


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
