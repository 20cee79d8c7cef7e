"""Which pages of a document are wanted."""

import operator
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from ..configs.errors import SetupError

_RANGE = re.compile(r"(?P<first>\d{1,18})?\s*(?:(?P<dash>[-\u2010-\u2015\u2212])\s*(?P<last>\d{1,18})?)?")
_EXAMPLE = "give all, or pages such as 1-3,7,10-"


@dataclass(frozen=True)
class PageRanges:
    ranges: tuple[tuple[int, int], ...]  # first and last page of each, sorted; they may overlap

    @classmethod
    def parse(cls, text: str) -> Self:
        """Reads `all`, or a text such as `1-3,7,10-`."""
        if text.strip().lower() == "all":
            return cls(((1, sys.maxsize),))
        if not (parts := [part.strip() for part in text.split(",") if part.strip()]):
            raise SetupError(f"pages: none is named: {_EXAMPLE}")
        return cls(tuple(sorted(map(_first_and_last, parts))))

    @classmethod
    def of(cls, pages: str | Iterable[int]) -> Self:
        if isinstance(pages, str):
            return cls.parse(pages)
        if isinstance(pages, range) and pages and pages.step == 1:
            return cls.parse(f"{_page_number(pages.start)}-{min(pages[-1], 10**17)}")
        if not isinstance(pages, Iterable):
            raise SetupError(f'pages is {pages!r}: give "all", a text such as "1-3,7", or a list of numbers')
        return cls.parse(",".join(str(_page_number(page)) for page in pages))

    def within(self, count: int) -> Iterator[int]:
        """The wanted pages that a document of `count` pages has, each once and in the document's order."""
        given = 0
        for first, last in self.ranges:
            yield from range(max(first, given + 1), min(last, count) + 1)
            given = max(given, last)


def _first_and_last(part: str) -> tuple[int, int]:
    found = _RANGE.fullmatch(part)
    if not found or not found["first"]:  # Some would mean `-3` as the first three, and some as the last three.
        raise SetupError(f"pages: {part[:40]!r} is no page or range: {_EXAMPLE}")
    first = _page_number(int(found["first"]))
    last = int(found["last"] or sys.maxsize) if found["dash"] else first
    if last < first:
        raise SetupError(f"pages: {part[:40]!r} ends before it begins")
    return first, last


def _page_number(given: int) -> int:
    if isinstance(given, bool) or not hasattr(given, "__index__") or given < 1:
        raise SetupError(f"pages: {given!r} is no page: they are whole numbers, and the first is 1")
    return operator.index(given)
