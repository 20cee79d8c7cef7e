"""The one function that turns requests into answers."""

import contextlib
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator

from .attempts import Attempts
from .backends.protocol import Backend
from .journal import Journal
from .progress import Meter
from .replies import Outcome
from .requests import IndexedRequests, Request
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
        meter.begin(journal.total, journal.saved_count)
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

    with contextlib.closing(_attempts(backend, journal)) as in_flight:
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


def _attempts(backend: Backend, journal: Journal | None) -> Attempts:
    if not backend.nodes:
        return Attempts(backend, journal)
    from .node_attempts import NodeAttempts  # A client of a server has no use for the engine.

    return NodeAttempts(backend, journal)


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
