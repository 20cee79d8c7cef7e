"""Runs each batch as a Ray job, which joins the server's pool by its name."""

import contextlib
import logging
import shlex
import sys
import time
from collections.abc import Iterator

import ray
from ray.job_submission import JobStatus, JobSubmissionClient

from ..configs.errors import SetupError
from ..pipeline.responses import Json, new_id
from . import job
from .dispatcher import JobState

log = logging.getLogger(__name__)

_PATIENCE_S = 120  # Ray does not start its job server again, so only a new start of everything helps.
_ENDED: dict[JobStatus, JobState] = {
    JobStatus.SUCCEEDED: "succeeded",
    JobStatus.FAILED: "failed",
    JobStatus.STOPPED: "absent",
}


class _NoSuchJob(SetupError):
    pass


class RayJobs:
    """A `dispatcher.Jobs`, on the Ray that this process is connected to."""

    def __init__(self, pool: str) -> None:
        context = ray.get_runtime_context()
        self._pool, self._node_id = pool, context.get_node_id()
        self.failure: SetupError | None = None
        self._unreachable_since_s: float | None = None
        try:
            self._client = JobSubmissionClient(context.gcs_address)
        except Exception as error:
            hint = "start the head with its dashboard, and serve on the head or set RAY_API_SERVER_ADDRESS"
            raise SetupError(f"cannot reach Ray's job server ({error}): {hint}") from None
        job_server = self._client.get_address()
        log.warning("The pool %r is on the Ray at %s, with jobs at %s", pool, context.gcs_address, job_server)

    def new_ray_job_id(self, batch_id: str) -> str:
        return f"{batch_id}-{new_id()[:6]}"  # Ray takes an id only once

    def start(self, record: Json) -> None:
        with self._explaining():
            self._client.submit_job(
                entrypoint="exec " + shlex.join([sys.executable, "-m", job.__name__, record["id"]]),
                submission_id=record["ray_job_id"],
                runtime_env={"env_vars": {"PREFILL_POOL_POOL": self._pool}},
                entrypoint_label_selector={"ray.io/node-id": self._node_id},  # where the state folder is
            )

    def state(self, record: Json) -> JobState:
        if record["ray_job_id"]:
            with contextlib.suppress(_NoSuchJob), self._explaining():  # It ran on an earlier Ray.
                return _ENDED.get(self._client.get_job_status(record["ray_job_id"]), "running")
        return "absent"

    def fault(self, record: Json) -> SetupError:
        with self._explaining():
            details = self._client.get_job_info(record["ray_job_id"])
        if (status := details.driver_exit_code) is None:
            return SetupError("Ray lost its job")
        # The message ends with the job's log.
        _, said, cause = (details.message or "").rpartition(f"\n{job.ERROR_PREFIX}")
        if said and status == 2:
            return SetupError(cause.partition("\n")[0])
        return SetupError(f"its job ended with status {status}; `ray job logs` may say why")

    def stop(self, record: Json) -> None:
        if record["ray_job_id"]:
            with self._explaining():
                self._client.stop_job(record["ray_job_id"])

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Ray's own messages hold ids and whole stacks, so no two would read the same."""
        server = f"Ray's job server at {self._client.get_address()}"
        since_s, self._unreachable_since_s = self._unreachable_since_s or time.monotonic(), None
        try:
            yield
        except OSError:
            self._unreachable_since_s = since_s
            if time.monotonic() - since_s > _PATIENCE_S:
                self.failure = SetupError(f"{server} has not answered for {_PATIENCE_S} s: start the Ray head anew")
            raise SetupError(f"cannot reach {server}") from None
        except RuntimeError as error:
            gist = str(error).partition(":")[0]
            raise (_NoSuchJob if "404" in gist else SetupError)(f"{server} says: {gist}") from None
