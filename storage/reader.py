"""Reads the bytes behind a media URL, as far as a policy allows."""

import base64
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import unquote, unquote_to_bytes

from ..cache.file_identity import file_identity, is_settled
from ..configs.errors import RequestError
from ..configs.settings import Settings
from .addresses import Segment, is_bucket, is_under, local_path, member_splits, page_url, parse_part, split_part
from .archives import Archive, Place, has_member
from .buckets import is_object
from .content import Content, content_of
from .origins import (
    FileOrigin,
    Lease,
    ReadScope,
    RemoteOrigin,
    file_origin,
    member_origin,
    object_origin,
    placed_origin,
    web_origin,
)
from .redaction import without_secrets
from .segments import read_segment, video_duration_s
from .stores import Changed, StorageError

UPLOAD_ID = re.compile(r"file-[0-9a-f]{1,64}")

_PLAIN_FILE_URL = re.compile(r"file:///[^#\s]*")
_ANY_SCHEME = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,30}:(?=//)|blob:", re.IGNORECASE)
# How PNG, JPEG, GIF, RIFF, BMP, TIFF, ISO media and Matroska files begin in base64.
_BARE_BASE64 = re.compile(r"(iVBOR|[/_]9j[/_]|R0lGO|UklGR|Qk|SUkq|TU0A|AAAA|GkXf)[\w+/=\s-]{40,}", re.ASCII)


class Unreadable(RequestError):
    """The bytes could not be had, which says nothing about what they are."""


@dataclass(frozen=True)
class MediaPolicy:
    """Which files, hosts and objects a request may name. None allows all."""

    folders: tuple[Path, ...] | None
    hosts: tuple[str, ...] | None
    uploads: Path | None = None  # where a URL like `file-1a2b#its name` is found
    prefixes: tuple[str, ...] | None = ()  # of buckets

    @classmethod
    def of(cls, settings: Settings, uploads: Path | None = None) -> Self:
        """A server's."""
        return cls(settings.media_folders, settings.media_hosts, uploads, settings.media_prefixes)


ALLOW_ALL = MediaPolicy(folders=None, hosts=None, prefixes=None)


def media_name(url: str) -> str:
    """Fit for a message: short, and without a URL's password or signature."""
    if not is_local(url.lstrip()):
        url = url.lstrip() if is_bucket(url.lstrip()) else url.strip()
    if _scheme(url) == "data":
        return "a data: URL"
    document, fragment = split_part(url)
    file_id, _, name = document.partition("#")
    if name and UPLOAD_ID.fullmatch(file_id):
        document = name[:-1] if name.endswith("#") and split_part(name[:-1])[1] else name
    elif not is_local(url):
        document, fragment = split_part(without_secrets(url))
    return document[:300] + fragment[:106]


def upload_url(file_id: str, name: str, page: int | None) -> str:
    """A last # keeps a name that ends like a page or a segment from being read as one."""
    url = f"{file_id}#{name}"
    return page_url(url, page) if page else url + "#" * bool(split_part(url)[1])


def is_upload(url: str) -> bool:
    return bool(UPLOAD_ID.fullmatch(url[:100].partition("#")[0]))


def is_local(url: str) -> bool:
    return _scheme(url) not in ("data", "http", "https") and not _ANY_SCHEME.match(url)


def _scheme(url: str) -> str:
    head, colon, _ = url[:6].partition(":")
    return head.lower() if colon else ""


@dataclass(frozen=True)
class MediaReader:
    policy: MediaPolicy
    base: Path  # of relative paths
    held: Mapping[str, Content] = field(default_factory=dict)  # already in memory, by a name that stands as its URL
    scope: ReadScope | None = None
    on_read: Callable[[str, Lease], object] | None = None  # is told what each URL led to
    places: Mapping[str, Place] = field(default_factory=dict)  # of members, by their URLs, as a listing found them

    def for_job(self) -> Self:
        """For many lines that are asked for now: any read from now on may serve them all."""
        return replace(self, scope=ReadScope())

    def read(self, url: str) -> bytes:
        return self.lease(url).content.data

    def lease(self, url: str) -> Lease:
        # Outside a job a lease is one of its own, so that it looks at an archive only once.
        scope = self.scope or ReadScope()
        document, part = self._locate(url, scope)
        if isinstance(part, Segment):
            with self._video(document, scope) as video:
                scope.items.keep(lease := Lease(read_segment(video, part, media_name(url), scope.asked_at_s)))
        else:
            lease = self._held_or_read(document, part, scope)._replace(page=part)
        if self.on_read:
            self.on_read(url, lease)
        return lease

    def duration_s(self, video_url: str) -> float:
        """It takes a pass over the file, which is not held."""
        with self._video(video_url, scope := self.scope or ReadScope()) as video:
            return video_duration_s(video, media_name(video_url), scope.asked_at_s)

    def status(self, url: str) -> str | None:
        """A text that changes whenever the bytes behind the URL do, found without reading them. None if there is none.

        A page, a segment or a member has the status of its file.
        """
        if url in self.held:
            return self.held[url].checksum
        with suppress(RequestError, OSError, ValueError):  # Reading it will say what is wrong.
            if self.policy.folders is None and _PLAIN_FILE_URL.fullmatch(url):  # as nearly all of a million are
                return _file_status(local_path(url))
            if not (is_local(url) or is_bucket(url)):
                return None
            scope = self.scope or ReadScope()
            document = self._locate(url, scope)[0] if "#" in url or url != url.strip() else url
            member = self.places.get(document) or self._find_member(document, scope)
            file = member[0] if member else (self.allowed_object if is_bucket(url) else self._allowed_path)(document)
            if isinstance(file, str):
                return (version := scope.object_status(self.allowed_object(file))).etag and str(tuple(version))
            if isinstance(file, Path):
                return _file_status(file)
        return None

    def locate(self, url: str) -> tuple[str, int | Segment | None]:
        """The URL of the whole file, and the page or segment of it that is named."""
        return self._locate(url, self.scope or ReadScope())

    def _locate(self, url: str, scope: ReadScope) -> tuple[str, int | Segment | None]:
        """Whatever is really so named wins, over stray spaces and over a page."""
        if url in self.held or url in self.places:
            return url, None
        bare = url.lstrip() if _scheme(url.lstrip()) == "data" else url.strip()  # the end of inline data is data
        with self._explaining(bare):
            if bare != url and self._exists(url, scope):
                return url, None
            document, fragment = split_part(bare)
            if not fragment or (document not in self.places and self._exists(bare, scope)):
                return bare, None
        try:
            return document, parse_part(fragment)
        except ValueError as error:
            raise RequestError(f"cannot read {media_name(document)}: {error}", code="media_error") from None

    @contextmanager
    def _explaining(self, url: str) -> Iterator[None]:
        try:
            yield
        except RequestError as error:  # a missing object is the request's fault, as a missing file is
            raise Unreadable(error.message, 400 if error.status == 404 else error.status, error.code) from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            if _BARE_BASE64.fullmatch(url[:1000]) and not self._is_stored(url):
                cause = "it looks like bare base64: put data:;base64, in front of it"
            kind = RequestError if _scheme(url) == "data" else Unreadable
            raise kind(f"cannot read {media_name(url)}: {cause}", code="media_error") from None

    def _held_or_read(self, url: str, page: int | None, scope: ReadScope) -> Lease:
        if url in self.held:
            return Lease(self.held[url])
        with self._explaining(page_url(url, page) if page else url):
            scope.items.keep(lease := self._lease_document(url, scope))
        return lease

    @contextmanager
    def _video(self, url: str, scope: ReadScope) -> Iterator[Archive]:
        """A file or an object is read in place. A fault in the video itself does not make it `Unreadable`."""
        damage = None
        with self._explaining(url):
            video: Archive
            is_whole = url in self.held or url in self.places or not (is_local(url) or is_bucket(url))
            if is_whole or self._find_member(url, scope):
                video = self._held_or_read(url, None, scope).content
            else:
                video = self.allowed_object(url) if is_bucket(url) else self._allowed_path(url)
            try:
                yield video
            except StorageError:
                raise
            except RequestError as error:
                damage = error
        if damage:
            raise damage

    def _lease_document(self, url: str, scope: ReadScope) -> Lease:
        if _scheme(url) == "data":
            return Lease(content_of(_read_inline(url)))
        if (place := self.places.get(url)) and scope.object_status(self.allowed_object(place[0])) == place[1]:
            with suppress(Changed):
                return Lease((origin := placed_origin(place)).read(scope.asked_at_s), origin)
        if not (found := self._find_member(url, scope)):
            return self._lease_whole(url, scope)
        member = member_origin(*found)
        return Lease(member.read(found[0], scope.asked_at_s), member)

    def _lease_whole(self, url: str, scope: ReadScope) -> Lease:
        origin: FileOrigin | RemoteOrigin
        if is_bucket(url):
            origin = object_origin(self.allowed_object(url))
        elif is_local(url):
            origin = file_origin(self._allowed_path(url))
        elif _scheme(url) not in ("http", "https"):
            known = "data:, http:, https:, s3:, gs:, az:, file: or a path"
            raise ValueError(f"the scheme {url.partition(':')[0]}: is not read: use {known}")
        else:
            origin = web_origin(url, media_name(url), self.policy.hosts)
        return Lease(origin.read(scope.asked_at_s), origin)

    def _find_member(self, url: str, scope: ReadScope) -> tuple[Archive, str] | None:
        """None unless the URL names a member. After an upload's id stands only a name to show."""
        splits = [] if _scheme(url) == "data" or self._upload(url) else member_splits(url)
        if not splits or self._is_stored(url):
            return None
        archive_url, name = next((split for split in splits[:0:-1] if self._is_stored(split[0])), splits[0])
        archive: Archive
        if is_bucket(url):
            archive = self.allowed_object(archive_url)
        elif is_local(url):
            archive = self._allowed_path(archive_url)
        else:
            scope.web_archives.keep(whole := self._lease_whole(archive_url, scope))
            archive = whole.content
        may_be_escaped = "%" in name and _scheme(url) in ("file", "http", "https")
        if may_be_escaped and not has_member(archive, name, scope.asked_at_s):
            name = unquote(name, errors="surrogateescape")  # such URLs are often written with escapes
        return archive, name

    def _exists(self, url: str, scope: ReadScope) -> bool:
        """Whether a file, an object or a member has just this name."""
        if self._is_stored(url):
            return True
        found = self._find_member(url, scope)
        return found is not None and has_member(*found, scope.asked_at_s)

    def _is_stored(self, url: str) -> bool:
        """What the policy or the store hides counts as absent."""
        try:
            if is_bucket(url):
                return is_object(self.allowed_object(url))
            if not is_local(url) or self._upload(url):
                return False
            # As it is written, too: resolving `x.tar#member=a/../b.jpg` would lead to a b.jpg beside the archive.
            return self._allowed_path(url).exists() and (self.base / local_path(url)).exists()
        except StorageError as error:
            if error.status == 502:
                raise
        except (OSError, ValueError):
            pass
        return False

    def _upload(self, url: str) -> Path | None:
        return self.policy.uploads / url.partition("#")[0] if self.policy.uploads and is_upload(url) else None

    def _allowed_path(self, url: str) -> Path:
        if upload := self._upload(url):
            return upload
        path = self.base / local_path(url)
        if self.policy.folders is not None:
            path = path.resolve()
            if not any(path.is_relative_to(folder.resolve()) for folder in self.policy.folders):
                raise ValueError("the setting media_folders does not allow its folder")
        return path

    def allowed_object(self, url: str) -> str:
        if self.policy.prefixes is not None and not any(is_under(url, prefix) for prefix in self.policy.prefixes):
            raise ValueError("the setting media_prefixes does not allow it")
        return url


def _file_status(path: Path | str) -> str | None:
    status = os.stat(path)  # noqa: PTH116 (A Path would take five times as long.)
    return str(file_identity(status)) if is_settled(status, time.time_ns()) else None


def _read_inline(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("it has no comma before its data")
    raw = unquote_to_bytes(data)
    is_base64 = header.rpartition(";")[2].strip().lower() == "base64"
    return base64.urlsafe_b64decode(raw + b"==") if is_base64 else raw
