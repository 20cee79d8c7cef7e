"""Puts pages together into their documents' files, each as soon as it has its last page, in a folder or a bucket."""

import errno
import logging
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, unquote_to_bytes

from blake3 import blake3

from ...cache.schema.keys import digest
from ...configs.errors import SetupError
from ...configs.files import replacing
from ...media.pages import PageRanges
from ...storage import buckets
from ...storage.addresses import is_bucket
from ...storage.bucket_output import BucketOutput
from ...storage.mirror import Mirror
from ..doctags.formats import FORMATS
from ..doctags.page import Page
from ..rows import Row, printable

log = logging.getLogger(__name__)

_STATE = ".convert"
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
_MAX_PART_BYTES = 200  # A file system takes 255, which must hold a mark, the pages and an ending too.
_MAX_RANGES_BYTES = 28
_NO_NAMES = ("", ".", "..")


class DocumentFolder:
    """It replaces only what it wrote itself, since people correct a converted text."""

    def __init__(self, place: Path | str) -> None:
        """Text is a prefix in a bucket."""
        if isinstance(place, str):
            place = place.rstrip("/")
            (marker := BucketOutput(self.state_url(place))).check_writable()
            self.state = marker.path
        elif place.exists() and not place.is_dir():
            raise SetupError(f"the output {place} is not a folder")
        else:
            self.state = place / _STATE
        self._place, self._draft = place, self.state / "draft"
        self._ledger = self.state / "files"  # a line for each file that was written: its digest, and its source
        self.mirror = Mirror(self.state, self.state_url(place) if isinstance(place, str) else None)

    @staticmethod
    def state_url(prefix: str) -> str:
        return f"{prefix.rstrip('/')}/{_STATE}"

    def opened(self, shares: bool) -> AbstractContextManager[None]:
        """Around a job. With `shares`, a prefix's state is kept in its bucket too."""
        return self.mirror.running(shares)

    @cached_property
    def _written(self) -> dict[str, str]:
        lines = self._ledger.read_text().splitlines() if self._ledger.exists() else []
        pairs = (line.partition(" ") for line in lines)
        return {digest: unquote(source, errors="surrogateescape") for digest, _, source in pairs}

    def write(self, name: PurePosixPath, data: bytes, url: str) -> None:
        """Writes the text of the document at `url`, all at once or not at all."""
        source = re.split("#(?:member|page)=", url)[0]
        if isinstance(self._place, str):
            with BucketOutput(output := f"{self._place}/{name}").downloaded() as present:
                if self._needs_writing(data, source, present, output):
                    self.mirror.push()  # Another machine must know the file for ours once it is there.
                    self._draft.write_bytes(data)
                    buckets.upload(self._draft, output)
            return
        target = self._place / name
        if not target.resolve().is_relative_to(self._place.resolve()):
            raise PermissionError(f"{target} leads out of {self._place} through a link")
        if self._needs_writing(data, source, target if target.exists() else None, target):
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target, self._draft) as draft:
                draft.write_bytes(data)

    def _needs_writing(self, data: bytes, source: str, present: Path | None, shown_as: Path | str) -> bool:
        """Refuses to replace what must stay, and notes the new text in the ledger."""
        digest = blake3(data).hexdigest()
        present_digest = blake3(present.read_bytes()).hexdigest() if present and present.is_file() else None
        if present and present_digest != digest and present_digest not in self._written:
            raise FileExistsError(f"{shown_as} was edited, or not written by convert: move it away")
        earlier = self._written.get(present_digest or "", "")
        if present_digest != digest and _is_another_document(earlier, source):
            raise FileExistsError(f"{shown_as} holds {earlier}: convert both in one command, or into two folders")
        if self._written.get(digest) != source:
            with self._ledger.open("a") as ledger:
                print(digest, quote(source, errors="surrogateescape"), file=ledger)
        return present_digest != digest


def _is_another_document(earlier: str, source: str) -> bool:
    """A source that is no longer where it was has moved, and is not another."""
    if is_bucket(earlier):
        return earlier != source and buckets.is_object(earlier)
    then, now = (Path(os.fsdecode(unquote_to_bytes(url.removeprefix("file://")))) for url in (earlier, source))
    return bool(earlier) and then.exists() and then.resolve() != now.resolve()


@dataclass
class _Document:
    name: str
    file: PurePosixPath
    rows: list[Row]
    pages: dict[str, Page] = field(default_factory=dict)  # those that have been read, by their names


class DocumentWriter:
    """A document with a page that has looped waits for that page's retries."""

    def __init__(
        self, rows: Iterable[Row], folder: DocumentFolder, file_of: Callable[[str, list[Row]], PurePosixPath]
    ) -> None:
        documents: dict[str, list[Row]] = {}
        for row in rows:
            documents.setdefault(row.document, []).append(row)
        self._folder = folder
        self._waiting = {name: _Document(name, file_of(name, its), its) for name, its in documents.items()}
        self.files: list[str] = []  # those that were written, within the folder
        self.faulty_pages: list[str] = []
        self.unwritten: list[str] = []  # the names of documents
        self.mended: list[str] = []  # the names of the pages that come from a retry

    def add(self, row: Row, page: Page) -> None:
        """Takes a page's first reading, or a retry of one that has looped."""
        document = self._waiting[row.document]
        if looped := document.pages.get(row.name):
            if not page.mends(looped):
                return
            self.mended.append(page.name)
        document.pages[row.name] = page
        if len(document.pages) == len(document.rows) and not any(it.has_looped for it in document.pages.values()):
            self._write(self._waiting.pop(document.name))

    def has_looped(self, row: Row) -> bool:
        """Whether that page is still in a loop, once every page has been read."""
        return row.document in self._waiting and self._waiting[row.document].pages[row.name].has_looped

    def finish(self) -> None:
        """Writes the documents with a page that no retry has mended."""
        for name in list(self._waiting):
            self._write(self._waiting.pop(name))

    def _write(self, document: _Document) -> None:
        pages = sorted(document.pages.values(), key=lambda page: page.number)
        text, checked = FORMATS[document.file.suffix[1:]](document.name, pages)
        for page in checked:
            if page.fault:
                self.faulty_pages.append(page.name)
                log.warning("%s %s", page.name, page.fault)
        if all(page.has_failed for page in checked):
            self.unwritten.append(document.name)
            return
        try:
            self._folder.write(document.file, text.encode(errors="backslashreplace"), document.rows[0].url)
            self.files.append(str(document.file))
        except OSError as error:
            if error.errno in _FULL_DISK:
                raise
            self.unwritten.append(document.name)
            log.warning("%s is not written: %s", document.name, error)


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
        is_bent = name != "/".join(parts) or ".." in member.split("/") or member.startswith("/")
        if is_bent or name + pages in self._taken:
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
