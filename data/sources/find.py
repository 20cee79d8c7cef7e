"""A job's sources as one run of rows, and the registry of the kinds of source."""

import contextlib
import logging
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...configs.errors import SetupError
from ...media.pages import PageRanges
from ...storage.access import OPEN_ACCESS, Access
from ...storage.addresses import ARCHIVE_ENDINGS, is_bucket
from ...storage.archives import text_encoding
from ...storage.bucket_output import path_or_url, store_errors
from ...storage.reader import media_name
from ...storage.scratch import scratch_folder
from ..cells import ANYTHING, Columns
from ..rows import NO_VIDEO, Row, RowStore, printable
from .documents import SavedReply, with_pages
from .finder import BucketSource, DiskSource, expand_braces
from .frames import FrameSource, is_data_frame
from .manifest import Manifest
from .protocol import Listing, Source
from .references import SOURCE_ENDINGS, Reference
from .samples import sample_of
from .segments import check_every, with_segments
from .table_formats import MANIFEST_ENDINGS

log = logging.getLogger(__name__)

# The first kind that recognises what the user gave opens it.
SOURCES: list[tuple[Callable[[Any], bool], Callable[[Any, Listing], Source]]] = [
    (is_data_frame, FrameSource),
    (lambda given: isinstance(given, str) and is_bucket(given), BucketSource),
    (lambda given: isinstance(given, str), DiskSource),
]

_SMALL_JOB_PICTURES = 50


@dataclass(frozen=True)
class SourceOptions:
    media_column: str | Sequence[str] | None = None
    pages: str | Iterable[int] | None = None
    encoding: str | None = None  # of manifests, and of archives' names, which are not in UTF-8
    per: str = "page"  # or "document"
    every_s: float | None = None  # the length of a video's segments, unless it is what the model sees
    sample: int | None = None  # how many rows or documents are drawn, unless all are taken

    def __post_init__(self) -> None:
        check_every(self.every_s)
        if self.per not in ("page", "document"):
            raise SetupError(f"--per is {self.per!r}, but must be page or document")
        if self.sample is not None and self.sample < 1:
            raise SetupError(f"--sample is {self.sample}, but must be at least 1")

    @property
    def media_columns(self) -> Sequence[str]:
        return [self.media_column] if isinstance(self.media_column, str) else self.media_column or ()


class Sources:
    """Files, members and pages come first, and then each manifest's rows."""

    def __init__(
        self,
        given: Sequence[object],
        options: SourceOptions = SourceOptions(),
        *,
        saved_reply: SavedReply = lambda _: None,
        kinds: Collection[str] = ("image", "video"),
        whole_names: bool = False,
        is_one_pass: bool = False,
        access: Access = OPEN_ACCESS,
    ) -> None:
        """Lists each source and reads each manifest, this once. Files of other `kinds` are left out.

        With several sources, or `whole_names`, a name begins with its source, which tells equal names apart.
        A job that `is_one_pass` over its rows needs no copy of its manifests, which may hold terabytes of pictures.
        It takes pictures one by one, so each of a row's is a row of its own.
        """
        pages = self.pages = None if options.pages is None else PageRanges.of(options.pages)
        given = list({_identity(it): os.fspath(it) if isinstance(it, os.PathLike) else it for it in given}.values())
        self.rows, self._file_kinds, self.options, self._saved_reply = RowStore(), Counter[str](), options, saved_reply
        self.names = [_short_name(it) if isinstance(it, str) else "a data frame" for it in given]
        self.access = access
        self.has_pages = self.has_videos = self.has_segments = self._is_settled = False
        self.drawn_from: int | None = None  # how many rows or documents there were before a sample
        with contextlib.ExitStack() as stack, store_errors():
            scratch = stack.enter_context(scratch_folder())
            listing = Listing(whole_names or len(given) > 1, _checked_encoding(options.encoding), scratch, access)
            sources = [_open(it, listing) for it in given]
            files = with_pages(chain.from_iterable(sources), pages, saved_reply, access)
            self.rows.extend(self._noting(self._counted(files, kinds)), distinct=True)
            self.file_count, self._file_bases = len(self.rows), [source.base for source in sources]
            tables = {table.name: table for source in sources for table in source.tables}
            self.manifests = [Manifest(it, options.media_columns, listing) for it in tables.values()]
            self._unread = self.manifests if is_one_pass else []
            if is_one_pass:
                weakref.finalize(self, stack.pop_all().close)
            else:
                named: Iterable[Row] = chain.from_iterable(self.manifests)
                named = with_pages(named, pages, saved_reply, access) if options.per == "document" else named
                self.rows.extend(self._noting(named))
        if options.media_columns and not self.manifests:
            raise SetupError(f"--media-column needs a manifest: a file that ends in {', '.join(MANIFEST_ENDINGS)}")
        if pages and self.manifests and options.per == "page":
            raise SetupError("--pages does not go with a manifest, whose rows name their own pages: NAME#page=2")
        if pages and not self.rows:
            raise SetupError("no document has any of the pages that --pages names")
        if options.per == "document" and self.has_videos:
            raise SetupError("--per document does not go with videos: name only the documents")
        self.check_taken(kinds)
        if not self.has_videos:
            self.settle(math.inf)

    def __iter__(self) -> Iterator[Row]:
        yield from self.rows
        for row in chain(*self._unread):
            yield from (medium._replace(cells=row.cells) for medium in row.parts) if row.parts else [row]

    def __len__(self) -> int:
        counts = (sum(len(row.media) for row in it) if it.has_several else it.count for it in self._unread)
        return len(self.rows) + sum(counts)

    def settle(self, video_s: float) -> None:
        """Cuts videos that are longer than the model sees, and draws any sample. Only the first call does anything."""
        if self._is_settled:
            return
        self._is_settled, count, options = True, len(self.rows), self.options
        if self.has_videos and video_s < math.inf:
            if (options.every_s or 0) > video_s:
                log.warning("The model sees %g s of video at its usual rate, so a longer segment is thinned.", video_s)
            self.rows = RowStore(with_segments(self.rows, options.every_s or video_s, self._saved_reply, self.access))
            self.has_segments = len(self.rows) > count
        if options.sample:
            self.rows, self.drawn_from = sample_of(self.rows, options.sample, options.per == "document")

    @property
    def columns(self) -> Columns:
        """The columns of all manifests, in order of first appearance."""
        columns: Columns = {}
        for manifest in self.manifests:
            columns |= {name: it if columns.get(name, it) == it else ANYTHING for name, it in manifest.columns.items()}
        return columns

    @property
    def bases(self) -> list[Path | str]:
        """The folders and prefixes that the rows' names are relative to."""
        of_manifests = (base for manifest in self.manifests for base in manifest.bases)
        return list(dict.fromkeys([*(self._file_bases if self.file_count else ()), *of_manifests]))

    def check_taken(self, kinds: Collection[str]) -> None:
        if not (self.manifests or self._file_kinds.keys() & {*kinds}):
            raise SetupError(f"there are only videos, and {NO_VIDEO}")

    def check_not_output(self, output: Path | str | None) -> None:
        for parts in (manifest.parts for manifest in self.manifests):
            files = (part for part in parts if isinstance(output, Path) and output.exists() and Path(part).exists())
            if output in parts or any(map(Path(output or "").samefile, files)):
                raise SetupError(f"the output {output} is a source too: name another output")

    def is_small_job(self, kinds: Collection[str]) -> bool:
        """`kinds` are those that the model takes."""
        return are_few_pictures(row for row in self if row.kind in kinds)

    def _noting(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.has_pages |= row.is_page
            self.has_videos |= row.kind == "video"
            yield row

    def _counted(self, files: Iterable[Row], kinds: Collection[str]) -> Iterator[Row]:
        for row in files:
            self._file_kinds[row.kind] += 1
            if row.kind in kinds:
                yield row


def are_few_pictures(rows: Iterable[Row]) -> bool:
    """Starting Ray, or a job on it, would take longer than it saves."""
    kinds = [row.kind for row in islice(rows, _SMALL_JOB_PICTURES + 1)]
    return len(kinds) <= _SMALL_JOB_PICTURES and "video" not in kinds


def split_arguments(first: str, others: Sequence[str]) -> tuple[list[str], list[str]]:
    """A command's leading arguments that exist, or lie in a bucket, are sources. The rest are questions."""
    count = next((place for place, text in enumerate(others) if not _is_source(text)), len(others))
    for text in others[count:]:
        is_one_word, is_named_as_file = len(text.split()) == 1, _is_named_as_file(text)
        if is_one_word if is_bucket(text) else is_named_as_file and _is_source(text):
            raise SetupError(f"{media_name(text)} is a source: give all sources before the first question")
        if is_named_as_file and is_one_word:
            raise SetupError(f"there is no folder or file {Reference.parse(text).file}")
    return [first, *others[:count]], list(others[count:])


def _open(given: object, listing: Listing) -> Source:
    for recognises, kind in SOURCES:
        if recognises(given):
            return kind(given, listing)
    raise SetupError(
        f"a source must be a path, a bucket's URL or a data frame, but one is of type {type(given).__name__}"
    )


def _short_name(source: str) -> str:
    return printable(media_name(source) if is_bucket(source) else Path(source).resolve().name)


def _identity(given: object) -> object:
    return path_or_url(given) if isinstance(given, str | os.PathLike) else id(given)


def _checked_encoding(name: str | None) -> str | None:
    try:
        return None if name is None else text_encoding(name)
    except ValueError as error:
        raise SetupError(f"--encoding: {error}") from None


def _is_named_as_file(text: str) -> bool:
    return Reference.parse(text).file.lower().endswith(SOURCE_ENDINGS + ARCHIVE_ENDINGS + MANIFEST_ENDINGS)


def _is_source(text: str) -> bool:
    if is_bucket(text):
        return True
    names = [text, *expand_braces(text)[:1]] if _is_named_as_file(text) else [text]
    return any(os.path.lexists(Reference.parse(name, Path()).file) for name in names) and not text.endswith(".toml")
