"""What a saved reply records of its request, so that any backend can tell later whether the reply still stands.

| field of a reply    | covers                                           | finding it takes |
| model_fingerprint   | the weights, the precision and the template      | nothing          |
| line_fingerprint    | the body, with its media by their URLs           | nothing          |
| file_status         | the sizes, times or ETags of those media         | a look at each   |
| content_fingerprint | the body, with its media by their bytes          | reading them     |
| fingerprint         | the model and the tokens and pixels that it sees | the model too    |

Users' files hold these, so they must stay as they are. The last is made by `answering.py`.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..cache.schema.keys import canonical, digest
from ..media.corrections import CORRECTIONS_VERSION
from ..media.items import shared_correction
from ..media.pages import page_count
from ..storage.addresses import page_url
from ..storage.origins import Lease
from ..storage.reader import MediaReader, is_upload
from .backends.protocol import Backend
from .bodies import without_prediction
from .requests import Request, media_sources, with_media
from .responses import Json


class Fingerprints:
    """One request's. The status is taken before anything is read, so it is never newer than the bytes."""

    def __init__(self, request: Request, backend: Backend) -> None:
        self._request, sources = request, media_sources(request.body)
        leaves_detail_open = any(source.get("detail") in (None, "auto") for source in sources)
        self._urls = [source["url"] for source in sources]
        self._context: str = backend.detail if leaves_detail_open else ""  # what the body leaves to the backend
        if (model := backend.answerer_of(request.body)) is not backend.model:  # `model_fingerprint` is not that one's.
            self._context = model.fingerprints[0]
        self._read: dict[str, tuple[str, str]] = {}  # by URL: its id as an upload, and its correction
        self._pages: Json = {}  # of a row's document, so that a rerun need not open it to list them
        self.line = self._digest("names", request.body)
        is_in_reach = all(backend.reads_here(url, request) for url in self._urls)
        self.status = file_status(request.reader, self._urls) if is_in_reach else None

    def reader(self) -> MediaReader:
        """The reader for the backend, so that `content` covers the very bytes that the model gets."""
        return replace(self._request.reader, on_read=self._note)

    def content_body(self) -> Any:
        """The body with its media named by their bytes, or None if some were not read on this machine."""
        if not all(url in self._read or is_upload(url) for url in self._urls):
            return None
        body = with_media(self._request.body, lambda it: {"url": self._read.get(it["url"], [it["url"]])[0]})
        correction = "; ".join(filter(None, (self._read[url][1] for url in self._urls if url in self._read)))
        return body | {"metadata": {"correction": correction}} if correction else body

    def content(self) -> str | None:
        return None if (body := self.content_body()) is None else self._digest("content", body)

    def fields(self) -> Json:
        """For a reply, once the media are read."""
        about_media = {"line_fingerprint": self.line, "file_status": self.status} if self._urls else {}
        return {"content_fingerprint": self.content(), **about_media, **self._pages, **self._request.noted}

    def _note(self, url: str, lease: Lease) -> None:
        file_id = f"file-{lease.content.checksum}"
        self._read[url] = page_url(file_id, lease.page) if lease.page else file_id, shared_correction(lease.content)
        if lease.page and [url] == self._urls[-1:] and (name := self._request.media_name):  # Examples come first.
            self._pages = {"pages": page_count(lease.content, name.removesuffix(page_url("", lease.page)))}

    def _digest(self, kind: str, body: Any) -> str:
        return digest(kind, self._request.route, canonical(without_prediction(body)), self._context)[:32]


def file_status(reader: MediaReader, urls: Iterable[str]) -> str | None:
    statuses = ["" if url.startswith("data:") else reader.status(url) for url in urls]
    known = [status for status in statuses if status is not None]
    return digest("status", CORRECTIONS_VERSION, *known)[:32] if known and known == statuses else None
