"""The backend that is a server. Media are read here and uploaded, and requests go one by one or as a batch."""

import contextlib
import io
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from ...configs.errors import RequestError, SetupError
from ...configs.settings import Detail
from ...storage.addresses import split_part
from ...storage.origins import Lease
from ...storage.reader import MediaReader, is_local, is_upload, media_name, upload_url
from ...workers.stats import Snapshot
from ..requests import Request, media_urls, with_media
from ..responses import Json
from .protocol import Backend, Ready
from .remote import NotFound, Remote, ServerBatch

_MAX_LIVE_REQUESTS = 32
_SAFE_LIFETIME_S = 24 * 3600  # An upload with less left is sent again.


class ServerBackend(Backend):
    workers = 2  # So many workers' share of requests keeps `_MAX_LIVE_REQUESTS` busy.

    def __init__(self, remote: Remote, model_name: str | None = None, detail: Detail | None = None) -> None:
        """The server must serve `model_name`, if one is given. Without a `detail`, the server's own applies."""
        self._remote = remote
        described = remote.call("GET", f"/v1/models/{model_name}" if model_name else "/v1/models")
        described = described if model_name else described["data"][0]
        if not described.keys() & {"embedding_names", "dimensions"}:
            raise SetupError(f"the server at {remote.url} runs an earlier release of prefill-pool: upgrade it")
        super().__init__(described, detail)
        # Half of the server's queue is left to others.
        self.readers = max(1, min(_MAX_LIVE_REQUESTS, described["max_queued_requests"] // 2))
        self.window = 2 * self.readers
        self._start, self._batch = self._snapshot(), ServerBatch(remote)
        self._uploaded: TTLCache[str, bool] = TTLCache(1 << 16, _SAFE_LIFETIME_S / 2)

    def prepare(self, request: Request, reader: MediaReader) -> Ready:
        leases = {}
        for url in filter(partial(self.reads_here, request=request), media_urls(request.body)):
            if is_local(url) or request.delivery != "verbatim":
                leases[url] = reader.lease(url)
            else:  # This read only checks a saved answer, and the server may reach what this machine cannot.
                with contextlib.suppress(RequestError):
                    reader.lease(url)
        return Ready(partial(self._send, request, leases))

    @cached_property
    def embedder(self) -> Backend:
        return ServerBackend(self._remote, min(self.model.embedding_names, key=len))

    def reads_here(self, url: str, request: Request) -> bool:
        """For a batch file, a server reads the web and buckets itself, as far as its operator allows."""
        is_for_the_server = request.delivery == "verbatim" and not (is_local(url) or url.startswith("data:"))
        return not is_upload(url) and (request.is_saved or not is_for_the_server)

    def collect(self, note: Path | None, on_wait: Callable[[Json], object]) -> Iterator[Json]:
        batch, self._batch = self._batch, ServerBatch(self._remote)
        with contextlib.closing(batch):
            yield from batch.replies(note, on_wait)
        del batch.counts["requests.failed"]  # `run` counts every failure, wherever it happens.
        self.count(batch.counts)

    def vouch(self, request: Request, reply: Json, named_by: str | None) -> str | None:
        """Without the model, the media that can be read cannot be compared one by one, so there must be none."""
        urls = set(media_urls(request.body))
        for url in urls if len(urls) > 1 and named_by else ():
            with contextlib.suppress(RequestError):
                if self.reads_here(url, request) and request.reader.lease(url):
                    return None
        return named_by

    def stats(self, seconds: float) -> Json:
        return self._snapshot().since(self._start, self.counts, seconds).document()

    def _send(self, request: Request, leases: dict[str, Lease], fields: Json) -> Future[Json] | None:
        body = self._as_sent(request.body, leases)
        if request.delivery != "live":
            self._batch.add(request, body, fields)
            return None
        answer, counts = self._remote.answer(request.route, body)
        if answer.get("system_fingerprint") != self.answerer_of(body).system_fingerprints[0]:
            raise SetupError(f"the model at {self._remote.url} has changed during the run: run again")
        self.count(Counter(counts))
        (response := Future[Json]()).set_result(answer)
        return response

    def _as_sent(self, body: Any, leases: dict[str, Lease]) -> Any:
        options = body.get("mm_processor_kwargs") if isinstance(body, dict) else None
        sets_tiling = isinstance(options, dict) and bool(options.keys() & {"do_image_splitting", "max_pixels"})
        has_own_detail = self.detail != self.model.detail and not sets_tiling

        def change(source: Json) -> Json:
            url = {"url": self._upload(source["url"], leases[source["url"]])} if source["url"] in leases else {}
            return url | ({"detail": self.detail} if has_own_detail and source.get("detail") in (None, "auto") else {})

        return with_media(body, change) if leases or has_own_detail else body

    def _upload(self, url: str, lease: Lease) -> str:
        """Unless the server has these bytes already. Returns the URL by which a request names them there."""
        name, file_id = url if is_local(url) else media_name(url), f"file-{lease.content.checksum}"
        name = split_part(name)[0] if lease.page else name
        with lease.content.lock:  # or else each page of a document would send all of it
            with self._lock:
                is_there = file_id in self._uploaded
            if not is_there and not self._has_file(file_id):
                self._remote.upload(io.BytesIO(lease.content.data), Path(name).name, "vision")
            with self._lock:
                self._uploaded.setdefault(file_id, True)
        return upload_url(file_id, name, lease.page)

    def _has_file(self, file_id: str) -> bool:
        with contextlib.suppress(NotFound):
            return bool(self._remote.call("GET", f"/v1/files/{file_id}")["expires_at"] > time.time() + _SAFE_LIFETIME_S)
        return False

    def _snapshot(self) -> Snapshot:
        return Snapshot.of_document(self._remote.call("GET", "/stats"))
