"""Fetches the bytes behind an http or https URL."""

import time
from email.utils import parsedate_to_datetime
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import NamedTuple

import httpx

from ..configs.errors import RequestError
from .limits import check_size

_ATTEMPTS = 3
_MAX_REDIRECTS = 5
_SILENCE_TIMEOUT_S = 15
_DOWNLOAD_TIMEOUT_S = 120
_SETTLED_S = 2


class Version(NamedTuple):
    """By which a server can say that its content is still the same."""

    url: httpx.URL  # after redirects
    etag: bytes


class Download(NamedTuple):
    data: bytes
    version: Version | None


def download(url: str, name: str, allowed_hosts: tuple[str, ...] | None, held: Version | None) -> Download | None:
    """None if the version that is `held` is still the latest.

    Raises ValueError where the URL or its answer is at fault, and RequestError where the network is.
    """
    for attempt in range(_ATTEMPTS):
        if attempt:
            time.sleep(0.25 * 2**attempt)
        try:
            return _follow_redirects(url, allowed_hosts, held)
        except httpx.InvalidURL as error:
            raise ValueError(error) from None
        except httpx.HTTPError as error:
            cause = type(error).__name__  # its text would repeat the whole URL
    raise RequestError(f"cannot download {name}: {cause}", 502, "media_error")


def _follow_redirects(url: str, allowed_hosts: tuple[str, ...] | None, held: Version | None) -> Download | None:
    target = httpx.URL(url)  # the host is checked as the client reads it, since parsers differ on odd URLs
    for _ in range(_MAX_REDIRECTS + 1):
        if allowed_hosts is not None and target.host not in allowed_hosts:
            raise ValueError(f"the setting media_hosts does not allow {target.host}")
        condition = {b"If-None-Match": held.etag} if held and held.url == target else {}
        with _http_client().stream("GET", target, headers=condition, timeout=_SILENCE_TIMEOUT_S) as response:
            if condition and response.status_code == 304:
                return None
            if not response.next_request:
                return Download(_read_response(response), _version(target, response.headers))
            target = response.next_request.url
    raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


@cache
def _http_client() -> httpx.Client:
    """Keeps connections, but no cookies: they would pass from one user's request to another's."""
    return httpx.Client(
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), headers={"User-Agent": "prefill-pool"}
    )


def _version(url: httpx.URL, headers: httpx.Headers) -> Version | None:
    """Only a strong ETag vouches for the bytes. Many are made of a time in whole seconds, so a new one does not."""
    if not (etag := headers.get("etag", "")).startswith('"'):
        return None
    if "last-modified" in headers:
        try:
            age = parsedate_to_datetime(headers["date"]) - parsedate_to_datetime(headers["last-modified"])
        except (KeyError, ValueError, TypeError, OverflowError):
            return None
        if age.total_seconds() < _SETTLED_S:
            return None
    return Version(url, etag.encode(headers.encoding))


def _read_response(response: httpx.Response) -> bytes:
    if response.status_code >= 500 or response.status_code == 429:
        response.raise_for_status()  # worth another attempt
    if not response.is_success:
        raise ValueError(f"the server answered {response.status_code}")
    check_size(int(response.headers.get("content-length", 0)))
    deadline_s, content = time.monotonic() + _DOWNLOAD_TIMEOUT_S, bytearray()
    for piece in response.iter_bytes():
        content += piece
        check_size(len(content))
        if time.monotonic() > deadline_s:
            raise httpx.ReadTimeout("too slow")
    return bytes(content)
