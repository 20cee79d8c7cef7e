"""The two places where `cache warm` and `cache export` get an item encoded: a pool, or a server."""

import contextlib
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..asking.encodings import Warmed
from ..asking.items import Item
from ..configs.settings import MIB, Detail, Settings, load_settings
from ..media.content import content_of
from ..media.reader import ALLOW_ALL, MediaReader, is_local, media_name
from ..pipeline.answering import Prepared
from ..pipeline.bodies import ENCODE_URL
from ..pipeline.encodings import Encoding
from ..pipeline.responses import Json
from .ask_server import served_model
from .chats import server_snapshot
from .remote import Remote
from .uploads import Upload

if TYPE_CHECKING:
    from ..api.session import IsSmall

_ITEMS_A_WORKER = 8  # at once
_MAX_ITEMS_IN_POOL = 256
_MAX_ITEMS_ON_SERVER = 32


class PoolEncoder:
    def __init__(self, settings: Settings, stack: contextlib.ExitStack, is_small: "IsSmall") -> None:
        from ..api.session import Session  # a client of a server has no use for OpenVINO

        session = Session.start(_for_one_pass(settings), stack, is_small)
        self._client, self._pipeline, self.config = session.client, session.pipeline, session.client.config
        self._reader, self.start = MediaReader(ALLOW_ALL, Path.cwd()).for_job(), self._client.snapshot()
        self.kinds = self._pipeline.kinds
        self.detail = (settings if "detail" in settings.model_fields_set else self.config.settings).detail
        workers = max(1, len(self.start.workers), self.config.settings.max_workers or 1)
        self.max_at_once = min(_MAX_ITEMS_IN_POOL, _ITEMS_A_WORKER * workers)
        # A cluster has a cache folder on each node, and a named pool may have a Redis that only it knows.
        self.has_caches_in_reach = not (settings.pool or (settings.cache_dir and settings.address))

    def encode(self, item: Item) -> Encoding:
        return self._pipeline.encode(self._prepare(item, return_embeddings=True)).result()[0]

    def warm(self, item: Item) -> Warmed:
        prepared = self._prepare(item, return_embeddings=False)
        [encoding] = self._pipeline.encode(prepared).result()
        return Warmed(encoding.hash, encoding.tiles, encoding.encoded, self._pipeline.embedding_bytes(prepared))

    def count_failure(self) -> None:
        self._pipeline.count_failure()

    def run_stats(self, seconds: float) -> Json:
        self._client.flush()
        return self._client.snapshot().since(self.start, self._client.own_counts.copy(), seconds).document()

    def _prepare(self, item: Item, return_embeddings: bool) -> Prepared:
        body = _body(item, item.url, self.detail, return_embeddings)
        return self._pipeline.prepare(ENCODE_URL, body, _holding(item, self._reader))


class ServerEncoder:
    """It reads every item here and uploads it, as `ask` does."""

    def __init__(self, url: str, api_key: str | None, flags: dict[str, Any]) -> None:
        self._remote = Remote(url, api_key)
        model = served_model(self._remote, flags)
        self._detail = load_settings(detail=flags["detail"]).detail if flags["detail"] else None
        self._reader, self._start = MediaReader(ALLOW_ALL, Path.cwd()).for_job(), server_snapshot(self._remote)
        self._counts, self._counting = Counter[str](), threading.Lock()
        self._uploading = threading.Lock()  # or else each page of a document would send all of it
        self.kinds = tuple(model["media"])
        # Half of the server's queue is left to others.
        self.max_at_once: int = max(1, min(_MAX_ITEMS_ON_SERVER, model.get("max_queued_requests", 0) // 2))

    def warm(self, item: Item) -> Warmed:
        upload = Upload.read(item.url, _holding(item, self._reader))
        with self._uploading:
            url = (upload if is_local(item.url) else replace(upload, url=media_name(item.url))).send(self._remote)
        response, counts = self._remote.answer(ENCODE_URL, _body(item, url, self._detail, return_embeddings=False))
        with self._counting:
            self._counts.update(counts)
        [report] = response["prefill_pool"]["items"]
        return Warmed(report["hash"], report["tiles"], report["encoded"])

    def count_failure(self) -> None:
        with self._counting:
            self._counts["requests.failed"] += 1

    def run_stats(self, seconds: float) -> Json:
        return server_snapshot(self._remote).since(self._start, self._counts, seconds).document()


def _for_one_pass(settings: Settings) -> Settings:
    """Each item comes once, so caches that end with the run need hold only those that workers share right now.

    These are other defaults, and must not count as given: a given `private_redis_bytes` asks for Ray.
    """
    small = {"memory_cache_bytes": 16 * MIB} | ({} if settings.address else {"private_redis_bytes": 64 * MIB})
    given = settings.model_fields_set
    values = dict(settings) | {name: size for name, size in small.items() if name not in given}
    return Settings.model_construct(given, **values)


def _holding(item: Item, reader: MediaReader) -> MediaReader:
    return replace(reader, held={item.url: content_of(item.data)}) if item.data else reader


def _body(item: Item, url: str, detail: Detail | None, return_embeddings: bool) -> Json:
    part = {"type": f"{item.kind}_url", f"{item.kind}_url": {"url": url, "detail": detail or "auto"}}
    return {"input": [part], "return_embeddings": return_embeddings}
