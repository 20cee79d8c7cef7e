"""Runs each batch on a thread, beside the engine in the server's own process."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ..pipeline.backends.session import Session
from ..pipeline.responses import Json
from .dispatcher import JobState
from .job import JobStopped, run_batch
from .share import Share


class _Job(NamedTuple):
    share: Share
    end: Future[None]


class ThreadJobs:
    """A `dispatcher.Jobs`."""

    def __init__(self, session: Session, max_jobs: int) -> None:
        self._session = session
        self._threads = ThreadPoolExecutor(max_jobs, "job")
        self._jobs: dict[str, _Job] = {}  # The latest of each batch, by the batch's id.

    def new_ray_job_id(self, batch_id: str) -> None:
        return None

    def start(self, record: Json) -> None:
        share = Share(self._session)
        self._jobs[record["id"]] = _Job(share, self._threads.submit(run_batch, share.session(), record["id"]))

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
            job.share.fail(JobStopped())

    def close(self) -> None:
        """Returns once no job writes to the state folder any more."""
        for job in list(self._jobs.values()):
            job.share.fail(JobStopped())
        self._threads.shutdown(cancel_futures=True)
