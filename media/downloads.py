"""Fetches the bytes behind an http or https URL."""

import time
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from ..configs.errors import RequestError
from .limits import check_size

_ATTEMPTS = 3
_MAX_REDIRECTS = 5
_SILENCE_TIMEOUT_S = 15
_DOWNLOAD_TIMEOUT_S = 120


def download(url: str, name: str, allowed_hosts: tuple[str, ...] | None) -> bytes:
    """Raises ValueError where the URL or its answer is at fault, and RequestError where the network is."""
    for attempt in range(_ATTEMPTS):
        if attempt:
            time.sleep(0.25 * 2**attempt)
        try:
            return _follow_redirects(url, allowed_hosts)
        except httpx.InvalidURL as error:
            raise ValueError(error) from None
        except httpx.HTTPError as error:
            cause = type(error).__name__  # its text would repeat the whole URL
    raise RequestError(f"cannot download {name}: {cause}", 502, "media_error")


def _follow_redirects(url: str, allowed_hosts: tuple[str, ...] | None) -> bytes:
    target = httpx.URL(url)  # the host is checked as the client reads it, since parsers differ on odd URLs
    for _ in range(_MAX_REDIRECTS + 1):
        if allowed_hosts is not None and target.host not in allowed_hosts:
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
