"""The files, URLs and members that requests are using, each with what was last read from it.

A read serves a request only if it began after that request was made, or if its origin shows that nothing has changed.
An origin is forgotten as soon as nothing refers to it.
"""

import copy
import math
import os
import stat
import threading
import time
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from ..cache.file_identity import file_identity, is_settled
from ..configs.errors import RequestError
from . import buckets
from .archive_index import ArchiveIndex
from .archives import Archive, Place, archive_key, read_member, read_place
from .content import Content, check_size, content_of

# Given the version that is held, it returns newer bytes and their version, or None if there are none.
Fetch = Callable[[Any], tuple[bytes, Any] | None]
_RECENT_ITEMS = 64
_RECENT_BYTES = 128 << 20
_RECENT_STATUSES = 4096


class FileOrigin:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._content: Content | None = None
        self._identity: tuple[int, ...] = ()
        self._serves_before_s = -math.inf  # requests made earlier than this, while the identity holds

    def read(self, asked_at_s: float) -> Content:
        if not stat.S_ISREG(self._path.stat().st_mode):
            raise ValueError("it is not a file")
        # Opening checks our permission, and makes NFS ask its server for the file's times.
        with self._lock, self._path.open("rb") as file:
            began_s, began_ns, status = time.monotonic(), time.time_ns(), os.fstat(file.fileno())
            if not (self._content and self._identity == file_identity(status) and asked_at_s < self._serves_before_s):
                check_size(status.st_size)
                self._content, self._identity = content_of(file.read()), file_identity(status)
                self._serves_before_s = math.inf if is_settled(status, began_ns) else began_s
            return self._content


class RemoteOrigin:
    """A web server's URL, or an object in a bucket."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch, self._lock = fetch, threading.Lock()
        self._content: Content | None = None
        self._version: object = None
        self._began_s = -math.inf
        self._failure: Exception | None = None
        self._failed_s = -math.inf

    def read(self, asked_at_s: float) -> Content:
        waiting_since_s = time.monotonic()
        with self._lock:
            if not (self._content and asked_at_s < self._began_s):
                if self._failure and waiting_since_s < self._failed_s:  # or else each would sit out its own timeouts
                    raise copy.copy(self._failure)
                began_s = time.monotonic()
                try:
                    if changed := self._fetch(self._version):
                        self._content, self._version = content_of(changed[0]), changed[1]
                except (ValueError, RequestError) as error:
                    self._failure, self._failed_s = copy.copy(error), time.monotonic()  # without the traceback's bytes
                    raise
                self._began_s = began_s
            assert self._content
            return self._content


class MemberOrigin:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._content: Content | None = None
        self._index: ArchiveIndex | None = None

    def read(self, archive: Archive, asked_at_s: float) -> Content:
        """The archive is given each time, so that this origin keeps no downloaded one in memory."""
        with self._lock:
            if changed := read_member(archive, self._name, asked_at_s, self._index):
                self._content, self._index = content_of(changed[0]), changed[1]
            assert self._content
            return self._content


Origin = FileOrigin | RemoteOrigin | MemberOrigin

_files: WeakValueDictionary[Path, FileOrigin] = WeakValueDictionary()
_urls: WeakValueDictionary[Hashable, RemoteOrigin] = WeakValueDictionary()
_members: WeakValueDictionary[tuple[Hashable, str], MemberOrigin] = WeakValueDictionary()
_lock = threading.Lock()


def file_origin(path: Path) -> FileOrigin:
    with _lock:
        return _files.setdefault(path, FileOrigin(path))


def web_origin(url: str, name: str, allowed_hosts: tuple[str, ...] | None) -> RemoteOrigin:
    """Readers with other rules share no download, since a redirect may lead where only one of them may go."""
    from .downloads import download  # its HTTP client is slow to import

    with _lock:
        return _urls.setdefault((url, allowed_hosts), RemoteOrigin(partial(download, url, name, allowed_hosts)))


def object_origin(url: str) -> RemoteOrigin:
    with _lock:
        return _urls.setdefault((url, None), RemoteOrigin(partial(buckets.fetch, url)))


def placed_origin(place: Place) -> RemoteOrigin:
    """A place names one version, so its bytes never change."""
    with _lock:
        return _urls.setdefault(place, RemoteOrigin(lambda held: None if held else (read_place(place), place)))


def member_origin(archive: Archive, name: str) -> MemberOrigin:
    with _lock:
        return _members.setdefault((archive_key(archive), name), MemberOrigin(name))


class Lease(NamedTuple):
    """While one is kept, other requests for its file or URL share its content."""

    content: Content
    origin: Origin | None = None
    page: int | None = None  # that the URL names, from 1; `content` is the whole document all the same


class _Recent:
    """The latest leases, kept so that the next lines about the same item need not read it again."""

    def __init__(self) -> None:
        self._leases: dict[object, Lease] = {}  # by origin, the oldest first
        self._lock = threading.Lock()

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._leases.pop(lease.origin, None)
            self._leases[lease.origin] = lease
            while len(self._leases) > 2 and self._holds_too_much():  # two of any size, for lines that compare them
                del self._leases[next(iter(self._leases))]

    def _holds_too_much(self) -> bool:
        held_bytes = sum(len(lease.content.data) for lease in self._leases.values())
        return len(self._leases) > _RECENT_ITEMS or held_bytes > _RECENT_BYTES


class ReadScope:
    """What the requests of one job share. They were all made at one time, and those about one item come together."""

    def __init__(self, name: bytes = b"") -> None:
        self.asked_at_s, self._name = time.monotonic(), name or os.urandom(8)
        self.items, self.web_archives = _Recent(), _Recent()
        # Remembered for longer than the objects' bytes, so that no status is newer than the bytes it stands for.
        self.object_status = lru_cache(_RECENT_STATUSES)(buckets.stat)

    def __reduce__(self) -> tuple[Any, ...]:
        """On a node, a job's requests share a scope that is that node's own."""
        return _scope_named, (self._name,)


_scopes: WeakValueDictionary[bytes, ReadScope] = WeakValueDictionary()


def _scope_named(name: bytes) -> ReadScope:
    with _lock:
        return _scopes.get(name) or _scopes.setdefault(name, ReadScope(name))
