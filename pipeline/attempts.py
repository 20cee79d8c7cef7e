"""The requests of a run that are under way."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ..configs.errors import SetupError
from ..storage.addresses import is_bucket
from .backends.protocol import Backend
from .fingerprints import Fingerprints
from .replies import Outcome, answered_reply, failed_reply
from .requests import Request, media_urls
from .responses import Json
from .saved_answers import SavedAnswers


class Attempts:
    """Threads read the requests' media, and each request gives one outcome. Only one thread may call it."""

    def __init__(self, backend: Backend, saved: SavedAnswers | None) -> None:
        self._backend, self._saved, self.count = backend, saved, 0
        self._readers = ThreadPoolExecutor(backend.readers, f"{threading.current_thread().name}-reader")
        self._closed = threading.Event()
        self._outcomes: deque[tuple[Outcome | BaseException, bool]] = deque()
        self._news: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # from other threads, to be run on ours
        self._responses: set[Future[Json]] = set()

    def start(self, request: Request, may_send: bool) -> None:
        self.count += 1
        is_quick = request.is_saved and not any(map(is_bucket, media_urls(request.body)))  # quicker than a thread is
        if is_quick and (kept := self._unchanged(request)[1]):
            self._outcomes.append((kept, True))
        else:
            self._readers.submit(self._attempt, request, may_send)

    def has_outcome(self) -> bool:
        while not self._news.empty():
            self._news.get()()
        return bool(self._outcomes)

    def next_outcome(self) -> tuple[Outcome, bool]:
        """Waits for one, and says whether its request had a saved answer. Raises what ends the whole run."""
        while not self._outcomes:
            self._wait_for_news()
        outcome, was_saved = self._outcomes.popleft()
        if isinstance(outcome, BaseException):
            raise outcome
        self.count -= 1
        return outcome, was_saved

    def close(self) -> None:
        self._closed.set()
        self._readers.shutdown(wait=False, cancel_futures=True)
        for response in self._responses.copy():
            response.cancel()

    def _wait_for_news(self) -> None:
        self._news.get()()

    def _tell(self, outcome: Outcome | BaseException, was_saved: bool) -> None:
        self._news.put(partial(self._outcomes.append, (outcome, was_saved)))

    def _unchanged(self, request: Request) -> tuple[Fingerprints | None, Outcome | None]:
        if not self._saved or request.fault:
            return None, None
        prints = Fingerprints(request, self._backend)
        return prints, self._saved.unchanged(request, prints, self._backend)

    def _attempt(self, request: Request, may_send: bool) -> None:
        outcome: Outcome | BaseException | None
        try:
            outcome = self._keep_or_send(request, may_send)
        except Exception as error:
            # A run that has ended closes its files under us, and wants no outcome.
            outcome = None if self._closed.is_set() else _failure(request.number, request.id, error)
        if outcome:
            self._tell(outcome, request.is_saved)

    def _keep_or_send(self, request: Request, may_send: bool) -> Outcome | None:
        """None once the request is with the backend."""
        if request.fault:
            raise request.fault
        backend, (prints, kept) = self._backend, self._unchanged(request)
        if kept:
            return kept
        ready = backend.prepare(request, prints.reader() if prints else request.reader)
        if self._saved and prints and (kept := self._saved.verified(request, prints, ready, backend)):
            return kept
        if not may_send:
            return Outcome("skipped", {"line": request.number})
        fields = prints.fields() if prints else {}
        if not (response := ready.send(fields)):
            return Outcome("deferred", {"line": request.number})
        fields |= {"fingerprint": ready.fingerprint, "model_fingerprint": backend.model.fingerprints[0]}
        self._responses.add(response)
        # The callback must not keep the request's body or its media alive.
        response.add_done_callback(partial(self._finish, request.number, request.id, fields, request.is_saved))
        if self._closed.is_set():
            response.cancel()
        return None

    def _finish(self, number: int, custom_id: str | None, fields: Json, is_saved: bool, response: Future[Json]) -> None:
        self._responses.discard(response)
        if response.cancelled():
            self._tell(SetupError("the pool was closed during the run"), is_saved)
        elif error := response.exception():
            self._tell(_failure(number, custom_id, error), is_saved)
        else:
            self._tell(Outcome.of(answered_reply(number, custom_id, response.result()) | fields), is_saved)


def _failure(number: int, custom_id: str | None, error: BaseException) -> Outcome | BaseException:
    return error if isinstance(error, SetupError) else Outcome.of(failed_reply(number, custom_id, error))
