"""Objects in S3, Google Cloud Storage and Azure. Every function here raises StorageError when it fails."""

import os
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple

from ..configs.files import replacing
from .addresses import split_bucket
from .content import check_size
from .stores import Changed, StorageError, call, failing_as, s3_bucket

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ObjectStore

_PAGE_KEYS = 1000
_PIECE_BYTES = 16 << 20  # of a download or an upload
_MAX_PARTS = 10_000  # S3's limit
_CONTENT_TYPES = {  # of what the commands write
    ".csv": "text/csv; charset=utf-8",
    ".doctags": "text/plain; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".jsonl": "application/x-ndjson",
    ".md": "text/markdown; charset=utf-8",
    ".parquet": "application/vnd.apache.parquet",
    ".txt": "text/plain; charset=utf-8",
}


class Version(NamedTuple):
    etag: str | None
    size_bytes: int


def list_objects(prefix_url: str, after_url: str | None = None) -> Iterator[str]:
    """The URL of each object under the prefix, which is taken as a folder, in the order of their keys."""
    with failing_as("list", prefix_url):
        bucket, prefix = split_bucket(prefix_url)
    after = after_url and after_url[len(bucket) + 1 :]
    for found, following in pairwise(chain(_listing(prefix_url, bucket, after), [None])):
        assert found
        key, size_bytes = found
        # Consoles make an empty object for each folder. Its key ends in a slash, which obstore drops.
        is_folder = key.endswith("/") or (following and following[0].startswith(f"{key}/"))
        if key != prefix and (size_bytes or not is_folder):
            yield f"{bucket}/{key}"


def _listing(prefix_url: str, bucket: str, last_key: str | None) -> Iterator[tuple[str, int]]:
    """Each key under the prefix that comes after `last_key`, with its size."""
    keys = None

    def start(store: "ObjectStore", prefix: str) -> Iterator[tuple[str, int]]:
        if s3 := s3_bucket(bucket):
            return s3.listing(prefix and f"{prefix}/", last_key)
        pages = store.list(prefix or None, offset=last_key, chunk_size=_PAGE_KEYS)
        return ((found["path"], found["size"]) for page in pages for found in page)

    def next_page(store: "ObjectStore", prefix: str) -> list[tuple[str, int]]:
        nonlocal keys
        # A listing that has failed is over, so the next attempt starts a new one after the last key.
        current, keys = keys or start(store, prefix), None
        page = list(islice(current, _PAGE_KEYS))
        keys = current
        return page

    while page := call("list", prefix_url, next_page):
        yield from page
        last_key = page[-1][0]


def is_object(url: str) -> bool:
    try:
        if url.endswith("/") or "/" not in url[5:]:
            return False
        stat(url)
    except StorageError as error:
        if error.status != 404:
            raise
        return False
    return True


def stat(url: str) -> Version:
    return call("read", url, lambda store, key: _version(store.head(_object_key(url, key))))


def fetch(url: str, held: Version | None = None) -> tuple[bytes, Version] | None:
    """A whole object within the limit on media. None if the version that is `held` is still the latest."""

    def get(store: "ObjectStore", key: str) -> tuple[bytes, Version]:
        result = store.get(_object_key(url, key))
        version = _version(result.meta)
        check_size(version.size_bytes)
        return bytes(result.bytes()), version

    return None if held and held.etag and stat(url) == held else call("read", url, get)


def read_range(url: str, version: Version, start: int, size_bytes: int) -> bytes:
    """Gives fewer bytes only at the object's end. Raises Changed if the object is no longer at that version."""

    def get(store: "ObjectStore", key: str) -> bytes:
        result = store.get(key, options={"range": (start, end), "if_match": version.etag})
        if _version(result.meta) != version:  # not every store heeds If-Match
            raise Changed
        return bytes(result.bytes())

    end = min(start + size_bytes, version.size_bytes)
    return call("read", url, get) if start < end else b""


def download(url: str, path: Path) -> None:
    """Copies an object of any size. The path gets one whole version of it, or stays as it was."""
    with failing_as("download", url), replacing(path) as draft, draft.open("wb") as file:
        version = stat(url)
        for start in range(0, version.size_bytes, _PIECE_BYTES):
            file.write(read_range(url, version, start, _PIECE_BYTES))


def upload(path: Path, url: str) -> None:
    """The object appears whole or not at all. A large file goes in parts."""

    def put(store: "ObjectStore", key: str) -> None:
        with path.open("rb") as file:  # anew for each attempt
            store.put(_object_key(url, key), file, attributes=attributes, chunk_size=part_bytes, max_concurrency=4)

    attributes = {"Content-Type": _CONTENT_TYPES.get(PurePosixPath(url).suffix.lower(), "application/octet-stream")}
    with failing_as("write", url):
        with path.open("rb") as file:  # so that a fault of the file is not taken for the store's
            part_bytes = max(_PIECE_BYTES, os.fstat(file.fileno()).st_size // _MAX_PARTS + 1)
        call("write", url, put)


def _object_key(url: str, key: str) -> str:
    if not key or url.endswith("/"):
        raise ValueError("it names a bucket or a folder, not an object")
    return key


def _version(meta: "ObjectMeta") -> Version:
    return Version(meta["e_tag"], meta["size"])
