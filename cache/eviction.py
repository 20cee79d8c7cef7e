"""Chooses what leaves a full cache folder.

Under LRU, a pass over more than the cache holds drops each entry just before the next pass needs it. So an entry is
tagged with the last run that used it. The earliest run's entries go first, and of one run's entries the newest. A run
thus takes all the room that earlier runs had, and then keeps its beginning for the next pass.
"""

import sqlite3
from collections.abc import Callable

from cachetools import FIFOCache

from .schema.keys import Key

INDEXES = (
    "CREATE INDEX IF NOT EXISTS Cache_run ON Cache (tag, rowid DESC)",
    "CREATE INDEX IF NOT EXISTS Cache_access_time ON Cache (access_time)",
)
_PAUSE_S = 60  # that ends a run in a process that lives on, such as a server
_REMEMBERED_KEYS = 20_000
_VICTIMS = 10  # at most, for one new entry
_FEWEST_SPARED, _MOST_SPARED = 20, 4096  # A photo takes up to 18 entries.

Sql = Callable[..., sqlite3.Cursor]


class Eviction:
    """The policy has no clock of its own, and works on the table that diskcache keeps."""

    def __init__(self) -> None:
        self._began_s = self._used_s = 0.0
        self._stored_s: FIFOCache[Key, float] = FIFOCache(_REMEMBERED_KEYS)

    def run(self, sql: Sql, now_s: float) -> float:
        """The current run's tag, which is when it began. Processes that work side by side share the latest."""
        if now_s - self._used_s > _PAUSE_S:
            self._began_s = now_s
        self._used_s = now_s
        [(latest_s,)] = sql("SELECT max(tag) FROM Cache WHERE tag < ''")  # Numbers sort before other programs' tags.
        return max(self._began_s, float(latest_s or 0))

    def note_hit(self, sql: Sql, key: Key, now_s: float) -> None:
        sql("UPDATE Cache SET tag = ?, access_time = ? WHERE key = ?", (self.run(sql, now_s), now_s, key))

    def note_stored(self, key: Key, now_s: float) -> float | None:
        """Returns when this process last stored the same entry."""
        earlier_s, self._stored_s[key] = self._stored_s.pop(key, None), now_s
        return earlier_s

    def victims(self, sql: Sql, count: int, earlier_s: float | None) -> list[Key]:
        """The entries that should make room for a new one, in order.

        If the new one was here before, what has lain unused ever since goes first, so that even a run that never
        pauses comes to hold what it now repeats. The newest tenth is spared, since requests in progress need it.
        """
        query = "SELECT key FROM Cache WHERE access_time < ? ORDER BY access_time LIMIT ?"
        unused = sql(query, (earlier_s, _VICTIMS)).fetchall() if earlier_s else []
        spared = min(max(count // 10, _FEWEST_SPARED), _MOST_SPARED, count - 1)
        query = """SELECT key FROM Cache INDEXED BY Cache_run
                   WHERE rowid <= (SELECT rowid FROM Cache ORDER BY rowid DESC LIMIT 1 OFFSET ?)
                   ORDER BY tag, rowid DESC LIMIT ?"""
        oldest = "SELECT key FROM Cache ORDER BY rowid LIMIT ?"  # for a cache so small that it can spare none
        return [key for (key,) in [*unused, *sql(query, (spared, _VICTIMS)), *sql(oldest, (_VICTIMS,))]]
