"""The one function that turns requests into answers."""

import contextlib
import math
import queue
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from ..configs.errors import SetupError
from ..storage.addresses import is_bucket
from .backends.protocol import Backend
from .fingerprints import Fingerprints
from .journal import Journal
from .progress import Meter
from .replies import Outcome, answered_reply, failed_reply
from .requests import IndexedRequests, Request, media_urls
from .responses import Json


def run(
    requests: Iterable[Request],
    backend: Backend,
    journal: Journal | None = None,
    *,
    meter: Meter | None = None,
    limit: int | None = None,
    window: int | None = None,
) -> Generator[Json, None, None]:
    """Yields a reply for each request, in their order and as soon as it can. Closing it cancels what is under way.

    With a `journal`, each reply is saved as it comes, and saved answers stand in for new ones. `limit` then bounds the
    new replies: past it, a request gets only its saved answer. Without one, `requests` may be endless, and is read at
    most `window` ahead, and has no follow-ups.

    A follow-up starts as soon as the replies that it needs have come, while a worker still has its picture's KV.
    """
    meter, window = meter or Meter(backend), window or backend.window
    unspent = math.inf if limit is None else limit
    replies: Journal | _Unsaved
    if journal:
        assert isinstance(requests, IndexedRequests)
        (replies := journal).plan(requests)
        meter.begin(journal.total, journal.saved)
        requests = journal.in_order_of_work(wants_new=lambda: unspent > 0)
    else:
        requests = map((replies := _Unsaved()).expect, requests)

    follow_ups, loads = deque[Request](), dict[int, float]()  # those that are due; those under way, by their numbers

    def must_wait(under_way: int) -> bool:
        is_full = max(under_way, replies.held) >= window or sum(loads.values()) >= backend.workers
        return under_way > 0 and (is_full or 0 < unspent <= under_way)

    def settle(first: Outcome, had_answer: bool = False) -> Iterator[Json]:
        nonlocal unspent
        outcomes = deque([(first, had_answer)])  # and then those of the follow-ups that it rules out
        while outcomes:
            outcome, was_saved = outcomes.popleft()
            loads.pop(outcome.reply["line"], None)
            if outcome.fate not in ("deferred", "skipped"):
                outcome = replies.record(outcome, backend)
                for due, is_saved in journal.follow_ups(outcome.reply["line"]) if journal else ():
                    if isinstance(due, Outcome):
                        outcomes.append((due, is_saved))
                    else:
                        follow_ups.append(due)
            unspent -= outcome.fate in ("answered", "failed", "deferred")
            yield from replies.next_replies()
            meter.add(outcome, was_saved)

    with contextlib.closing(_InFlight(backend, journal)) as in_flight:
        remaining = iter(requests)
        while (request := follow_ups.popleft() if follow_ups else next(remaining, None)) or in_flight.count:
            if request:
                loads |= {request.number: request.load} if request.load else {}
                in_flight.start(request, may_send=unspent > 0)
            else:
                yield from settle(*in_flight.next_outcome())
            while in_flight.has_outcome() or must_wait(in_flight.count):
                yield from settle(*in_flight.next_outcome())
    for reply in backend.collect(journal.batch_note if journal else None, meter.show_batch):
        yield from settle(Outcome.of(reply))
    yield from replies.next_replies(is_over=True)


class _Unsaved:
    """Stands in for a journal: it holds each reply only until those before it have come."""

    def __init__(self) -> None:
        self._numbers, self._replies = deque[int](), dict[int, Json]()

    @property
    def held(self) -> int:
        return len(self._numbers)

    def expect(self, request: Request) -> Request:
        self._numbers.append(request.number)
        return request

    def record(self, outcome: Outcome, _: Backend) -> Outcome:
        self._replies[outcome.reply["line"]] = outcome.reply
        return outcome

    def next_replies(self, is_over: bool = False) -> Iterator[Json]:
        while self._numbers and self._numbers[0] in self._replies:
            yield self._replies.pop(self._numbers.popleft())


class _InFlight:
    """The requests that are under way. Threads read their media, and each gives one outcome."""

    def __init__(self, backend: Backend, journal: Journal | None) -> None:
        self._backend, self._journal, self.count = backend, journal, 0
        self._readers, self._closed = ThreadPoolExecutor(backend.readers, "reader"), threading.Event()
        self._outcomes: queue.SimpleQueue[tuple[Outcome | BaseException, bool]] = queue.SimpleQueue()
        self._responses: set[Future[Json]] = set()

    def start(self, request: Request, may_send: bool) -> None:
        self.count += 1
        is_quick = request.is_saved and not any(map(is_bucket, media_urls(request.body)))  # quicker than a thread is
        if is_quick and (kept := self._unchanged(request)[1]):
            self._outcomes.put((kept, True))
        else:
            self._readers.submit(self._attempt, request, may_send)

    def has_outcome(self) -> bool:
        return not self._outcomes.empty()

    def next_outcome(self) -> tuple[Outcome, bool]:
        """Waits for one, and says whether its request had a saved answer. Raises what ends the whole run."""
        outcome, was_saved = self._outcomes.get()
        if isinstance(outcome, BaseException):
            raise outcome
        self.count -= 1
        return outcome, was_saved

    def close(self) -> None:
        self._closed.set()
        self._readers.shutdown(wait=False, cancel_futures=True)
        for response in self._responses.copy():
            response.cancel()

    def _unchanged(self, request: Request) -> tuple[Fingerprints | None, Outcome | None]:
        if not self._journal or request.fault:
            return None, None
        prints = Fingerprints(request, self._backend)
        return prints, self._journal.unchanged(request, prints, self._backend)

    def _attempt(self, request: Request, may_send: bool) -> None:
        outcome: Outcome | BaseException | None
        try:
            outcome = self._keep_or_send(request, may_send)
        except Exception as error:
            outcome = _failure(request.number, request.id, error)
        if outcome:
            self._outcomes.put((outcome, request.is_saved))

    def _keep_or_send(self, request: Request, may_send: bool) -> Outcome | None:
        """None once the request is with the backend."""
        if request.fault:
            raise request.fault
        backend, (prints, kept) = self._backend, self._unchanged(request)
        if kept:
            return kept
        ready = backend.prepare(request, prints.reader() if prints else request.reader)
        if self._journal and prints and (kept := self._journal.verified(request, prints, ready, backend)):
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
            self._outcomes.put((SetupError("the pool was closed during the run"), is_saved))
        elif error := response.exception():
            self._outcomes.put((_failure(number, custom_id, error), is_saved))
        else:
            self._outcomes.put((Outcome.of(answered_reply(number, custom_id, response.result()) | fields), is_saved))


def _failure(number: int, custom_id: str | None, error: BaseException) -> Outcome | BaseException:
    return error if isinstance(error, SetupError) else Outcome.of(failed_reply(number, custom_id, error))
