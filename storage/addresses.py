"""How a URL names an object in a bucket, a member of an archive, or a page of a document."""

import posixpath
import re
from itertools import islice
from urllib.parse import unquote

BUCKET_SCHEMES = ("s3://", "gs://", "az://")
ARCHIVE_ENDINGS = (".zip", ".tar")

_MEMBER_MARK = re.compile("#member=")
_MAX_MEMBER_MARKS = 4  # that are tried as the end of an archive's name
_BUCKET = re.compile(r"[A-Za-z0-9$][A-Za-z0-9._-]{0,254}")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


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


def split_page(url: str) -> tuple[str, str | None]:
    """The document, and what stands for its page. This goes by the text alone: a file may really be so named."""
    mark = url.rfind("#")
    return (url[:mark], url[mark + 6 :]) if mark >= 0 and url.startswith("#page=", mark) else (url, None)


def page_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text) or not int(text):
        raise ValueError("#page= takes one page's number, from 1, and nothing else")
    return int(text)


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
