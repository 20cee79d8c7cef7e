"""Runs each batch on a thread, beside the engine in the server's own process."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from ..api.session import Session
from ..configs.errors import SetupError
from ..pipeline.responses import Json
from .batches import JobState
from .job import JobStopped, run_batch
from .share import Share

log = logging.getLogger(__name__)


class _Job(NamedTuple):
    share: Share
    end: Future[JobState]


class ThreadJobs:
    """A `batches.Jobs`."""

    def __init__(self, session: Session, max_jobs: int) -> None:
        self._session = session
        self._threads = ThreadPoolExecutor(max_jobs, "job")
        self._jobs: dict[str, _Job] = {}  # The latest of each batch, by the batch's id.

    def new_ray_job_id(self, batch_id: str) -> None:
        return None

    def start(self, record: Json) -> None:
        share = Share(self._session)
        self._jobs[record["id"]] = _Job(share, self._threads.submit(self._run, record["id"], share))

    def state(self, record: Json) -> JobState:
        if (job := self._jobs.get(record["id"])) is None:
            return "absent"
        return job.end.result() if job.end.done() else "running"

    def stop(self, record: Json) -> None:
        if job := self._jobs.get(record["id"]):
            job.share.fail(JobStopped())

    def close(self) -> None:
        """Returns once no job writes to the state folder any more."""
        for job in list(self._jobs.values()):
            job.share.fail(JobStopped())
        self._threads.shutdown(cancel_futures=True)

    def _run(self, batch_id: str, share: Share) -> JobState:
        try:
            run_batch(share.session(), batch_id)
        except JobStopped:
            return "absent"
        except Exception as error:
            log.warning("%s: %s", batch_id, error, exc_info=not isinstance(error, SetupError))
            return "failed"
        return "succeeded"
