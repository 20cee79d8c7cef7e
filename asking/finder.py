"""Finds the pictures, videos, documents and manifests that a source stands for, by their names."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

import bracex

from ..configs.errors import SetupError
from ..media import buckets
from ..media.addresses import ARCHIVE_ENDINGS, is_bucket
from .endings import MANIFEST_ENDINGS, PACKED_ENDINGS
from .folder import Walk, is_hidden
from .items import Item
from .references import Reference, ending_of

_WILDCARD = re.compile(r"[*?\[]")
_MAX_EXPANSIONS = 100_000


class Finder:
    """Iterate once. A document is one item here, whatever its pages."""

    def __init__(self, source: str, whole_names: bool, encoding: str | None = None) -> None:
        self._source, self._whole_names, self._walk = source, whole_names, Walk(encoding)
        self._root = ""  # of a bucket: what stands before the first brace, from which names then begin
        self.manifests: dict[str, list[str]] = {}  # that the source names, each with its files

    def __iter__(self) -> Iterator[Item]:
        is_empty = True
        for item in (self._in_bucket if is_bucket(self._source) else self._on_disk)(self._source):
            is_empty = False
            yield item
        if is_empty and (parts := self._walk.parquet_parts()):
            self.manifests[self._source.removesuffix("/")] = parts
            return
        self._walk.report()
        if is_empty and not self.manifests:
            raise self._walk.nothing_in(self._source)

    def _on_disk(self, source: str) -> Iterator[Item]:
        reference = Reference.parse(source, Path())
        path = Path(reference.file)
        if os.path.isfile(path):  # noqa: PTH113  (Path's raises on a long name)
            yield from self._named(reference, str(path) if self._whole_names else path.name, path.absolute().as_uri())
        elif not os.path.lexists(path) and (names := self._expansions(source)):
            self._whole_names = True  # as if a shell had expanded the braces
            yield from chain.from_iterable(map(self._on_disk, names))
        elif not os.path.exists(path):  # noqa: PTH110
            raise SetupError(f"there is no folder or file {path}")
        elif reference.file == source:
            yield from self._walk.folder(path, path if self._whole_names else Path())
        else:
            raise SetupError(f"{path} is not a file, so it has no members or pages")

    def _in_bucket(self, source: str) -> Iterator[Item]:
        reference = Reference.parse(source)
        for candidate in dict.fromkeys([Reference(source), reference]):
            if buckets.is_object(url := candidate.file):
                return self._named(candidate, self._name(url, _prefix_before(url, len(url))), url)
        prefix = source.removesuffix("/") + "/"
        urls = buckets.list_objects(prefix)
        if first := list(islice(urls, 1)):
            return self._under(prefix, chain(first, urls))
        if names := self._expansions(source):
            self._root = _prefix_before(source, source.index("{"))
            return chain.from_iterable(map(self._in_bucket, names))
        if wildcard := _WILDCARD.search(source, prefix.index("/", len("s3://"))):
            return self._matching(source, _prefix_before(source, wildcard.start()))
        raise SetupError(f"there is no object or prefix {reference.file}")

    def _expansions(self, source: str) -> list[str]:
        """Braces are expanded once, and only where nothing is really so named."""
        return expand_braces(source) if source == self._source and expand_braces(source) != [source] else []

    def _named(self, reference: Reference, name: str, url: str) -> Iterator[Item]:
        """A file or object that the user has named, and not only one that was met."""
        is_whole = reference == Reference(reference.file)
        if is_whole and reference.ending in MANIFEST_ENDINGS:
            self.manifests[reference.file] = [reference.file]
        elif is_whole and reference.ending in ARCHIVE_ENDINGS:
            yield from self._walk.archive(name, url)
        elif reference.ending == ".numbers":
            raise SetupError(f"{reference.file} is a workbook of Apple's Numbers: export it to Excel or CSV")
        elif reference.file.lower().endswith(PACKED_ENDINGS):
            raise SetupError(f"{reference.file} is compressed, and cannot be read in place: decompress it")
        else:
            yield self._walk.item(reference, name, url)

    def _under(self, prefix: str, urls: Iterator[str]) -> Iterator[Item]:
        for url in urls:
            if not is_hidden(url[len(prefix) :]):
                yield from self._walk.file(self._name(url, prefix), url, url)

    def _matching(self, source: str, prefix: str) -> Iterator[Item]:
        """As in a shell, a wildcard matches no slash, and a manifest that it matches counts as named."""
        patterns, matches = source[len(prefix) :].removesuffix("/").split("/"), 0
        for url in buckets.list_objects(prefix):
            parts = (key := url[len(prefix) :]).split("/")
            is_in_folder = len(parts) > len(patterns)
            is_deep_enough = is_in_folder or (len(parts) == len(patterns) and not source.endswith("/"))
            if is_deep_enough and all(map(fnmatchcase, parts, patterns)) and not is_hidden(key):
                matches += 1
                is_caption = ending_of(url) == ".txt" != ending_of(source)
                if ending_of(url) in MANIFEST_ENDINGS and not (is_in_folder or is_caption):
                    self.manifests[url] = [url]
                else:
                    yield from self._walk.file(self._name(url, prefix), url, url)
        if not matches:
            raise SetupError(f"no object matches {source}")

    def _name(self, url: str, prefix: str) -> str:
        return url if self._whole_names else url[len(self._root or prefix) :]


def expand_braces(source: str) -> list[str]:
    """`{000..002}` and `{train,test}`, as a shell and WebDataset read them."""
    try:
        return bracex.expand(source, keep_escapes=True, limit=_MAX_EXPANSIONS)
    except (bracex.ExpansionLimitException, RecursionError, ValueError):
        raise SetupError(f"the braces in {source[:200]} give more than {_MAX_EXPANSIONS:,} names") from None


def _prefix_before(url: str, place: int) -> str:
    return url[: url.rindex("/", 0, place) + 1]
