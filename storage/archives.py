"""Members of zip and tar archives, read where they lie: on a disk, in a bucket or in memory.

An index follows the rule of origins.py. It serves a request only if it was begun after that request was made, or if the
archive shows that nothing has changed.
"""

import codecs
import math
import os
import re
import stat
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ..cache.file_identity import file_identity, is_settled
from . import buckets
from .addresses import is_bucket, local_path
from .archive_index import ArchiveIndex, with_links_followed
from .content import Content, check_size
from .members import Damaged, HardLink, Member, Snapshot, plain_name
from .stores import Changed, failing_as
from .tars import is_tar, tar_members
from .zips import read_zip_member, zip_members

T = TypeVar("T")
Archive = Path | str | Content  # a file, an object's URL, or what was downloaded
# Of a member in a bucket: its archive's URL, that object's `Version`, and the `Member`. Plain tuples pickle quickest.
Place = tuple[str, tuple[Any, ...], tuple[Any, ...]]

_ENCODING = re.compile(r"#encoding=([\w-]{1,20})\Z", re.ASCII)
_ATTEMPTS = 3
_BUCKET_AHEAD_BYTES = 4 << 20
_KEPT_ENTRIES = 10_000_000  # of all indexes together, on disk
_ENTRIES_PER_ARCHIVE = 200  # that an index counts for at least, since each takes some memory
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "Zstandard"}


class _Known(NamedTuple):
    """An archive's index, and which requests it may serve."""

    members: ArchiveIndex
    version: Hashable
    checked_s: float  # when the archive was last seen to be at that version
    serves_before_s: float  # requests made earlier than this, while the version holds


class Opened(NamedTuple):
    snapshot: Snapshot
    version: Hashable
    checked_s: float
    is_settled: bool = True  # whether any later change would show in the version


_known: LRUCache[Hashable, _Known] = LRUCache(
    _KEPT_ENTRIES, lambda known: min(max(known.members.entries, _ENTRIES_PER_ARCHIVE), _KEPT_ENTRIES // 4)
)
_indexing: WeakValueDictionary[Hashable, threading.Lock] = WeakValueDictionary()
_lock = threading.Lock()


def member_names(archive_url: str, encoding: str | None = None) -> Iterator[str]:
    return (name for name, _ in placed_members(archive_url, encoding))


def placed_members(archive_url: str, encoding: str | None = None) -> Iterator[tuple[str, Place | None]]:
    """An archive's files in order, each under a name of its own. The URL may be a path, a file: URL or an object's.

    Raises StorageError. Where the archive is cut or damaged, the names that it still shows come first.
    """
    with failing_as("read", archive_url):
        archive = archive_url if is_bucket(archive_url) else Path(local_path(archive_url)).absolute()
        index, version = _using(archive, encoding, time.monotonic(), lambda index, opened: (index, opened.version))
        for member in (member for member in index.members() if member.is_file):
            has_place = isinstance(version, buckets.Version) and version.etag and not member.fault
            yield (
                member.name,
                (archive_url, tuple(cast(buckets.Version, version)), tuple(member)) if has_place else None,
            )
        if index.fault:
            raise Damaged(index.fault)


def read_place(place: Place) -> bytes:
    """A member's bytes, without its archive's index. Raises Changed unless the archive is still at that version."""
    url, version, member = place
    return _bytes_of(Member._make(member), _object_snapshot(url, buckets.Version._make(version)))


def text_encoding(name: str) -> str:
    """Python's own name for a text encoding. Raises ValueError if there is none."""
    try:
        "".encode(name)  # This refuses codecs that are not for text, such as zlib.
    except LookupError:
        raise ValueError(f"{name!r} is no encoding: give one such as cp1252, cp932 or utf-16") from None
    return codecs.lookup(name).name


def in_encoding(name: str, encoding: str | None) -> str:
    """A member's name, as `has_member` and `read_member` take it where the archive's names are in that encoding."""
    return f"{name}#encoding={encoding}" if encoding else name


def has_member(archive: Archive, name: str, asked_at_s: float) -> bool:
    name, encoding = _split_encoding(name)
    return _using(archive, encoding, asked_at_s, lambda index, _: index.find(name) is not None)


def read_member(
    archive: Archive, name: str, asked_at_s: float, held: ArchiveIndex | None
) -> tuple[bytes, ArchiveIndex] | None:
    """A member's bytes, and the index that led to them. None if the index that is `held` is still the latest."""
    name, encoding = _split_encoding(name)

    def read(index: ArchiveIndex, opened: Opened) -> tuple[bytes, ArchiveIndex] | None:
        if index is held:
            return None
        if not (member := index.find(name)):
            advice = "" if name.isascii() else ". If its names are not UTF-8, give --encoding, such as cp932"
            raise ValueError(index.fault or f"the archive has no such member{advice}")
        if member.fault or not member.is_file:
            raise ValueError(member.fault or "it is a folder, a symbolic link or a device, not a file")
        return _bytes_of(member, opened.snapshot), index

    return _using(archive, encoding, asked_at_s, read)


def archive_key(archive: Archive) -> Hashable:
    return ("bytes", archive.checksum) if isinstance(archive, Content) else archive


def _bytes_of(member: Member, snapshot: Snapshot) -> bytes:
    if member.method is not None:
        return read_zip_member(snapshot, member)
    check_size(member.size_bytes)
    return snapshot.read(member.offset, member.size_bytes)


def _split_encoding(name: str) -> tuple[str, str | None]:
    if not (mark := _ENCODING.search(name)):
        return plain_name(name), None
    return plain_name(name[: mark.start()]), text_encoding(mark[1])


def _using(archive: Archive, encoding: str | None, asked_at_s: float, use: Callable[[ArchiveIndex, Opened], T]) -> T:
    """Gives `use` an index and bytes of the same version, and starts again if the archive changes meanwhile."""
    for _ in range(_ATTEMPTS):
        with suppress(Changed), open_snapshot(archive, encoding, asked_at_s) as opened:
            return use(_index(archive, encoding, opened, asked_at_s), opened)
        asked_at_s = time.monotonic()
    raise Changed


def _index(archive: Archive, encoding: str | None, opened: Opened, asked_at_s: float) -> ArchiveIndex:
    key = (archive_key(archive), encoding)
    with _lock:
        indexing = _indexing.setdefault(key, threading.Lock())
    with indexing:
        with _lock:
            known = _known.get(key)
        if known and known.version == opened.version and asked_at_s < known.serves_before_s:
            known = known._replace(checked_s=max(known.checked_s, opened.checked_s))
        else:
            serves_before_s = math.inf if opened.is_settled else time.monotonic()
            members = with_links_followed(ArchiveIndex(_members(opened.snapshot, encoding)))
            known = _Known(members, opened.version, opened.checked_s, serves_before_s)
        with _lock:
            _known[key] = known
        return known.members


def _members(snapshot: Snapshot, encoding: str | None) -> Iterator[Member | HardLink]:
    first_block = snapshot.scan(0, 512)
    if is_tar(first_block):
        yield from tar_members(snapshot, encoding)
    elif compression := next((name for start, name in _COMPRESSIONS.items() if first_block.startswith(start)), None):
        raise Damaged(
            f"it is compressed as a whole with {compression}, so no member can be read without all before it:"
            " decompress it to a plain .tar"
        )
    else:
        yield from zip_members(snapshot, encoding)


@contextmanager
def open_snapshot(archive: Archive, encoding: str | None, asked_at_s: float) -> Iterator[Opened]:
    if isinstance(archive, Content):
        yield Opened(Snapshot.of(archive.data), None, math.inf)
    elif isinstance(archive, str):
        yield _open_object(archive, encoding, asked_at_s)
    else:
        if not stat.S_ISREG(archive.stat().st_mode):
            raise ValueError("it is not a file")
        with archive.open("rb", buffering=0) as file:
            yield _open_file(file.fileno())


def _open_object(url: str, encoding: str | None, asked_at_s: float) -> Opened:
    with _lock:
        known = _known.get((url, encoding))
    if known and isinstance(known.version, buckets.Version) and asked_at_s < known.checked_s:
        checked_s, version = known.checked_s, known.version
    else:
        checked_s, version = time.monotonic(), buckets.stat(url)
    return Opened(_object_snapshot(url, version), version, checked_s, is_settled=version.etag is not None)


def _object_snapshot(url: str, version: buckets.Version) -> Snapshot:
    return Snapshot(version.size_bytes, partial(buckets.read_range, url, version), _BUCKET_AHEAD_BYTES)


def _open_file(descriptor: int) -> Opened:
    checked_s, checked_ns, status = time.monotonic(), time.time_ns(), os.fstat(descriptor)

    def read(start: int, size_bytes: int) -> bytes:
        data = os.pread(descriptor, size_bytes, start)
        if len(data) < size_bytes or file_identity(os.fstat(descriptor)) != file_identity(status):
            raise Changed
        return data

    return Opened(Snapshot(status.st_size, read), file_identity(status), checked_s, is_settled(status, checked_ns))
