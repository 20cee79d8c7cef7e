"""Calls to an object store: its client, and how long it is waited for."""

import math
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, TypeVar

from ..cache.schema.keys import digest
from ..configs.errors import RequestError
from .addresses import is_bucket, split_bucket
from .redaction import without_secrets
from .retries import attempts
from .s3 import S3Bucket
from .store_faults import Changed as Changed
from .store_faults import Fault, diagnose

if TYPE_CHECKING:
    from obstore.store import ObjectStore

T = TypeVar("T")

_PATIENCE_S = 60.0
_CREDENTIALS_PATIENCE_S = 3.0  # nearly always they were forgotten
_FIRST_PAUSE_S = 0.06
_SILENCE_TIMEOUT_S = 15.0
_VARIABLES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}  # how their names start, by scheme
_ENDPOINT = re.compile(
    r"https?://([\w.~%!$&*+,;=:-]+@)?([\w.-]+|\[[0-9a-f:.]+\])(:\d{1,5})?(/[\w./~%-]*)?", re.ASCII | re.I
)
_NAMES_A_STORE = re.compile("ENDPOINT|ACCOUNT_NAME|BASE_URL|EMULATOR")  # of a variable
_LOOPBACK = re.compile(r"[/@](([\w.-]+\.)?localhost|127\.|0\.0\.0\.0|\[::1?\])", re.IGNORECASE)
_s3_lock = threading.Lock()

_Variables = tuple[tuple[str, str], ...]


class StorageError(RequestError):
    """A bucket or an archive failed. The message names the URL and the cause, and holds no secret.

    Its status is 404 where there is no such object, 502 where the store is away, and otherwise 400.
    """


class _Outage:
    """A store's failures. All calls to a bucket share them, so that a dead store is waited for only once."""

    def __init__(self) -> None:
        self.began_s, self.seen_s, self.rests_until_s, self.cause = math.inf, -math.inf, -math.inf, ""

    def note(self, tried_at_s: float, cause: str, patience_s: float) -> None:
        now_s = time.monotonic()
        if tried_at_s - self.seen_s > _PATIENCE_S:  # nobody has asked for long, so this is another outage
            self.began_s = tried_at_s
        self.seen_s, self.cause = now_s, cause
        if now_s - self.began_s > patience_s:
            # Each call now gets one attempt. Where even that is slow to fail, most calls are spared it.
            self.rests_until_s = now_s + min(2 * (now_s - tried_at_s), _PATIENCE_S / 2)

    def end(self) -> None:
        self.seen_s = self.rests_until_s = -math.inf


@contextmanager
def failing_as(verb: str, url: str) -> Iterator[None]:
    """Turns the block's errors into a StorageError that says "cannot VERB URL: CAUSE"."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename and is_bucket(url) else ""
        raise _error(verb, url, f"{error.strerror or error}{place}") from None
    except ValueError as error:
        raise _error(verb, url, str(error)) from None


def call(verb: str, url: str, action: "Callable[[ObjectStore, str], T]") -> T:
    """Runs `action(store, key)` until it works or patience ends. Changed is the one other error that it raises."""
    from obstore.exceptions import BaseError, PreconditionError

    with failing_as(verb, url):
        bucket, key = split_bucket(url)
        variables, s3 = _variables(bucket), s3_bucket(bucket)
        region = s3 and s3.region
        store, outage = _connect(bucket, verb == "write", variables, region)
    if (asked_at_s := time.monotonic()) < outage.rests_until_s:
        raise _error(verb, url, outage.cause, 502)
    for _ in attempts(_FIRST_PAUSE_S):
        tried_at_s = time.monotonic()
        try:
            result = action(store, key)
            outage.end()
            return result
        except (PreconditionError, Changed):
            raise Changed from None
        except (BaseError, OSError) as error:
            fault = diagnose(error, verb, key)
        except ValueError as error:
            fault = Fault(_redacted(error, variables), 400)
        if s3 and fault.may_be_elsewhere:
            s3.locate()
            if s3.region != region:  # This happens once for a bucket.
                return call(verb, url, action)
        if fault.status != 502:
            outage.end()
            break
        patience_s = _CREDENTIALS_PATIENCE_S if fault.lacks_credentials else _PATIENCE_S
        outage.note(tried_at_s, fault.cause, patience_s)
        if time.monotonic() - min(asked_at_s, outage.began_s) > patience_s:
            break
    raise _error(verb, url, fault.cause, fault.status)


def s3_bucket(bucket: str) -> S3Bucket | None:
    """The bucket as AWS's own library reaches it, or None for a bucket in another cloud."""
    with _s3_lock:  # All threads must share one, since it learns the region.
        return _s3_bucket(bucket, _variables(bucket)) if bucket.startswith("s3:") else None


def whereabouts(origin: str) -> str:
    """A hash of what a bucket's or a host's name leads to on this machine, to be compared with another machine's."""
    endpoints = [origin]
    if is_bucket(origin):
        endpoints = sorted(value for name, value in _variables(origin) if _NAMES_A_STORE.search(name))
        with suppress(ValueError):  # A read will say what is wrong with the profile.
            endpoints = [s3.endpoint or ""] if (s3 := s3_bucket(origin)) else endpoints
    machine = socket.gethostname() if any(map(_LOOPBACK.search, endpoints)) else ""
    return digest(*(endpoint.rstrip("/") for endpoint in endpoints), machine)[:16]


def _variables(bucket: str) -> _Variables:
    return tuple((name, os.environ[name]) for name in os.environ if name.startswith(_VARIABLES[bucket[:2]]))


@lru_cache(maxsize=64)
def _s3_bucket(bucket: str, variables: _Variables) -> S3Bucket:
    return S3Bucket(bucket.removeprefix("s3://"), dict(variables), _SILENCE_TIMEOUT_S)


@lru_cache(maxsize=64)
def _connect(bucket: str, writes: bool, variables: _Variables, region: str | None) -> "tuple[ObjectStore, _Outage]":
    """A bucket's client, and the record of its failures. `region` only keys the cache."""
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    for name, value in variables:
        _check_variable(name, value)
    options = s3.store_options() if (s3 := s3_bucket(bucket)) else {}
    for name, variable in {"endpoint": "AWS_ENDPOINT_URL", "region": "AWS_REGION"}.items():
        if name in options:  # It may come from a profile.
            _check_variable(variable, options[name])
    silence = timedelta(seconds=_SILENCE_TIMEOUT_S * (8 if writes else 1))  # a store is silent while a part is sent
    try:
        store = from_url(
            bucket,
            client_options={"allow_http": True, "read_timeout": silence, "timeout": timedelta(minutes=10)},
            # Only the client can repeat one part of an upload. All else is repeated by `call`.
            retry_config={"max_retries": 10 if writes else 0, "retry_timeout": timedelta(seconds=_PATIENCE_S / 4)},
            **options,
        )
    except (BaseError, ValueError) as error:
        raise ValueError(f"its store is not set up: {_redacted(error, variables)}") from None
    return store, _Outage()


def _check_variable(name: str, value: str) -> None:
    """Refuses the values on which the client would panic, and which it may print."""
    if re.fullmatch(r"AWS_ENDPOINT(_URL(_S3)?)?|AZURE_(STORAGE_)?ENDPOINT", name) and not _ENDPOINT.fullmatch(value):
        raise ValueError(f"{name} must be a URL like http://HOST:PORT or https://HOST")
    if re.fullmatch(r"AWS_(ACCESS_KEY_ID|SESSION_TOKEN|(DEFAULT_)?REGION)", name) and re.search("[^!-~]", value):
        raise ValueError(f"{name} holds a line break, a space or a letter that is not ASCII")


def _redacted(error: Exception, variables: _Variables) -> str:
    """The first line of an error from before any request, with the variables' names in place of their values."""
    text = str(error)
    for name, value in sorted(variables, key=lambda variable: -len(variable[1])):
        text = text.replace(value, f"${name}") if len(value) > 3 else text
    return re.sub(r'"[^"]*"', '"..."', text.partition("\n")[0])[:300]


def _error(verb: str, url: str, cause: str, status: int = 400) -> StorageError:
    name = without_secrets(url) if is_bucket(url) else url
    return StorageError(f"cannot {verb} {name[:300]}: {cause}", status, "media_error")
