"""Finds the pictures, videos and documents under a folder and in its archives, by their names."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from ..configs.errors import RequestError, SetupError
from ..media import archives, buckets
from ..media.addresses import ARCHIVE_ENDINGS, is_bucket, key_fault, member_url
from .endings import MANIFEST_ENDINGS, SOURCE_ENDINGS, kind_by_name, why_unread
from .items import NO_VIDEO, Item
from .references import Reference, ending_of, printable

log = logging.getLogger(__name__)

# Synology's thumbnails, what macOS adds to a zip, and what Linux and Windows keep at the top of a disk.
_SYSTEM_FOLDERS = ("@eaDir", "__MACOSX", "lost+found", "System Volume Information")
_MAX_COUNTED_ENDINGS = 1000  # Keys such as `log.1699999999` would each bring their own.


class Walk:
    """Turns the files of one source into items, and counts those that are no media by their endings."""

    def __init__(self, encoding: str | None = None) -> None:
        """`encoding` is that of members' names which are not UTF-8."""
        self._encoding, self._others = encoding, Counter[str]()
        self._parquet_parts: list[str] = []

    def folder(self, folder: Path, shown_as: Path = Path()) -> Iterator[Item]:
        """In the order of their paths."""
        for path, fault in sorted(_walk(folder)):
            name, url = str(shown_as / path.relative_to(folder)), path.absolute().as_uri()
            if not fault:
                yield from self.file(name, url, str(path))
            elif path == folder:
                raise SetupError(f"cannot read {folder}: {fault}")
            else:
                yield Item.unread(printable(name), fault, url)

    def file(self, name: str, url: str, path: str) -> Iterator[Item]:
        """A file or an object that was met, where `path` is how a user would name it."""
        if ending_of(name) in ARCHIVE_ENDINGS:
            yield from self.archive(name, url)
        elif ending_of(name) == ".parquet":
            self._parquet_parts.append(path)
        else:
            yield from self._medium(Reference(url), name, url)

    def archive(self, name: str, url: str) -> Iterator[Item]:
        try:
            for member in archives.member_names(url, self._encoding):
                for item in () if is_hidden(member) else self._medium(Reference(url, member), name, url):
                    if printable(member) != member and ending_of(name) == ".zip":
                        raise SetupError(
                            f"the name {item.name} is not in {self._encoding or 'UTF-8'}: give --encoding, such as "
                            "cp437 for a zip from Windows in English, cp850 in Western Europe or cp932 in Japan"
                        )
                    yield item
        except RequestError as error:
            if is_bucket(url) and not key_fault(url):
                buckets.stat(url)  # Credentials that have lapsed are no fault of this archive, and end the run.
            yield replace(Item.failed(printable(name), url, error), url=member_url(url, ""))  # Its request fails alike.

    def item(self, reference: Reference, file_name: str, file_url: str) -> Item:
        name, url = reference.name(file_name), reference.url(file_url, self._encoding)
        return Item(name, name, url, kind_by_name(reference.ending), page=reference.page)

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

    def _medium(self, reference: Reference, file_name: str, file_url: str) -> Iterator[Item]:
        if reference.ending in SOURCE_ENDINGS:
            yield self.item(reference, file_name, file_url)
        elif cause := why_unread(reference.member or file_name):
            yield Item.unread(reference.name(file_name), cause)
        else:
            ending = reference.ending or "without an ending"
            has_room = len(self._others) < _MAX_COUNTED_ENDINGS or ending in self._others
            self._others[ending if has_room else "with other endings"] += 1

    def _advice(self) -> str:
        has_any = self._parquet_parts or self._others.keys() & {*MANIFEST_ENDINGS} - {".txt"}
        return ". A manifest is read only if you name it as a source." if has_any else ""


def is_hidden(path: str) -> bool:
    """Or a folder's own entry, as buckets and archives may have. The `./` that tar puts in front hides nothing."""
    parts = (part for part in path.split("/") if part not in (".", ".."))
    return not path or path.endswith("/") or any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in parts)


def find_media(folder: Path) -> list[Item]:
    if not folder.is_dir():
        raise SetupError(f"there is no folder or file {folder}")
    items = list((walk := Walk()).folder(folder))
    walk.report()
    if not items:
        raise walk.nothing_in(folder)
    return items


def of_kinds(items: list[Item], kinds: Collection[str]) -> list[Item]:
    """As a model that takes those kinds gets them."""
    check_taken(any(item.kind in kinds for item in items))
    return [item.for_model(kinds) for item in items]


def check_taken(is_any_taken: bool) -> None:
    if not is_any_taken:
        raise SetupError(f"there are only videos, and {NO_VIDEO}")


def _walk(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each file with an empty text, and each folder that cannot be listed with the cause."""
    errors: list[OSError] = []
    for name, subfolders, files in os.walk(folder, onerror=errors.append, followlinks=True):
        here = Path(name)
        above = [place.resolve() for place in (here, *here.parents) if place.is_relative_to(folder)]
        # A link to a folder that we are already in would never end.
        subfolders[:] = [
            sub
            for sub in subfolders
            if not is_hidden(sub) and not any(place.is_relative_to((here / sub).resolve()) for place in above)
        ]
        for path in (here / file for file in files if not is_hidden(file)):
            try:
                if not path.suffix:  # It may be a link to a folder that is not mounted.
                    path.stat()
                yield path, ""
            except OSError as error:
                errors.append(error)
    yield from ((Path(error.filename), error.strerror or str(error)) for error in errors)
