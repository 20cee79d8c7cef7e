"""Reads the bytes behind a media URL, as far as a policy allows."""

import base64
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from ..configs.errors import RequestError
from .limits import check_size

UPLOAD_ID = re.compile(r"file-[0-9a-f]{1,64}")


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
                    from .downloads import download  # its HTTP client is slow to import

                    return download(url, media_name(url), self.policy.hosts)
                case "file":
                    path = url[5:].removeprefix("//").removeprefix("localhost")
                    return self._read_file(self.base / unquote(path, errors="surrogateescape"))
                case _:
                    return self._read_file(self.base / url)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise RequestError(f"cannot read {media_name(url)}: {cause}", code="media_error") from None

    def _read_file(self, path: Path) -> bytes:
        if self.policy.folders is not None:
            path = path.resolve()
            if not any(path.is_relative_to(folder.resolve()) for folder in self.policy.folders):
                raise ValueError("the setting media_folders does not allow its folder")
        return _read_regular_file(path)


def _read_regular_file(path: Path) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValueError("it is not a file")
    check_size(status.st_size)
    return path.read_bytes()


def _read_inline(url: str) -> bytes:
    header, comma, data = url.partition(",")
    if not comma:
        raise ValueError("it has no comma before its data")
    raw = unquote_to_bytes(data)
    return base64.urlsafe_b64decode(raw + b"==") if header.lower().endswith(";base64") else raw
