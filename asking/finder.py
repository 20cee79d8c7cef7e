"""Finds the pictures, videos and documents that a source stands for, by their names."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path

from ..configs.errors import RequestError, SetupError
from ..media import archives, buckets
from ..media.addresses import ARCHIVE_ENDINGS, is_bucket, member_url
from .folder import MANIFEST_ENDINGS, SOURCE_ENDINGS, PassedOver, find_media, is_hidden, kind_by_name
from .items import Item
from .references import Reference, ending_of, printable

_WORKBOOKS = (".xlsx", ".xls", ".ods", ".numbers")
_PACKED_TARS = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
_WILDCARD = re.compile(r"[*?\[]")


class Finder:
    """Iterate once. A document is one item here, whatever its pages."""

    def __init__(self, source: str, whole_names: bool) -> None:
        self._source, self._whole_names = source, whole_names
        self._passed_over = PassedOver()
        self.manifests: list[str] = []  # that the source names

    def __iter__(self) -> Iterator[Item]:
        items = self._in_bucket() if is_bucket(self._source) else self._on_disk()
        is_empty = True
        for item in items:
            is_empty = False
            yield item
        self._passed_over.report()
        if is_empty and not self.manifests:
            raise self._passed_over.nothing_in(self._source)

    def _on_disk(self) -> Iterator[Item]:
        reference = Reference.parse(self._source, Path())
        path = Path(reference.file)
        if not os.path.lexists(path):
            raise SetupError(f"there is no folder or file {path}")
        if path.is_file():
            yield from self._named(reference, str(path) if self._whole_names else path.name, path.absolute().as_uri())
        elif reference.file == self._source:
            for file in find_media(path):
                yield Item.of(file.below(path) if self._whole_names else file)
        else:
            raise SetupError(f"{path} is not a file, so it has no members or pages")

    def _in_bucket(self) -> Iterator[Item]:
        source, reference = self._source, Reference.parse(self._source)
        for candidate in dict.fromkeys([Reference(source), reference]):
            if buckets.is_object(url := candidate.file):
                return self._named(candidate, url if self._whole_names else url.rpartition("/")[2], url)
        prefix = source.removesuffix("/") + "/"
        urls = buckets.list_objects(prefix)
        if first := list(islice(urls, 1)):
            return self._under(prefix, chain(first, urls))
        if wildcard := _WILDCARD.search(source, prefix.index("/", len("s3://"))):
            return self._matching(source[: source.rindex("/", 0, wildcard.start()) + 1])
        raise SetupError(f"there is no object or prefix {reference.file}")

    def _named(self, reference: Reference, name: str, url: str) -> Iterator[Item]:
        """A file or object that the user has named, and not only one that was met."""
        is_whole = reference == Reference(reference.file)
        if is_whole and reference.ending in MANIFEST_ENDINGS:
            self.manifests.append(reference.file)
        elif is_whole and reference.ending in ARCHIVE_ENDINGS:
            yield from self._members(name, url)
        elif reference.ending in _WORKBOOKS:
            raise SetupError(f'{reference.file} is a workbook: save its sheet as "CSV UTF-8"')
        elif reference.file.lower().endswith(_PACKED_TARS):
            raise SetupError(f"{reference.file} is compressed, and cannot be read in place: decompress it to a .tar")
        else:
            yield _item(reference, name, url)

    def _under(self, prefix: str, urls: Iterator[str]) -> Iterator[Item]:
        """Its loose media. If there are none, it is a prefix of shards, and stands for their members."""
        has_loose_media = False
        with tempfile.TemporaryFile("w+") as shards:
            for url in urls:
                if is_hidden(url[len(prefix) :]):
                    continue
                if ending_of(url) in ARCHIVE_ENDINGS:
                    print(json.dumps(url), file=shards)
                elif self._passed_over.takes(url):
                    has_loose_media = True
                    yield _item(Reference(url), self._name(url, prefix), url)
            shards.seek(0)
            for url in map(json.loads, shards):
                if has_loose_media:
                    self._passed_over.add(url)
                else:
                    yield from self._members(self._name(url, prefix), url)

    def _matching(self, prefix: str) -> Iterator[Item]:
        """As in a shell, a wildcard matches no slash, and what it matches counts as named."""
        patterns, matches = self._source[len(prefix) :].removesuffix("/").split("/"), 0
        for url in buckets.list_objects(prefix):
            parts = (key := url[len(prefix) :]).split("/")
            is_in_folder = len(parts) > len(patterns)
            is_deep_enough = is_in_folder or (len(parts) == len(patterns) and not self._source.endswith("/"))
            if is_deep_enough and all(map(fnmatchcase, parts, patterns)) and not is_hidden(key):
                matches += 1
                named_only = () if is_in_folder else ARCHIVE_ENDINGS + MANIFEST_ENDINGS
                if self._passed_over.takes(url, SOURCE_ENDINGS + named_only):
                    yield from self._named(Reference(url), self._name(url, prefix), url)
        if not matches:
            raise SetupError(f"no object matches {self._source}")

    def _members(self, name: str, url: str) -> Iterator[Item]:
        try:
            for member in archives.member_names(url):
                if not is_hidden(member) and self._passed_over.takes(member):
                    yield _item(Reference(url, member), name, url)
        except RequestError as error:
            if is_bucket(url):
                buckets.stat(url)  # Credentials that have lapsed are no fault of this archive, and end the run.
            yield replace(Item.failed(printable(name), url, error), url=member_url(url, ""))  # Its request fails alike.

    def _name(self, url: str, prefix: str) -> str:
        return url if self._whole_names else url[len(prefix) :]


def _item(reference: Reference, file_name: str, file_url: str) -> Item:
    name = reference.name(file_name)
    return Item(name, name, reference.url(file_url), kind_by_name(reference.ending), page=reference.page)
