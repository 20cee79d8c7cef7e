"""A request on its way through `run`: the media that its body names, and which others it should run beside."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from os.path import normpath
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..configs.errors import RequestError
from ..storage.addresses import split_part
from ..storage.reader import ALLOW_ALL, MediaReader
from .bodies import unchecked_contents
from .messages import MEDIA_FIELDS
from .responses import Json

# How a request goes to a server: at once, in a batch, or in a batch and with its URLs as the user wrote them.
Delivery = Literal["live", "batch", "verbatim"]
_TEXT_PREFIX_CHARACTERS = 256


# The family has the requests that share a picture or a document, or else the start of their text. Within it, a branch
# has those that agree up to their last picture, and so share KV. The last number is the page of the family's document.
SharedPrefix = tuple[int, int, int]


class Request(NamedTuple):
    number: int  # from 1: its line in a batch file, and its place among the replies
    id: str | None  # stays the same from run to run, wherever the request moves
    route: str = ""
    body: Any = None  # not validated yet
    reader: MediaReader = MediaReader(ALLOW_ALL, Path())
    fault: RequestError | None = None  # why it cannot run
    delivery: Delivery = "live"
    is_saved: bool = False  # whether a journal has an answer under its id, which may not stand
    media_name: str | None = None  # what a table calls its picture
    wants_arrays: bool = False  # from /v1/encode, in place of base64
    noted: Json = {}  # noqa: RUF012 (more fields for its reply, which a later run will want)
    # Of what a worker can have under way, the share that this takes. Most requests leave that to the backend's window.
    load: float = 0


class IndexedRequests(ABC):
    """Requests that can be fetched in any order, so that a journal can plan them without holding them."""

    @abstractmethod
    def index(self) -> Iterable[tuple[int, str | None, SharedPrefix]]:
        """Each request's number, id and what it shares with others, by ascending number."""

    @abstractmethod
    def __getitem__(self, number: int) -> Request: ...

    def is_follow_up(self, number: int) -> bool:
        """Whether it depends on the replies to other requests, and so comes from `follow_ups` alone."""
        return False

    def follow_ups(self, number: int, reply_to: Callable[[int], Json | None]) -> Iterable[tuple[int, Request | None]]:
        """Those that waited only for this request's reply, with their numbers. None is one that is not to be asked."""
        return ()

    def __iter__(self) -> Iterator[Request]:
        return (self[number] for number, *_ in self.index())


def media_sources(body: Any) -> list[Json]:
    """The `image_url`, `video_url` and `file_url` objects of a body that is not validated yet."""
    return [_as_object(part[field]) for part, field in _media_fields(body)]


def media_urls(body: Any) -> list[str]:
    return [source["url"] for source in media_sources(body)]


def with_media(body: Any, change: Callable[[Json], Json]) -> Any:
    """A copy of the body, in which each of its `media_sources` has the fields that `change` returns for it."""
    body = copy.deepcopy(body)
    for part, field in _media_fields(body):
        part[field] = (source := _as_object(part[field])) | change(source)
    return body


def _media_fields(body: Any) -> Iterator[tuple[Json, str]]:
    """A body of another shape has none, and is refused when it is validated."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for content in unchecked_contents(body):
            for part in content if isinstance(content, list) else ():
                for field in MEDIA_FIELDS:
                    source = part.get(field) if isinstance(part, dict) else None
                    if isinstance(source.get("url") if isinstance(source, dict) else source, str):
                        yield part, field


def _as_object(source: str | Json) -> Json:
    return {"url": source} if isinstance(source, str) else source


def shared_prefix(body: Any) -> SharedPrefix:
    """It reads no media, and only decides the order of work: a wrong guess costs time, never a right answer."""
    try:
        parts = list(_parts(body))
    except (LookupError, TypeError, AttributeError):  # it has no parts, or will be refused
        return 0, 0, 0
    pictures = [index for index, (is_picture, _) in enumerate(parts) if is_picture]
    if not pictures:
        return hash("".join(text for _, text in parts)[:_TEXT_PREFIX_CHARACTERS]), 0, 0
    # The least hash, so that the order of a line's pictures does not matter.
    family, page = min(_document_and_page(parts[index][1]) for index in pictures)
    return family, hash(tuple(parts[: pictures[-1] + 1])), page


def _document_and_page(url: str) -> tuple[int, int]:
    document, fragment = split_part(url)
    page = fragment.removeprefix("#page=")
    return hash(document), int(page) if page.isdecimal() and len(page) < 10 else 0


def _parts(body: Any) -> Iterator[tuple[bool, str]]:
    for content in unchecked_contents(body):
        for part in [{"text": content}] if isinstance(content, str) else content:
            if source := next(filter(None, map(part.get, MEDIA_FIELDS)), None):
                url = source if isinstance(source, str) else source["url"]
                yield True, url if url.startswith("data:") else normpath(url)
            else:
                yield False, str(part["text"])
