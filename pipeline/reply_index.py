"""Where a journal's replies lie, which requests the current round has, and which reply each of those has got.

Ids and fingerprints are indexed by their hashes. A collision only brings up one more reply, which is then turned down.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

from ..storage.scratch import scratch_database
from .replies import Fate
from .requests import IndexedRequests
from .responses import Json
from .saved_answers import fingerprint_key

_MOST_CANDIDATES = 32  # An id has one answer for each detail, precision and version of its picture that was asked.

_SCHEMA = """
    CREATE TABLE replies (  -- Of two replies, the newer has the higher place. `reply_id` is null for a failure.
        place INTEGER PRIMARY KEY, file INTEGER, offset INTEGER, length INTEGER,
        id INTEGER, reply_id INTEGER, fingerprint INTEGER, content INTEGER);
    CREATE TABLE plan (number INTEGER PRIMARY KEY, id INTEGER, family INTEGER, branch INTEGER, page INTEGER);
    CREATE TABLE new (id INTEGER PRIMARY KEY);  -- The planned ids that have no answer.
    CREATE TABLE orphans (  -- Answers whose ids are not in the plan, by each of their fingerprints.
        fingerprint INTEGER, reply_id INTEGER, place INTEGER, PRIMARY KEY (fingerprint, reply_id)) WITHOUT ROWID;
    CREATE TABLE adopted (reply_id INTEGER PRIMARY KEY);
    CREATE TABLE settled (number INTEGER PRIMARY KEY, place INTEGER, fate TEXT, round INTEGER);
"""
# With ORDER BY, each side is sorted once and the two are merged, which is far quicker than a lookup for each id.
_COMPARE_IDS = """
    INSERT INTO new SELECT id FROM plan EXCEPT SELECT id FROM replies WHERE reply_id ORDER BY 1;
    WITH unplanned AS MATERIALIZED (
        SELECT * FROM replies WHERE reply_id AND id IN (SELECT id FROM replies EXCEPT SELECT id FROM plan ORDER BY 1))
    REPLACE INTO orphans SELECT fingerprint, reply_id, place FROM unplanned
               UNION ALL SELECT content, reply_id, place FROM unplanned
"""
_BY_PREFIX = "min(number) OVER (PARTITION BY family), page, min(number) OVER (PARTITION BY family, branch), number"
_INSERT = "INSERT INTO replies VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)"
_SETTLED_REPLIES = "settled LEFT JOIN replies USING (place)"  # An unasked request has none, and a location of nulls.

Location = tuple[int, int, int]  # which of the journal's files, and the offset and length there


class ReplyIndex:
    """`saved`, `orphans` and `adopt` are for any thread, and the rest for one."""

    def __init__(self, replies: Iterable[tuple[Location, Json]]) -> None:
        self._database, self._lock = scratch_database(_SCHEMA), threading.RLock()
        self._database.executemany(_INSERT, map(_entry, replies))
        self._database.execute("CREATE INDEX by_id ON replies (id, reply_id)")
        self._round, self._has_orphans = 0, False
        self.last_earlier = self._last_place()  # Replies up to this place are from before the current round.

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def add(self, location: Location, reply: Json) -> int:
        with self._lock:
            return self._database.execute(_INSERT, _entry((location, reply))).lastrowid or 0

    def plan(self, requests: IndexedRequests) -> tuple[int, int]:
        """Begins a round. Returns how many requests it has, and how many of them have an answer under their id."""
        self._round, self.last_earlier = self._round + 1, self._last_place()
        self._database.executescript("DELETE FROM plan; DELETE FROM new; DELETE FROM orphans; DELETE FROM adopted")
        entries = ((number, hash(id_), *shared) for number, id_, shared in requests.index())
        self._database.executemany("INSERT INTO plan VALUES (?, ?, ?, ?, ?)", entries)
        self._database.executescript(_COMPARE_IDS)
        self._has_orphans = bool(self._query("SELECT 1 FROM orphans LIMIT 1"))
        [(total, saved)] = self._query("SELECT count(*), total(id NOT IN new) FROM plan")
        return total, int(saved)

    def planned(self, is_saved: bool) -> Iterator[int]:
        """The numbers of the round's requests, each followed by those that share its picture."""
        query = f"SELECT number FROM plan WHERE (id NOT IN new) = ? ORDER BY {_BY_PREFIX}"
        yield from (number for (number,) in self._database.execute(query, (is_saved,)))

    def has_answer(self, number: int) -> bool:
        """Whether there was one under its id when the round began."""
        return bool(self._query("SELECT 1 FROM plan WHERE number = ? AND id NOT IN new", number))

    def numbers(self) -> Iterator[int]:
        yield from (number for (number,) in self._database.execute("SELECT number FROM plan ORDER BY number"))

    def saved(self, custom_id: str | None) -> list[tuple[int, Location]]:
        """The places of the earlier replies under this id, the newest first."""
        if not (custom_id and self.last_earlier):
            return []
        query = "SELECT place, file, offset, length FROM replies WHERE id = ? AND place <= ? ORDER BY 1 DESC LIMIT ?"
        return [(it[0], it[1:]) for it in self._query(query, hash(custom_id), self.last_earlier, _MOST_CANDIDATES)]

    def orphans(self, key: int) -> list[tuple[int, Location]]:
        """The places of the answers with this `fingerprint_key` that no request of the round has a claim to."""
        if not self._has_orphans:
            return []
        query = """SELECT place, file, offset, length FROM orphans JOIN replies USING (place, reply_id)
                   WHERE orphans.fingerprint = ? AND reply_id NOT IN adopted LIMIT ?"""
        return [(it[0], it[1:]) for it in self._query(query, key, _MOST_CANDIDATES)]

    def orphan_keys(self) -> Iterator[int]:
        yield from (key for (key,) in self._database.execute("SELECT DISTINCT fingerprint FROM orphans ORDER BY 1"))

    def adopt(self, reply: Json) -> bool:
        return bool(self._query("INSERT OR IGNORE INTO adopted VALUES (?) RETURNING 1", hash(reply["id"])))

    def settle(self, number: int, place: int | None, fate: Fate) -> None:
        self._query("REPLACE INTO settled VALUES (?, ?, ?, ?)", number, place, fate, self._round)

    def settled_in_round(self, number: int) -> Location | None:
        query = f"SELECT file, offset, length FROM {_SETTLED_REPLIES} WHERE number = ? AND round = ?"
        return next(iter(self._query(query, number, self._round)), None)

    def settled(self) -> Iterator[tuple[int, Location]]:
        """Each request's reply of the latest round that gave it one, by ascending number."""
        query = f"SELECT number, file, offset, length FROM {_SETTLED_REPLIES} ORDER BY number"
        return ((it[0], it[1:]) for it in self._database.execute(query))

    def fates(self) -> dict[Fate, int]:
        return dict(self._query("SELECT fate, count(*) FROM settled GROUP BY fate"))

    def displaced(self, aside: int) -> Iterator[Location]:
        """The answers that are no request's reply, and are not in the file `aside` yet."""
        query = f"""SELECT file, offset, length, max(place) FROM replies WHERE reply_id
                    AND reply_id NOT IN (SELECT reply_id FROM {_SETTLED_REPLIES} WHERE reply_id)
                    AND reply_id NOT IN (SELECT reply_id FROM replies WHERE file = ? AND reply_id)
                    GROUP BY reply_id ORDER BY 4"""
        return (it[:3] for it in self._database.execute(query, (aside,)))

    def current(self, file: int) -> Iterator[Location] | None:
        """A file's replies without the copies that newer ones have replaced. None if that is all that it holds."""
        query = """SELECT file, offset, length, max(place) FROM replies WHERE file = ?1 AND id IS NOT NULL
                   GROUP BY id, reply_id"""
        [(surplus,)] = self._query(
            f"SELECT count(*) - (SELECT count(*) FROM ({query})) FROM replies WHERE file = ?1", file
        )
        return (it[:3] for it in self._database.execute(f"{query} ORDER BY 4", (file,))) if surplus else None

    def _last_place(self) -> int:
        return int(self._query("SELECT coalesce(max(place), 0) FROM replies")[0][0])

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(query, values).fetchall()


def _entry(located: tuple[Location, Json]) -> tuple[int | None, ...]:
    """A failure to read the media says nothing lasting, so it is not found by its id."""
    location, reply = located
    id_ = hash(reply["custom_id"]) if reply["custom_id"] and "media_unread" not in reply else None
    reply_id = hash(reply["id"]) if reply["response"]["status_code"] == 200 else None
    keys = fingerprint_key(reply["fingerprint"]), fingerprint_key(reply.get("content_fingerprint"))
    return *location, id_, reply_id, *keys
