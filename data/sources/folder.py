"""Finds the pictures, videos and documents under a folder and in its archives, by their names."""

import contextlib
import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import quote

from ...configs.errors import RequestError, SetupError
from ...storage import archives, buckets
from ...storage.access import OPEN_ACCESS, READS_AT_ONCE, Access
from ...storage.addresses import ARCHIVE_ENDINGS, is_bucket, key_fault, member_url
from ..rows import Row, printable
from .references import MEDIA_ENDINGS, SOURCE_ENDINGS, Reference, ending_of, kind_by_name, why_unread
from .table_formats import MANIFEST_ENDINGS

log = logging.getLogger(__name__)

# Synology's thumbnails, what macOS adds to a zip, and what Linux and Windows keep at the top of a disk.
_SYSTEM_FOLDERS = ("@eaDir", "__MACOSX", "lost+found", "System Volume Information")
_MAX_COUNTED_ENDINGS = 1000  # Keys such as `log.1699999999` would each bring their own.
_NAMES_AHEAD = 1000

Members = list[tuple[str, archives.Place | None]]


class Walk:
    """Turns the files of one source into rows, and counts those that are no media by their endings."""

    def __init__(self, encoding: str | None = None, access: Access = OPEN_ACCESS) -> None:
        """`encoding` is that of members' names which are not UTF-8."""
        self._encoding, self._access, self._others = encoding, access, Counter[str]()
        self._indexed: dict[str, Future[Members | None]] = {}  # by the archive's URL
        self._parquet_parts: list[str] = []

    def folder(self, folder: Path, shown_as: Path = Path()) -> Iterator[Row]:
        """In the order of their paths."""
        start = f"{shown_as}/".replace("//", "/") if shown_as.parts else ""
        for name, url, fault in _walk(str(folder), root := folder.absolute().as_uri().removesuffix("/"), start, ()):
            if not fault:
                yield from self.file(name, url, f"{folder}/{name[len(start) :]}")
            elif url == root:
                raise SetupError(f"cannot read {folder}: {fault}")
            else:
                yield Row.unread(printable(name), fault, url)

    def file(self, name: str, url: str, path: str) -> Iterator[Row]:
        """A file or an object that was met, where `path` is how a user would name it."""
        if (ending := ending_of(name)) in MEDIA_ENDINGS:  # as nearly all of a million are
            yield Row(name := printable(name), name, url, kind_by_name(ending))
        elif ending in ARCHIVE_ENDINGS:
            yield from self.archive(name, url)
        elif ending == ".parquet":
            self._parquet_parts.append(path)
        else:
            yield from self._medium(Reference(url), name, url)

    def ahead(self, urls: Iterable[str]) -> Iterator[str]:
        """The same objects, while the nodes index the next archives among them side by side."""
        coming, threads = deque[str](), ThreadPoolExecutor(READS_AT_ONCE, "indexer")
        try:
            for url in urls:
                if url.lower().endswith(ARCHIVE_ENDINGS) and not is_hidden(url.rpartition("/")[2]):
                    self._indexed[url] = threads.submit(self._on_node, url)
                coming.append(url)
                while coming and (len(coming) > _NAMES_AHEAD or not 0 < len(self._indexed) < READS_AT_ONCE):
                    yield (given := coming.popleft())
                    self._indexed.pop(given, None)
            yield from coming
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def archive(self, name: str, url: str) -> Iterator[Row]:
        try:
            members = self._indexed.pop(url).result() if url in self._indexed else self._on_node(url)
            for member, place in archives.placed_members(url, self._encoding) if members is None else members:
                for row in () if is_hidden(member) else self._medium(Reference(url, member), name, url):
                    if printable(member) != member and ending_of(name) == ".zip":
                        raise SetupError(
                            f"the name {row.name} is not in {self._encoding or 'UTF-8'}: give --encoding, such as "
                            "cp437 for a zip from Windows in English, cp850 in Western Europe or cp932 in Japan"
                        )
                    yield row._replace(place=place) if place else row
        except RequestError as error:
            if is_bucket(url) and not key_fault(url):
                buckets.stat(url)  # Credentials that have lapsed are no fault of this archive, and end the run.
            yield Row.failed(printable(name), url, error)._replace(url=member_url(url, ""))  # Its request fails alike.

    def row(self, reference: Reference, file_name: str, file_url: str) -> Row:
        name, url = reference.name(file_name), reference.url(file_url, self._encoding)
        return Row(name, name, url, kind_by_name(reference.ending + reference.segment), page=reference.page)

    def parquet_parts(self) -> list[str]:
        """The Parquet files that were met, if nothing else was but the checksums and marks of what wrote them."""
        return [] if self._others.keys() - {"without an ending", ".crc"} else self._parquet_parts

    def report(self) -> None:
        if others := self._others + Counter({".parquet": len(self._parquet_parts)}):
            counts = ", ".join(f"{count} {ending}" for ending, count in others.most_common(5))
            log.warning("Passing over files that are no media: %s%s", counts, self._advice())

    def nothing_in(self, source: object) -> SetupError:
        endings = " ".join(SOURCE_ENDINGS)
        return SetupError(f"{source} holds no pictures, videos or documents: no name ends in {endings}{self._advice()}")

    def _on_node(self, url: str) -> Members | None:
        """An archive that is damaged is left to this machine, which gives the members before the damage."""
        with contextlib.suppress(RequestError, ValueError):
            if is_bucket(url):
                return self._access.delegate(
                    self._access.reader.allowed_object(url), partial(_members, url, self._encoding)
                )
        return None

    def _medium(self, reference: Reference, file_name: str, file_url: str) -> Iterator[Row]:
        if reference.ending in SOURCE_ENDINGS:
            yield self.row(reference, file_name, file_url)
        elif cause := why_unread(reference.member or file_name):
            yield Row.unread(reference.name(file_name), cause)
        else:
            ending = reference.ending or "without an ending"
            has_room = len(self._others) < _MAX_COUNTED_ENDINGS or ending in self._others
            self._others[ending if has_room else "with other endings"] += 1

    def _advice(self) -> str:
        has_any = self._parquet_parts or self._others.keys() & {*MANIFEST_ENDINGS} - {".txt"}
        return ". A manifest is read only if you name it as a source." if has_any else ""


def _members(url: str, encoding: str | None) -> Members:
    return list(archives.placed_members(url, encoding))


def is_hidden(path: str) -> bool:
    """Or a folder's own entry, as buckets and archives may have. The `./` that tar puts in front hides nothing."""
    parts = (part for part in path.split("/") if part not in (".", ".."))
    return not path or path.endswith("/") or any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in parts)


def _walk(folder: str, url: str, name: str, above: tuple[Path, ...]) -> Iterator[tuple[str, str, str]]:
    """The name and URL of each file under a folder, in the order of their paths.

    The third text is empty, except for a folder that cannot be listed, where it is the cause. `name` and `url` are the
    folder's own, and `above` has the real paths of the folders that lead to it.
    """
    above = (*above, Path(folder).resolve())
    try:
        entries = sorted((entry.name, _is_folder(entry)) for entry in os.scandir(folder))
    except OSError as error:
        yield name.removesuffix("/"), url, error.strerror or str(error)
        return
    for entry, is_folder in entries:
        path, entry_url = f"{folder}/{entry}", f"{url}/{quote(os.fsencode(entry))}"
        if entry.startswith(".") or entry in _SYSTEM_FOLDERS:
            continue
        if not is_folder:
            yield name + entry, entry_url, "" if "." in entry else _why_unreachable(path)
        elif not any(place.is_relative_to(Path(path).resolve()) for place in above):  # Such a link would never end.
            yield from _walk(path, entry_url, f"{name}{entry}/", above)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # It is a link that cannot be followed.
        return False


def _why_unreachable(path: str) -> str:
    """A name without an ending may be a link to a folder that is not mounted."""
    try:
        Path(path).stat()
    except OSError as error:
        return error.strerror or str(error)
    return ""
