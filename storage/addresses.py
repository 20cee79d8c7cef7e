"""How a URL names an object in a bucket, a member of an archive, a page of a document, or a segment of a video."""

import math
import posixpath
import re
from itertools import islice
from typing import NamedTuple
from urllib.parse import unquote

BUCKET_SCHEMES = ("s3://", "gs://", "az://")
ARCHIVE_ENDINGS = (".zip", ".tar")

_MEMBER_MARK = re.compile("#member=")
_MAX_MEMBER_MARKS = 4  # that are tried as the end of an archive's name
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]{0,254}")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_TIME = r"(?:(?:([0-9]{1,4}):)?([0-5]?[0-9]):)?([0-9]{1,9}(?:\.[0-9]{0,9})?)"  # hours, minutes and seconds
_SEGMENT = re.compile(rf"#t=(?:npt:)?(?=.)(?:{_TIME})?(?:,{_TIME})?")


class Segment(NamedTuple):
    """A stretch of a video, as W3C's media fragments name it."""

    start_s: float
    end_s: float = math.inf

    @property
    def fragment(self) -> str:
        return "#t=" + ",".join(f"{time_s:.3f}".rstrip("0").rstrip(".") for time_s in self if time_s < math.inf)


def is_bucket(url: str) -> bool:
    return url[:5].lower() in BUCKET_SCHEMES


def member_url(archive_url: str, member: str) -> str:
    return f"{archive_url}#member={member}"


def page_url(document_url: str, page: int) -> str:
    return f"{document_url}#page={page}"


def beside(object_url: str, relative: str) -> str:
    """The URL that a relative name stands for within an object. A member's name stays as it is."""
    scheme, _, rest = object_url.partition("://")
    bucket, _, key = rest.partition("/")
    path, mark, member = relative.partition("#member=")
    return f"{scheme}://{bucket}{posixpath.normpath(posixpath.join('/', posixpath.dirname(key), path))}{mark}{member}"


def split_part(url: str) -> tuple[str, str]:
    """The file, and any fragment that names a page or a segment. It goes by the text: a file may really be so named."""
    mark = url.rfind("#")
    return (url[:mark], url[mark:]) if mark >= 0 and url.startswith(("#page=", "#t="), mark) else (url, "")


def parse_part(fragment: str) -> int | Segment:
    """A page's number, or a segment."""
    if fragment.startswith("#page="):
        if not re.fullmatch("[0-9]{1,9}", text := fragment.removeprefix("#page=").strip()) or not int(text):
            raise ValueError("#page= takes one page's number, from 1, and nothing else")
        return int(text)
    if found := _SEGMENT.fullmatch(fragment):
        start, end = found.groups()[:3], found.groups()[3:]
        if (segment := Segment(_seconds(*start), _seconds(*end) if end[2] else math.inf)).start_s < segment.end_s:
            return segment
    raise ValueError("#t= takes a start and a later end, such as #t=60,70 or #t=1:00,1:10")


def _seconds(hours: str | None, minutes: str | None, seconds: str | None) -> float:
    return round(3600 * int(hours or 0) + 60 * int(minutes or 0) + float(seconds or 0), 3)


def member_splits(url: str) -> list[tuple[str, str]]:
    """Each way to read the URL as an archive and its member, with the shortest archive first."""
    return [(url[: mark.start()], url[mark.end() :]) for mark in islice(_MEMBER_MARK.finditer(url), _MAX_MEMBER_MARKS)]


def local_path(url: str) -> str:
    if url[:5].lower() != "file:":
        return url
    return unquote(url[5:].removeprefix("//").removeprefix("localhost"), errors="surrogateescape")


def split_bucket(url: str) -> tuple[str, str]:
    """Gives ("s3://bucket", "its/key"), without a slash at the end. A key is literal: nothing in it is an escape."""
    bucket, _, key = url[5:].partition("/")
    if not is_bucket(url):
        raise ValueError("it does not start with s3://, gs:// or az://")
    if not _BUCKET.fullmatch(bucket):
        raise ValueError("it names no bucket: write s3://BUCKET/KEY, and give credentials in the environment")
    if fault := key_fault(url):
        raise ValueError(fault)
    return url[:5].lower() + bucket, key.removesuffix("/")


def key_fault(url: str) -> str | None:
    """Why the client cannot read an object that a store may well hold."""
    key = url[5:].partition("/")[2]
    if key and {"", ".", ".."} & {*key.removesuffix("/").split("/")}:
        return "a key with a doubled slash, or with . or .. as a folder, is not supported"
    return "a key must be UTF-8 without control characters" if _CONTROL_CHARACTER.search(key) else None


def is_under(url: str, prefix_url: str) -> bool:
    (bucket, key), (prefix_bucket, prefix) = split_bucket(url), split_bucket(prefix_url)
    return bucket == prefix_bucket and (not prefix or f"{key}/".startswith(f"{prefix}/"))
