"""Finds the pictures, videos, documents and manifests that a path or a bucket's URL stands for, by their names."""

import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain, islice
from pathlib import Path

import bracex

from ...configs.errors import SetupError
from ...storage import buckets
from ...storage.addresses import ARCHIVE_ENDINGS, is_under
from ...storage.reader import MediaPolicy, media_name
from ..rows import Row
from .folder import Walk, is_hidden
from .protocol import Listing, TablePlace
from .references import PACKED_ENDINGS, Reference, ending_of
from .table_formats import MANIFEST_ENDINGS

_WILDCARD = re.compile(r"[*?\[]")
_MAX_EXPANSIONS = 100_000
_OBJECTS_A_CALL = 20_000


class _NamedSource(ABC):
    def __init__(self, source: str, listing: Listing) -> None:
        self._source, self._whole_names, self._access = source, listing.whole_names, listing.access
        self._walk = Walk(listing.encoding, listing.access)
        self.base: Path | str = Path.cwd()
        self.tables: list[TablePlace] = []

    def __iter__(self) -> Iterator[Row]:
        rows = self._find(self._source)
        first = list(islice(rows, 1))
        if not first and (parts := self._walk.parquet_parts()):
            self.tables.append(TablePlace(self._source.removesuffix("/"), parts))
            return
        yield from chain(first, rows)
        self._walk.report()
        if not first and not self.tables:
            raise self._walk.nothing_in(self._source)

    @abstractmethod
    def _find(self, source: str) -> Iterator[Row]: ...

    def _expansions(self, source: str) -> list[str]:
        """Braces are expanded once, and only where nothing is really so named."""
        return expand_braces(source) if source == self._source and expand_braces(source) != [source] else []

    def _named(self, reference: Reference, name: str, url: str) -> Iterator[Row]:
        """A file or object that the user has named, and not only one that was met."""
        is_whole = reference == Reference(reference.file)
        if is_whole and reference.ending in MANIFEST_ENDINGS:
            self.tables.append(TablePlace(reference.file, [reference.file]))
        elif is_whole and reference.ending in ARCHIVE_ENDINGS:
            yield from self._walk.archive(name, url)
        elif reference.ending == ".numbers":
            raise SetupError(f"{reference.file} is a workbook of Apple's Numbers: export it to Excel or CSV")
        elif reference.file.lower().endswith(PACKED_ENDINGS):
            raise SetupError(f"{reference.file} is compressed, and cannot be read in place: decompress it")
        else:
            yield self._walk.row(reference, name, url)


class DiskSource(_NamedSource):
    def _find(self, source: str) -> Iterator[Row]:
        reference = Reference.parse(source, Path())
        path = Path(reference.file)
        if os.path.isfile(path):  # noqa: PTH113  (Path's raises on a long name)
            self.base = self.base if self._whole_names else path.absolute().parent
            yield from self._named(reference, str(path) if self._whole_names else path.name, path.absolute().as_uri())
        elif not os.path.lexists(path) and (names := self._expansions(source)):
            self._whole_names = True  # as if a shell had expanded the braces
            yield from chain.from_iterable(map(self._find, names))
        elif not os.path.exists(path):  # noqa: PTH110
            raise SetupError(f"there is no folder or file {path}")
        elif reference.file == source:
            self.base = self.base if self._whole_names else path.absolute()
            yield from self._walk.folder(path, path if self._whole_names else Path())
        else:
            raise SetupError(f"{path} is not a file, so it has no members, pages or segments")


class BucketSource(_NamedSource):
    _root = ""  # what stands before the first brace, from which names then begin

    def _find(self, source: str) -> Iterator[Row]:
        reference = Reference.parse(source)
        check_sources([source], self._access.policy)
        for candidate in dict.fromkeys([Reference(source), reference]):
            if buckets.is_object(url := candidate.file):
                return self._named(candidate, self._name(url, _prefix_before(url, len(url))), url)
        prefix = source.removesuffix("/") + "/"
        urls = self._objects(prefix)
        if first := list(islice(urls, 1)):
            return self._under(prefix, chain(first, urls))
        if names := self._expansions(source):
            self._root = _prefix_before(source, source.index("{"))
            return chain.from_iterable(map(self._find, self._walk.ahead(names)))
        if wildcard := _WILDCARD.search(source, prefix.index("/", len("s3://"))):
            return self._matching(source, _prefix_before(source, wildcard.start()))
        raise SetupError(f"there is no object or prefix {reference.file}")

    def _objects(self, prefix: str) -> Iterator[str]:
        page: list[str] = []
        while not page or len(page) == _OBJECTS_A_CALL:
            if not (page := self._access.call(prefix, partial(_list_some, prefix, page[-1] if page else None))):
                return
            yield from page

    def _under(self, prefix: str, urls: Iterator[str]) -> Iterator[Row]:
        for url in self._walk.ahead(url for url in urls if not is_hidden(url[len(prefix) :])):
            yield from self._walk.file(self._name(url, prefix), url, url)

    def _matching(self, source: str, prefix: str) -> Iterator[Row]:
        """As in a shell, a wildcard matches no slash, and a manifest that it matches counts as named."""
        patterns, matches = source[len(prefix) :].removesuffix("/").split("/"), 0

        def fits(url: str) -> bool:
            parts = (key := url[len(prefix) :]).split("/")
            is_deep_enough = len(parts) > len(patterns) or (len(parts) == len(patterns) and not source.endswith("/"))
            return is_deep_enough and all(map(fnmatchcase, parts, patterns)) and not is_hidden(key)

        for url in self._walk.ahead(filter(fits, self._objects(prefix))):
            matches += 1
            is_in_folder = url[len(prefix) :].count("/") >= len(patterns)
            is_caption = ending_of(url) == ".txt" != ending_of(source)
            if ending_of(url) in MANIFEST_ENDINGS and not (is_in_folder or is_caption):
                self.tables.append(TablePlace(url, [url]))
            else:
                yield from self._walk.file(self._name(url, prefix), url, url)
        if not matches:
            raise SetupError(f"no object matches {source}")

    def _name(self, url: str, prefix: str) -> str:
        if self._whole_names:
            return url
        self.base = self._root or prefix
        return url[len(self._root or prefix) :]


def check_sources(sources: Iterable[str], policy: MediaPolicy) -> None:
    """Of a job that a server runs."""
    for source in sources if policy.prefixes is not None else ():
        with contextlib.suppress(ValueError):
            if any(is_under(source, prefix) for prefix in policy.prefixes or ()):
                continue
        raise SetupError(f"cannot read {media_name(source)}: the server's setting media_prefixes does not allow it")


def _list_some(prefix: str, after_url: str | None) -> list[str]:
    return list(islice(buckets.list_objects(prefix, after_url), _OBJECTS_A_CALL))


def expand_braces(source: str) -> list[str]:
    """`{000..002}` and `{train,test}`, as a shell and WebDataset read them."""
    try:
        return bracex.expand(source, keep_escapes=True, limit=_MAX_EXPANSIONS)
    except (bracex.ExpansionLimitException, RecursionError, ValueError):
        raise SetupError(f"the braces in {source[:200]} give more than {_MAX_EXPANSIONS:,} names") from None


def _prefix_before(url: str, place: int) -> str:
    return url[: url.rindex("/", 0, place) + 1]
