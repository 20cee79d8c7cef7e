"""Reads the bytes behind a media URL, as far as a policy allows."""

import base64
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import unquote, unquote_to_bytes

from ..configs.errors import RequestError
from .content import Content, content_of
from .origins import FileOrigin, WebOrigin, file_origin, web_origin

UPLOAD_ID = re.compile(r"file-[0-9a-f]{1,64}")

_ANY_SCHEME = re.compile(r"(?!file:)[a-z][a-z0-9+.-]{1,30}:(?=//)|blob:", re.IGNORECASE)
# How PNG, JPEG, GIF, RIFF, BMP, TIFF, ISO media and Matroska files begin in base64.
_BARE_BASE64 = re.compile(r"(iVBOR|[/_]9j[/_]|R0lGO|UklGR|Qk|SUkq|TU0A|AAAA|GkXf)[\w+/=\s-]{40,}", re.ASCII)
_RECENT_ITEMS = 64
_RECENT_BYTES = 128 << 20


class Unreadable(RequestError):
    """The bytes could not be had, which says nothing about what they are."""


@dataclass(frozen=True)
class MediaPolicy:
    """Which files and hosts a request may name. None allows all."""

    folders: tuple[Path, ...] | None
    hosts: tuple[str, ...] | None
    uploads: Path | None = None  # where a URL like `file-1a2b#its name` is found


ALLOW_ALL = MediaPolicy(folders=None, hosts=None)


def media_name(url: str) -> str:
    """Fit for a message: short, and without a URL's password or signature."""
    if not is_local(url.lstrip()):
        url = url.strip()
    if _scheme(url) == "data":
        return "a data: URL"
    if _scheme(url) in ("http", "https"):
        scheme, _, rest = url.partition("?")[0].partition("//")
        host, slash, path = rest.partition("/")
        url = f"{scheme}//{host.rpartition('@')[2]}{slash}{path}"
    file_id, _, name = url.partition("#")
    return (name if name and UPLOAD_ID.fullmatch(file_id) else url)[:300]


def is_local(url: str) -> bool:
    return _scheme(url) not in ("data", "http", "https")


def _scheme(url: str) -> str:
    head, colon, _ = url[:6].partition(":")
    return head.lower() if colon else ""


class Lease(NamedTuple):
    """While one is kept, other requests for its file or URL share its content."""

    content: Content
    origin: FileOrigin | WebOrigin | None = None
    page: int | None = None  # that the URL names, from 1; `content` is the whole document all the same


class _Job:
    """Lines that were all asked for at one time. Those about one item come together, so the latest leases are kept."""

    def __init__(self) -> None:
        self.asked_at_s = time.monotonic()
        self._recent: dict[object, Lease] = {}  # by origin, the oldest first
        self._lock = threading.Lock()

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._recent.pop(lease.origin, None)
            self._recent[lease.origin] = lease
            while len(self._recent) > 2 and self._holds_too_much():  # two of any size, for lines that compare them
                del self._recent[next(iter(self._recent))]

    def _holds_too_much(self) -> bool:
        held_bytes = sum(len(lease.content.data) for lease in self._recent.values())
        return len(self._recent) > _RECENT_ITEMS or held_bytes > _RECENT_BYTES


@dataclass(frozen=True)
class MediaReader:
    policy: MediaPolicy
    base: Path  # of relative paths
    held: Mapping[str, Content] = field(default_factory=dict)  # already in memory, by a name that stands as its URL
    job: _Job | None = None

    def for_job(self) -> Self:
        """For many lines that are asked for now: any read from now on may serve them all."""
        return replace(self, job=_Job())

    def read(self, url: str) -> bytes:
        return self.lease(url).content.data

    def lease(self, url: str) -> Lease:
        if url in self.held:
            return Lease(self.held[url])
        url = self._without_stray_spaces(url)
        try:
            lease = self._lease(url, self.job.asked_at_s if self.job else time.monotonic())
        except RequestError as error:
            raise Unreadable(*error.args) from None
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            if is_local(url) and not self._names_file(url):
                cause = _misspelling(url) or cause
            kind = RequestError if _scheme(url) == "data" else Unreadable
            raise kind(f"cannot read {media_name(url)}: {cause}", code="media_error") from None
        if self.job:
            self.job.keep(lease)
        return lease

    def _without_stray_spaces(self, url: str) -> str:
        """A file that is really so named wins, and the end of inline data is data."""
        bare = url.lstrip() if _scheme(url.lstrip()) == "data" else url.strip()
        return url if bare == url or (is_local(url) and self._names_file(url)) else bare

    def _names_file(self, url: str) -> bool:
        try:
            return self._allowed_path(url).exists()
        except (OSError, ValueError):
            return False

    def _lease(self, url: str, asked_at_s: float) -> Lease:
        match _scheme(url):
            case "data":
                return Lease(content_of(_read_inline(url)))
            case "http" | "https":
                site = web_origin(url, self.policy.hosts)
                return Lease(site.read(asked_at_s, media_name(url)), site)
            case _:
                file = file_origin(self._allowed_path(url))
                return Lease(file.read(asked_at_s), file)

    def _allowed_path(self, url: str) -> Path:
        if self.policy.uploads and UPLOAD_ID.fullmatch(file_id := url[:100].partition("#")[0]):
            return self.policy.uploads / file_id
        if _scheme(url) == "file":
            url = unquote(url[5:].removeprefix("//").removeprefix("localhost"), errors="surrogateescape")
        path = self.base / url
        if self.policy.folders is not None:
            path = path.resolve()
            if not any(path.is_relative_to(folder.resolve()) for folder in self.policy.folders):
                raise ValueError("the setting media_folders does not allow its folder")
        return path


def _misspelling(url: str) -> str | None:
    """What is wrong with a URL that was taken for a path, but cannot have been meant as one."""
    if scheme := _ANY_SCHEME.match(url):
        return f"the scheme {scheme[0]} is not read: use data:, http:, https:, file: or a path"
    if _BARE_BASE64.fullmatch(url[:1000]):
        return "it looks like bare base64: put data:;base64, in front of it"
    return None


def _read_inline(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("it has no comma before its data")
    raw = unquote_to_bytes(data)
    is_base64 = header.rpartition(";")[2].strip().lower() == "base64"
    return base64.urlsafe_b64decode(raw + b"==") if is_base64 else raw
