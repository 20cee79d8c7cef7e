"""One job's or one request's share of a pool that serves others too."""

import contextlib
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError

from ..configs.errors import SetupError
from ..engine.tasks import OnText, Outcome, Task
from ..pipeline.backends.session import Session
from ..workers.stats import Snapshot


class Share:
    """A `PoolClient` that passes tasks on to another, keeps their counts apart, and can end them all at once."""

    def __init__(self, whole: Session) -> None:
        self._client, self._pipeline, self.config = whole.client, whole.pipeline, whole.client.config
        self.own_counts: Counter[str] = Counter()
        self._unfinished: set[Future[Outcome]] = set()
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    @property
    def failure(self) -> SetupError | None:
        return self._client.failure

    def session(self) -> Session:
        return Session(self, self._pipeline.through(self))

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        work = self._client.submit(task, media, on_text)
        outcome: Future[Outcome] = Future()

        def pass_on(_: object) -> None:
            with contextlib.suppress(InvalidStateError):  # It was cancelled or failed meanwhile.
                if work.cancelled():
                    outcome.cancel()
                elif error := work.exception():
                    outcome.set_exception(error)
                else:
                    outcome.set_result(work.result())

        self._unfinished.add(outcome)
        outcome.add_done_callback(self._unfinished.discard)
        outcome.add_done_callback(lambda _: work.cancel())
        work.add_done_callback(pass_on)
        if self._failure:
            self.fail(self._failure)
        return outcome

    def count(self, counts: Counter[str]) -> None:
        with self._lock:
            self.own_counts.update(counts)
        self._client.count(counts)

    def fail(self, error: Exception) -> None:
        """Ends its tasks with this error, and any that come later."""
        self._failure = error
        for outcome in self._unfinished.copy():
            with contextlib.suppress(InvalidStateError):
                outcome.set_exception(error)

    def snapshot(self) -> Snapshot:
        return self._client.snapshot()

    def has_ready_worker(self) -> bool:
        return self._client.has_ready_worker()

    def flush(self) -> None:
        self._client.flush()

    def scale(self, workers: int, wait: bool) -> None:
        self._client.scale(workers, wait)

    def restart_workers(self) -> None:
        self._client.restart_workers()
