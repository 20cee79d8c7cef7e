"""The folders, files, archives, buckets and manifests on a command line, as one run of items."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Self

from ..configs.errors import SetupError
from ..media.addresses import ARCHIVE_ENDINGS, is_bucket
from ..media.archives import text_encoding
from ..media.pages import PageRanges
from ..media.reader import media_name
from ..pipeline.bucket_output import path_or_url, store_errors
from .cells import ANYTHING, Columns
from .documents import with_pages
from .endings import MANIFEST_ENDINGS, SOURCE_ENDINGS
from .finder import Finder, expand_braces
from .folder import check_taken
from .items import Item
from .listing import Listing
from .manifest import Manifest
from .references import Reference

_SMALL_JOB_PICTURES = 50


def split_arguments(first: str | Path, others: Sequence[str]) -> tuple[list[str], list[str]]:
    """Leading arguments that exist, or lie in a bucket, are sources. The rest are questions."""
    count = next((place for place, text in enumerate(others) if not _is_source(text)), len(others))
    for text in others[count:]:
        is_one_word, is_named_as_file = len(text.split()) == 1, _is_named_as_file(text)
        if is_one_word if is_bucket(text) else is_named_as_file and _is_source(text):
            raise SetupError(f"{media_name(text)} is a source: give all sources before the first question")
        if is_named_as_file and is_one_word:
            raise SetupError(f"there is no folder or file {Reference.parse(text).file}")
    return [str(first), *others[:count]], list(others[count:])


def are_few_pictures(items: Iterable[Item]) -> bool:
    """Starting Ray, or a job on it, would take longer than it saves."""
    kinds = [item.kind for item in islice(items, _SMALL_JOB_PICTURES + 1)]
    return len(kinds) <= _SMALL_JOB_PICTURES and "video" not in kinds


def _is_named_as_file(text: str) -> bool:
    return Reference.parse(text).file.lower().endswith(SOURCE_ENDINGS + ARCHIVE_ENDINGS + MANIFEST_ENDINGS)


def _is_source(text: str) -> bool:
    if is_bucket(text):
        return True
    names = [text, *expand_braces(text)[:1]] if _is_named_as_file(text) else [text]
    return any(os.path.lexists(Reference.parse(name, Path()).file) for name in names) and not text.endswith(".toml")


@dataclass(frozen=True)
class Sources:
    """Files, members and pages come first, and then each manifest's rows."""

    files: Listing = field(default_factory=Listing)
    manifests: Sequence[Manifest] = ()
    kinds: Collection[str] = ("image", "video")  # that the model takes

    @classmethod
    def find(
        cls,
        names: Sequence[str | Path],
        media_column: str | None = None,
        pages: PageRanges | None = None,
        whole_names: bool = False,
        encoding: str | None = None,
    ) -> Self:
        """Lists each source, and counts each document's pages, this once.

        With several sources, or `whole_names`, a name begins with its source, which tells equal names apart.
        `encoding` is that of manifests, and of archives' names, which are not in UTF-8.
        """
        try:
            encoding = None if encoding is None else text_encoding(encoding)
        except ValueError as error:
            raise SetupError(f"--encoding: {error}") from None
        distinct = {path_or_url(name): name for name in map(str, names)}
        finders = [Finder(name, whole_names or len(distinct) > 1, encoding) for name in distinct.values()]
        with store_errors():
            files = Listing(with_pages(chain.from_iterable(finders), pages))
            named = {name: parts for finder in finders for name, parts in finder.manifests.items()}
            manifests = [Manifest(name, parts, media_column, encoding) for name, parts in named.items()]
        if media_column is not None and not manifests:
            raise SetupError(f"--media-column needs a manifest: a file that ends in {', '.join(MANIFEST_ENDINGS)}")
        if pages and manifests:
            raise SetupError("--pages does not go with a manifest, whose rows name their own pages: NAME#page=2")
        if pages and not files:
            raise SetupError("no document has any of the pages that --pages names")
        return cls(files, manifests)

    def __iter__(self) -> Iterator[Item]:
        yield from (item.for_model(self.kinds) for item in self.files)
        for manifest in self.manifests:
            yield from manifest

    def __len__(self) -> int:
        return len(self.files) + sum(manifest.count for manifest in self.manifests)

    @cached_property
    def columns(self) -> Columns:
        """The columns of all manifests, in order of first appearance."""
        columns: Columns = {}
        for manifest in self.manifests:
            columns |= {name: it if columns.get(name, it) == it else ANYTHING for name, it in manifest.columns.items()}
        return columns

    def for_model(self, kinds: Collection[str]) -> Self:
        """Each file that the model does not take is a failed item."""
        check_taken(bool(self.manifests or self.files.of_kinds(kinds)))
        return replace(self, kinds=kinds)

    def of_kinds(self, kinds: Collection[str]) -> Self:
        """Without the other files, for a job that is not about them."""
        return replace(self.for_model(kinds), files=self.files.of_kinds(kinds))

    def is_small_job(self, kinds: Collection[str]) -> bool:
        taken = Sources(self.files.of_kinds(kinds), self.manifests)
        return len(taken) <= _SMALL_JOB_PICTURES and are_few_pictures(item for item in taken if item.kind in kinds)
