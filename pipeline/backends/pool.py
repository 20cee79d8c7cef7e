"""The backend whose workers this process reaches itself: on Ray, or one engine on a thread."""

from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from ...storage.reader import MediaReader
from ..answering import Pipeline, Prepared
from ..progress import Progress
from ..requests import Request
from ..responses import Json
from ..unverified import PartialCheck
from .int8_notices import Int8Hint
from .protocol import Ready, ServedModel
from .session import Session

_REQUESTS_A_WORKER = 256  # in the pool at once


class PipelineBackend:
    """All that takes the model but no workers: preparing prompts, and checking saved answers against them."""

    session: Session | None = None
    workers, window, readers = 1, 8, 8

    def __init__(self, pipeline: Pipeline, send: Callable[[Request, Prepared], Future[Json]]) -> None:
        self._pipeline, self._send, self._partial_check = pipeline, send, PartialCheck(pipeline)
        self.model = ServedModel.of(pipeline.description())
        self.detail = self.model.detail
        self._by_precision = dict(zip(pipeline.precisions, self.model.fingerprints, strict=True))

    def prepare(self, request: Request, reader: MediaReader) -> Ready:
        prepared = self._pipeline.prepare(request.route, request.body, reader)

        def given_by(reply: Json) -> str | None:
            return self._by_precision.get(self._pipeline.answered_at(request, prepared, reply) or "")

        return Ready(lambda _: self._send(request, prepared), prepared.fingerprint, given_by)

    def reads_here(self, url: str, request: Request) -> bool:
        return True

    def vouch(self, request: Request, reply: Json, named_by: str | None) -> str | None:
        if named_by:
            return named_by if self._partial_check.fits_readable_media(request, reply) else None
        return self._by_precision.get(self._partial_check.released_at(request, reply) or "")

    def named_in_release(self, request: Request, reply: Json) -> bool:
        return bool(self._partial_check.named_at(request, reply))

    def collect(self, note: Path | None, on_wait: Callable[[Json], object]) -> Iterator[Json]:
        return iter(())

    def watch(self, progress: Progress) -> None:
        """Only a pool has advice."""

    def count(self, counts: Counter[str]) -> None:
        self._pipeline.count(counts)

    def stats(self, seconds: float) -> Json:
        return {"notices": []}


class PoolBackend(PipelineBackend):
    def __init__(self, session: Session) -> None:
        super().__init__(session.pipeline, partial(_submit, session.pipeline))
        self.session, self._client, self._int8_hint = session, session.client, Int8Hint(session.client.config)
        self._start, self._counts_before = self._client.snapshot(), self._client.own_counts.copy()
        self.workers = max(1, len(self._start.workers))
        # With room for the pool to grow during the job.
        self.window = _REQUESTS_A_WORKER * max(2 * self.workers, self._client.config.settings.max_workers or 1)

    def watch(self, progress: Progress) -> None:
        self._int8_hint.watch(progress)

    def stats(self, seconds: float) -> Json:
        self._client.flush()
        return self._client.snapshot().since(self._start, self.counts(), seconds).document()

    def counts(self) -> Counter[str]:
        """What the job has added to the pool's stats."""
        return self._client.own_counts - self._counts_before


def _submit(pipeline: Pipeline, request: Request, prepared: Prepared) -> Future[Json]:
    # A job's reader keeps what its next requests need. On Ray, a lease would be a second copy of all in flight.
    return pipeline.submit(replace(prepared, leases=()), as_arrays=request.wants_arrays)
