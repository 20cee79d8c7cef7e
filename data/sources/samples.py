"""A seeded random sample of a job's rows."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator

from blake3 import blake3

from ..rows import Row, RowStore
from .documents import by_document


def sample_of(rows: RowStore, count: int, whole_documents: bool) -> tuple[RowStore, int]:
    """The sample in the rows' order, and how many it was drawn from.

    A draw follows from the row's id. So a larger sample holds a smaller one, and rows that are added disturb it little.
    """

    def units() -> Iterable[list[Row]]:
        return by_document(rows) if whole_documents else ([row] for row in rows)

    def draws() -> Iterator[tuple[bytes, int]]:
        for place, [row, *_] in enumerate(units()):
            uses[key := hash(row.id)] += 1
            yield blake3(f"sample {uses[key]} {row.id}".encode(errors="backslashreplace")).digest(8), place

    uses = Counter[int]()  # Several rows of a manifest may name one picture.
    chosen = {place for _, place in heapq.nsmallest(count, draws())}
    return RowStore(row for place, unit in enumerate(units()) if place in chosen for row in unit), uses.total()
