"""Which files were encoded before, and with what settings. It explains misses, and no answer depends on it.

Files share a fixed number of pages. That bounds the record in a store that never evicts, and in one that does, the
misses that push out embeddings keep the pages recently used. A head counts the rows that each page was ever given, so
a page that has overflowed or was evicted is known to have gaps. Writers take no lock: a race costs a row.
"""

import json
from typing import NamedTuple

from .disk import DiskTier
from .redis_tier import RedisTier
from .schema.entry import Entry
from .schema.keys import RECORD_HEAD, RECORD_PAGES, Key, record_page_key

ROWS_A_PAGE = 512


class Variant(NamedTuple):
    """One way to encode a file. `encoder` and `tiling` identify it, and the rest is what users call it."""

    encoder: str
    tiling: str
    model: str
    weights: str
    precision: str
    detail: str


class History(NamedTuple):
    bytes_since: dict[Variant, int]  # of all embeddings stored since the file was encoded in that way
    has_gaps: bool


class RecordTiers:
    """Small texts, written to every tier. Tiers outlive each other, so a reader gets what each of them has."""

    def __init__(self, redis: RedisTier, disk: DiskTier | None) -> None:
        self._redis, self._disk = redis, disk
        self._memory: dict[Key, Entry] = {}

    def get(self, *keys: Key) -> list[list[str]]:
        """For each key its distinct texts, the nearest tier's first."""
        shared = self._redis.get(keys)
        copies = ((self._memory.get(key), shared.get(key), self._disk.get(key) if self._disk else None) for key in keys)
        return [list(dict.fromkeys(entry.text for entry in entries if entry)) for entries in copies]

    def put(self, values: dict[Key, object]) -> None:
        entries = {key: Entry.of_text(json.dumps(value, separators=(",", ":"))) for key, value in values.items()}
        self._memory |= entries
        self._redis.put(entries)
        if self._disk:
            for key, entry in entries.items():
                self._disk.put(key, entry)


class _Page(NamedTuple):
    number: int
    rows: dict[tuple[str, Variant], int]  # by file id: what `stored_bytes` was when the row was written
    stored_bytes: int  # of all embeddings so far, which makes it the record's clock
    rows_given: list[int]  # for each page


class Record:
    """Files go by `keys.file_id`, which covers the salt."""

    def __init__(self, tiers: RecordTiers) -> None:
        self._tiers = tiers

    def history(self, file_id: str) -> History:
        page = self._read(file_id)
        since = {variant: page.stored_bytes - at for (file, variant), at in page.rows.items() if file == file_id}
        return History(since, has_gaps=page.rows_given[page.number] > len(page.rows))

    def add(self, file_id: str, variant: Variant, size_bytes: int) -> None:
        number, rows, stored_bytes, rows_given = self._read(file_id)
        rows_given[number] = max(rows_given[number], len(rows)) + ((file_id, variant) not in rows)
        rows[file_id, variant] = stored_bytes
        by_variant: dict[Variant, dict[str, int]] = {}
        for file, kept in sorted(rows, key=rows.__getitem__)[-ROWS_A_PAGE:]:
            by_variant.setdefault(kept, {})[file] = rows[file, kept]
        head = stored_bytes + size_bytes, rows_given
        # The page is written before the head and read after it, so that a row on its way does not look like a gap.
        self._tiers.put({record_page_key(number): list(by_variant.items()), RECORD_HEAD: head})

    def _read(self, file_id: str) -> _Page:
        number = int(file_id, 16) % RECORD_PAGES
        heads, pages = self._tiers.get(RECORD_HEAD, record_page_key(number))
        stored_bytes, rows_given = 0, [0] * RECORD_PAGES
        for its_bytes, its_rows in map(json.loads, heads):
            stored_bytes, rows_given = max(stored_bytes, its_bytes), list(map(max, rows_given, its_rows))
        rows: dict[tuple[str, Variant], int] = {}
        for fields, files in (group for page in pages for group in json.loads(page)):
            variant = Variant(*fields)
            rows |= {(file, variant): max(at, rows.get((file, variant), 0)) for file, at in files.items()}
        return _Page(number, rows, max([stored_bytes, *rows.values()]), rows_given)
