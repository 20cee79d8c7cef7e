"""Reads the bytes behind a media URL, as far as a policy allows."""

import base64
import re
import stat
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import httpx

from ..configs.errors import RequestError

MAX_MEDIA_BYTES = 1 << 30  # of a file, and of all that one request names
UPLOAD_ID = re.compile(r"file-[0-9a-f]{1,64}")
_ATTEMPTS = 3
_MAX_REDIRECTS = 5
_SILENCE_TIMEOUT_S = 15
_DOWNLOAD_TIMEOUT_S = 120


@dataclass(frozen=True)
class MediaPolicy:
    """Which files and hosts a request may name. None allows all."""

    folders: tuple[Path, ...] | None
    hosts: tuple[str, ...] | None
    uploads: Path | None = None  # where a URL like `file-1a2b#its name` is found


ALLOW_ALL = MediaPolicy(folders=None, hosts=None)


def media_name(url: str) -> str:
    """Fit for a message: short, and without a URL's password or signature."""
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


@dataclass(frozen=True)
class MediaReader:
    policy: MediaPolicy
    base: Path  # of relative paths
    held: Mapping[str, bytes] = field(default_factory=dict)  # already in memory, by a name that stands as its URL

    def read(self, url: str) -> bytes:
        if url in self.held:
            return self.held[url]
        try:
            if self.policy.uploads and UPLOAD_ID.fullmatch(file_id := url[:100].partition("#")[0]):
                return _read_regular_file(self.policy.uploads / file_id)
            match _scheme(url):
                case "data":
                    return _read_inline(url)
                case "http" | "https":
                    return self._download(url)
                case "file":
                    path = url[5:].removeprefix("//").removeprefix("localhost")
                    return self._read_file(self.base / unquote(path, errors="surrogateescape"))
                case _:
                    return self._read_file(self.base / url)
        except httpx.HTTPError as error:  # its text would repeat the whole URL
            raise RequestError(
                f"cannot download {media_name(url)}: {type(error).__name__}", 502, "media_error"
            ) from None
        except (OSError, ValueError, httpx.InvalidURL) as error:
            cause = getattr(error, "strerror", None) or error
            raise RequestError(f"cannot read {media_name(url)}: {cause}", code="media_error") from None

    def _read_file(self, path: Path) -> bytes:
        if self.policy.folders is not None:
            path = path.resolve()
            if not any(path.is_relative_to(folder.resolve()) for folder in self.policy.folders):
                raise ValueError("the setting media_folders does not allow its folder")
        return _read_regular_file(path)

    def _download(self, url: str) -> bytes:
        for attempt in range(_ATTEMPTS - 1):
            try:
                return self._follow_redirects(url)
            except httpx.HTTPError:
                time.sleep(0.5 * 2**attempt)
        return self._follow_redirects(url)

    def _follow_redirects(self, url: str) -> bytes:
        target = httpx.URL(url)  # the host is checked as the client reads it, since parsers differ on odd URLs
        for _ in range(_MAX_REDIRECTS + 1):
            if self.policy.hosts is not None and target.host not in self.policy.hosts:
                raise ValueError(f"the setting media_hosts does not allow {target.host}")
            with _http_client().stream("GET", target, timeout=_SILENCE_TIMEOUT_S) as response:
                if not response.next_request:
                    return _read_response(response)
                target = response.next_request.url
        raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


@cache
def _http_client() -> httpx.Client:
    """Keeps connections, but no cookies: they would pass from one user's request to another's."""
    return httpx.Client(
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), headers={"User-Agent": "prefill-pool"}
    )


def _read_regular_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file")
    _check_size(status.st_size)
    return path.read_bytes()


def _read_inline(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("it has no comma before its data")
    raw = unquote_to_bytes(data)
    return base64.urlsafe_b64decode(raw + b"==") if header.lower().endswith(";base64") else raw


def _read_response(response: httpx.Response) -> bytes:
    if response.status_code >= 500 or response.status_code == 429:
        response.raise_for_status()  # worth another attempt
    if not response.is_success:
        raise ValueError(f"the server answered {response.status_code}")
    _check_size(int(response.headers.get("content-length", 0)))
    deadline_s, content = time.monotonic() + _DOWNLOAD_TIMEOUT_S, bytearray()
    for piece in response.iter_bytes():
        content += piece
        _check_size(len(content))
        if time.monotonic() > deadline_s:
            raise httpx.ReadTimeout("too slow")
    return bytes(content)


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_MEDIA_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_MEDIA_BYTES >> 20} MiB")
