"""Fetches the bytes behind an http or https URL.

Downloads run on an event loop of their own, since a blocking client has no deadline for a host that drips its headers.
"""

import asyncio
import logging
import os
import threading
import time
import zlib
from collections.abc import AsyncIterator
from email.utils import parsedate_to_datetime
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from itertools import islice
from typing import NamedTuple

import httpx

from ..configs.errors import RequestError
from .content import check_inflated_size, check_size
from .retries import attempts

_ATTEMPTS, _FIRST_PAUSE_S = 3, 0.5
_MAX_REDIRECTS = 5
_SILENCE_TIMEOUT_S = 15
_DOWNLOAD_TIMEOUT_S = 120  # for all attempts and redirects together
_SETTLED_S = 2
_THREAD_NAME = "prefill-pool downloads"
_INFLATABLE = ("gzip", "x-gzip", "deflate")
_COMPRESSIONS = (*_INFLATABLE, "br", "zstd", "compress")  # Other encodings, such as "UTF-8", are mislabelled files.
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_INFLATE_STEP_BYTES = 16 << 10  # Deflate expands about 1,000-fold at most.

# httpx logs the whole URL of each request, with its password and signature.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != _THREAD_NAME)


class Version(NamedTuple):
    """What a server is sent, so that it can say that its content is still the same."""

    url: httpx.URL  # after redirects
    etag: bytes


Download = tuple[bytes, Version | None]


def download(url: str, name: str, allowed_hosts: tuple[str, ...] | None, held: Version | None) -> Download | None:
    """The bytes and their version, or None if the version that is `held` is still the latest.

    Raises ValueError where the URL or its answer is at fault, and RequestError where the network is.
    """
    loop, client = _loop_and_client(os.getpid())
    deadline_s = time.monotonic() + _DOWNLOAD_TIMEOUT_S
    for _ in islice(attempts(_FIRST_PAUSE_S), _ATTEMPTS):
        attempt = asyncio.wait_for(_follow_redirects(client, url, allowed_hosts, held), deadline_s - time.monotonic())
        try:
            return asyncio.run_coroutine_threadsafe(attempt, loop).result()
        except httpx.InvalidURL:  # Its text would quote the start of a password as the port.
            raise ValueError("it is not a valid URL. In a password, write / as %2F, ? as %3F and # as %23") from None
        except TimeoutError:
            cause = f"Timeout after {_DOWNLOAD_TIMEOUT_S} s"
            break
        except httpx.HTTPStatusError as error:
            cause = f"the server answered {error.response.status_code}"
        except httpx.HTTPError as error:
            cause = type(error).__name__  # its text would repeat the whole URL
    raise RequestError(f"cannot download {name}: {cause}", 502, "media_error")


@cache
def _loop_and_client(pid: int) -> tuple[asyncio.AbstractEventLoop, httpx.AsyncClient]:
    """Each process has its own loop and client, since a fork copies no thread.

    The client keeps connections, but no cookies: they would pass from one user's request to another's.
    """
    headers = {"User-Agent": "prefill-pool", "Accept-Encoding": "identity"}
    client = httpx.AsyncClient(cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])), headers=headers)
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop, client


async def _follow_redirects(
    client: httpx.AsyncClient, url: str, allowed_hosts: tuple[str, ...] | None, held: Version | None
) -> Download | None:
    target = httpx.URL(url)  # the host is checked as the client reads it, since parsers differ on odd URLs
    for _ in range(_MAX_REDIRECTS + 1):
        if allowed_hosts is not None and target.host not in allowed_hosts:
            raise ValueError(f"the setting media_hosts does not allow {target.host}")
        condition = {b"If-None-Match": held.etag} if held and held.url == target else {}
        async with client.stream("GET", target, headers=condition, timeout=_SILENCE_TIMEOUT_S) as response:
            if condition and response.status_code == 304:
                return None
            if not response.next_request:
                return await _read_response(response), _version(target, response.headers)
            target = response.next_request.url
    raise ValueError(f"more than {_MAX_REDIRECTS} redirects")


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


async def _read_response(response: httpx.Response) -> bytes:
    if response.status_code >= 500 or response.status_code in (408, 429):
        response.raise_for_status()  # worth another attempt
    if not response.is_success:
        raise ValueError(f"the server answered {response.status_code}")
    check_size(int(response.headers.get("content-length", 0)))
    encodings = map(str.lower, response.headers.get_list("content-encoding", split_commas=True))
    compression = ", ".join(encoding for encoding in encodings if encoding in _COMPRESSIONS)
    if compression and compression not in _INFLATABLE:
        raise ValueError(f"its Content-Encoding is {compression[:40]}, and only one layer of gzip or deflate is read")
    content = bytearray()
    async for piece in _inflated(response) if compression else response.aiter_raw():
        content += piece
        check_size(len(content))
    return bytes(content)


async def _inflated(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx would expand whatever has arrived in one step, and would take a stream that is cut short for whole."""
    inflater, size_bytes = zlib.decompressobj(_GZIP_OR_ZLIB), 0
    async for packed in response.aiter_raw(_INFLATE_STEP_BYTES):
        while packed:
            if inflater.eof:  # A gzip file may have several members.
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            try:
                piece, packed = inflater.decompress(packed), inflater.unused_data
            except zlib.error:
                raise ValueError("it is not compressed as its Content-Encoding says, or is damaged") from None
            check_inflated_size(size_bytes := size_bytes + len(piece), "reply")
            yield piece
    if not inflater.eof:
        raise ValueError("its compressed data are cut short")
