"""Runs each batch on a thread, beside the engine in the server's own process."""

import contextlib
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, NamedTuple

from ..engine.tasks import OnText, Outcome, Task
from ..pipeline.backends.session import Session
from ..pipeline.responses import Json
from ..workers.protocol import PoolClient
from .dispatcher import JobState
from .job import JobStopped, run_batch


class _JobClient:
    """One job's `PoolClient`: the server's own, except that it keeps the job's counts apart and can stop its tasks."""

    def __init__(self, client: PoolClient) -> None:
        self._client, self._is_stopped = client, False
        self.own_counts: Counter[str] = Counter()
        self._unfinished: set[Future[Outcome]] = set()
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        outcome = self._client.submit(task, media, on_text)
        self._unfinished.add(outcome)
        outcome.add_done_callback(self._unfinished.discard)
        if self._is_stopped:
            self.stop()
        return outcome

    def count(self, counts: Counter[str]) -> None:
        with self._lock:
            self.own_counts.update(counts)
        self._client.count(counts)

    def stop(self) -> None:
        """Fails the job's tasks, and any that come later."""
        self._is_stopped = True
        for outcome in self._unfinished.copy():
            with contextlib.suppress(InvalidStateError):  # It has just ended.
                outcome.set_exception(JobStopped())


class _Job(NamedTuple):
    client: _JobClient
    end: Future[None]


class ThreadJobs:
    """A `dispatcher.Jobs`."""

    def __init__(self, session: Session, max_jobs: int) -> None:
        self._session = session
        self._threads = ThreadPoolExecutor(max_jobs, "job")
        self._jobs: dict[str, _Job] = {}  # The latest job of each batch, by the batch's id.

    def new_ray_job_id(self, batch_id: str) -> None:
        return None

    def start(self, record: Json) -> None:
        client = _JobClient(self._session.client)
        session = Session(client, self._session.pipeline.through(client))
        self._jobs[record["id"]] = _Job(client, self._threads.submit(run_batch, session, record["id"]))

    def state(self, record: Json) -> JobState:
        if (job := self._jobs.get(record["id"])) is None:
            return "absent"
        if not job.end.done():
            return "running"
        if (error := job.end.exception()) is None:
            return "succeeded"
        return "absent" if isinstance(error, JobStopped) else "failed"

    def fault(self, record: Json) -> BaseException:
        error = self._jobs[record["id"]].end.exception()
        assert error
        return error

    def stop(self, record: Json) -> None:
        if job := self._jobs.get(record["id"]):
            job.client.stop()

    def close(self) -> None:
        """Returns once no job writes to the state folder any more."""
        for job in list(self._jobs.values()):
            job.client.stop()
        self._threads.shutdown(cancel_futures=True)
