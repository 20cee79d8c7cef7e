"""What a document's file is called within the output folder."""

import posixpath
from collections.abc import Sequence
from itertools import groupby
from pathlib import PurePosixPath

from ...cache.schema.keys import digest
from ...media.page_ranges import PageRanges
from ..rows import Row, printable

_MAX_PART_BYTES = 200  # A file system takes 255, which must hold a mark, the pages and an ending too.
_MAX_RANGES_BYTES = 28
_NO_NAMES = ("", ".", "..")


class FileNames:
    """A name keeps its own ending, so `a.pdf` and `a.tif` never meet, whichever of them a run has."""

    def __init__(self, sources: Sequence[str], ending: str, wanted: PageRanges | None = None) -> None:
        """The names of several sources' documents begin with their source. What all those share is left out."""
        self._ending, self._wanted, self._taken = ending, wanted, set[str]()
        self._named = {posixpath.basename(printable(source)) for source in sources}
        folders = ["/".join(_parts(source)[:-1]) for source in sources]
        self._shared = _parts(posixpath.commonpath(folders)) if len(set(sources)) > 1 else []

    def take(self, document: str, rows: Sequence[Row] = ()) -> PurePosixPath:
        """Relative, and without `..`. A name that had to be bent, or that is taken, gets a mark of its own."""
        file, _, member = document.partition("#member=")
        parts = _parts(file)
        parts = parts[len(self._shared) :] if parts[: len(self._shared)] == self._shared else parts
        parts += _parts(member)
        name = "/".join(_fit(part) for part in parts)
        pages = self._pages_mark(rows)
        if (
            name + pages in self._taken
            or name != "/".join(parts)
            or ".." in member.split("/")
            or member.startswith("/")
        ):
            name += f"~{digest(document)[:8]}"
        self._taken.add(name + pages)
        return PurePosixPath(f"{name}{pages}.{self._ending}")

    def _pages_mark(self, rows: Sequence[Row]) -> str:
        """Some of a document's pages are named apart, so that their file never replaces that of the whole."""
        numbers = sorted(row.page for row in rows if row.page)
        # If the next page is wanted too and is not there, the document has ended.
        beyond = len(numbers) + 1
        is_whole = not self._wanted or len(list(self._wanted.within(beyond))) == beyond
        if not numbers or (is_whole and not any(posixpath.basename(row.name) in self._named for row in rows)):
            return ""
        runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda it: it[1] - it[0]))
        ranges = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
        return f".pages-{ranges if len(ranges) <= _MAX_RANGES_BYTES else digest(ranges)[:8]}"


def _parts(name: str) -> list[str]:
    return [part for part in name.replace("://", "/", 1).split("/") if part not in _NO_NAMES]


def _fit(part: str) -> str:
    plain = "".join(character if character.isprintable() else "_" for character in part)
    return plain.encode()[:_MAX_PART_BYTES].decode(errors="ignore")
