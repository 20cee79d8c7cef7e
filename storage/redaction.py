"""The one rule for which parts of a URL may be secret. Names, messages and the gallery all follow it.

A signature may go by any name, so a web URL keeps only what is known to be harmless. A key or a member's name is
literal and may hold any sign, so it loses only the parameters that are known to be credentials.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from .addresses import is_bucket

_SCHEME = r"[a-z][a-z0-9+.-]{1,30}:"
_START = re.compile(rf"(?:blob:)?(?:{_SCHEME})?[/\\]*", re.I)
_HOST = r"(?:[\w.-]+|\[[0-9a-f:.]+\])"
# What precedes the first slash may be only the start of a password that holds one, unless it looks like this.
_SURE_HOST = re.compile(r"[^:@]*|(?:.*@)?(?:[\w-]+(?:\.[\w-]+)+\.?|localhost|\[[0-9a-f:.]+\])(?::\d{0,5})?", re.I)
_POSSIBLE_HOST = re.compile(rf"(?:.*@)?{_HOST}(?::\d{{1,5}})?", re.I)
_UP_TO_A_LATER_HOST = re.compile(rf".*@(?={_HOST}(?::\d+)?/)", re.I | re.S)
_INNER_LOGIN = re.compile(r"(?<=://)[^/]*@")  # of a URL in a proxy's path
_PATH_PARAMETER = re.compile(r";([^/;=]*=[^/;]*)")

_CREDENTIAL = r"x-(?:amz|goog)-[\w-]+|sig|[\w-]{0,40}(?:signature|token|secret|password|sessionid|keyid|api_?key)"
_CREDENTIALS = re.compile(rf"(?:[?#](?:[^#?\s]*&)?|[;&])(?:{_CREDENTIAL})=[^#\s]*", re.I)
_PLAIN_PARAMETER = re.compile(
    r"(?:id|sku|name|file|v|w|h|q|width|height|size|quality|format|fit)=(?:[\w.,/+-]|%20|%2f){0,100}"
    r"|(?![\w-]*(?:auth|code|key|otp|pass|pin|pw|secret|sess|sid|sig|token))[\w-]{1,30}=[\d.,]{1,8}",
    re.I,
)

_URL_IN_TEXT = re.compile(
    rf"(?!file:){_SCHEME}(?:\\?/){{2}}"
    r"(?:(?:(?!://)[^?#\n\"<>]){0,2000}(?=\?[\w-]+=)"  # A path may hold spaces, where a query shows that it goes on.
    rf"|(?:(?![,;|]{_SCHEME}//)[^\s?#\"<>])*)"
    r"(?:[?#][^\s\"<>]*)?(?<![.,;)\]'\\])",
    re.I,
)
_MAX_NAME_CHARACTERS = 4000  # that are searched for secrets, since a request may hold a URL of megabytes


class _Parts(NamedTuple):
    """What is harmless in a URL."""

    address: str  # up to the query
    query: str = ""  # with its question mark
    place: str = ""  # the member, page or segment, with its hash sign


def without_secrets(url: str) -> str:
    """The name of a web or bucket URL. It has no query, so it ends as the name of its file does."""
    parts = _harmless_parts(url[:_MAX_NAME_CHARACTERS])
    return parts.address + parts.place


def redacted(url: str) -> str:
    """A web or bucket URL with all that is harmless in it. It equals `url` unless that may hold a secret."""
    return "".join(_harmless_parts(url))


def redact_within(text: str, mark: Callable[[str], str]) -> str:
    """Redacts each URL in a text. `mark` is given what had a secret, and returns what is to follow its remains."""

    def replace(found: re.Match[str]) -> str:
        return found[0] if (rest := redacted(found[0])) == found[0] else rest + mark(found[0])

    # The second pass is for an address that is written without its scheme.
    return _CREDENTIALS.sub(lambda found: mark(found[0]), _URL_IN_TEXT.sub(replace, text))


def _harmless_parts(url: str) -> _Parts:
    start = _START.match(url)
    assert start
    if is_bucket(url):
        rest = url[5:].rpartition("@")[2] if {":", "@"} & {*url[5:].partition("/")[0]} else url[5:]
        return _Parts(url[:5] + _CREDENTIALS.sub("", rest))
    rest, member_mark, member = url[start.end() :].partition("#member=")
    rest, _, fragment = _without_login(rest).partition("#")
    path, question_mark, query = rest.partition("?")
    path = _PATH_PARAMETER.sub(lambda found: found[0] if _PLAIN_PARAMETER.fullmatch(found[1]) else "", path)
    plain = "&".join(filter(_PLAIN_PARAMETER.fullmatch, query.split("&")))
    page = re.search(r"(?:^|#)(page=\d+|t=(?:npt:)?[\d:.]{0,12}(?:,[\d:.]{1,12})?)(?:&|$)", fragment)
    return _Parts(
        start[0] + _CREDENTIALS.sub("", _INNER_LOGIN.sub("", path)),
        question_mark + plain if plain or not query else "",
        member_mark + _CREDENTIALS.sub("", member) + (f"#{page[1]}" if page else ""),
    )


def _without_login(rest: str) -> str:
    """`rest` follows the scheme. People paste passwords that hold /, ? or # without escaping them."""
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    if not _SURE_HOST.fullmatch(authority):
        if login := _UP_TO_A_LATER_HOST.match(rest.partition("?")[0]) or _UP_TO_A_LATER_HOST.match(rest):
            return rest[login.end() :]
        if not _POSSIBLE_HOST.fullmatch(authority):
            return rest.rpartition("@")[2]
    return rest[authority.rfind("@") + 1 :]
