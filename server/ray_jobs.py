"""Runs each batch as a Ray job, which joins the server's pool by its name."""

import logging
import shlex
import sys

import ray
from ray.job_submission import JobStatus, JobSubmissionClient

from ..configs.errors import SetupError
from ..pipeline.responses import Json, new_id
from . import job
from .batches import JobState

log = logging.getLogger(__name__)

_ENDED: dict[JobStatus, JobState] = {
    JobStatus.SUCCEEDED: "succeeded",
    JobStatus.FAILED: "failed",
    JobStatus.STOPPED: "absent",
}


class RayJobs:
    """A `batches.Jobs`, on the Ray that this process is connected to."""

    def __init__(self, pool: str) -> None:
        context = ray.get_runtime_context()
        self._pool, self._node_id = pool, context.get_node_id()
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
        self._client.submit_job(
            entrypoint="exec " + shlex.join([sys.executable, "-m", job.__name__, record["id"]]),
            submission_id=record["ray_job_id"],
            runtime_env={"env_vars": {"PREFILL_POOL_POOL": self._pool}},
            entrypoint_label_selector={"ray.io/node-id": self._node_id},  # where the state folder is
        )

    def state(self, record: Json) -> JobState:
        if not record["ray_job_id"]:
            return "absent"
        try:
            return _ENDED.get(self._client.get_job_status(record["ray_job_id"]), "running")
        except RuntimeError as error:
            if "404" in str(error).partition(":")[0]:  # it ran on an earlier Ray
                return "absent"
            raise

    def stop(self, record: Json) -> None:
        if record["ray_job_id"]:
            self._client.stop_job(record["ray_job_id"])
