"""Batches: their records, and the watch over the jobs that run them."""

import contextlib
import json
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal, Protocol

from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..pipeline.batch import Batch
from ..pipeline.responses import Json, new_id
from .files import FileStore
from .job import BatchFolder
from .state import load, save

log = logging.getLogger(__name__)

_UNFINISHED = ("validating", "in_progress", "cancelling")
_MAX_FAILED_JOBS = 3
_POLL_S = 0.5
_CLOSE_TIMEOUT_S = 20
_SWEEP_INTERVAL_S = 600

JobState = Literal["absent", "running", "succeeded", "failed"]


class Jobs(Protocol):
    """Runs `job.run_batch` for a batch's record: as a Ray job, or on a thread."""

    def new_ray_job_id(self, batch_id: str) -> str | None:
        """The record holds this before its job starts, so that no job is ever lost track of."""

    def start(self, record: Json) -> None: ...

    def state(self, record: Json) -> JobState:
        """Of the batch's latest job. One that was stopped, or that went with an earlier server, is absent."""

    def stop(self, record: Json) -> None:
        """Returns at once, perhaps before the job has ended."""


class Batches:
    """A batch's record is the truth. A thread keeps a job running for each that is unfinished."""

    def __init__(self, settings: Settings, files: FileStore, jobs: Jobs) -> None:
        self._settings, self._files, self._jobs = settings, files, jobs
        records = filter(None, map(load, settings.state_dir.glob("batches/*/batch.json")))
        self._records = {record["id"]: record for record in records}
        self._failed_jobs: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="batches", daemon=True)
        self._thread.start()

    def create(self, input_file_id: str, endpoint: str, window: str, metadata: dict[str, str] | None) -> Json:
        source = self._files.path(input_file_id)
        if len(self._unfinished()) >= (limit := self._settings.max_queued_batches):
            raise RequestError(f"{limit} batches are unfinished, which is the limit", 429, "queue_full")
        record: Json = {"id": f"batch_{new_id()}", "object": "batch", "status": "validating", "metadata": metadata}
        record |= {"input_file_id": input_file_id, "endpoint": endpoint, "completion_window": window}
        record |= {"created_at": int(time.time()), "request_counts": {"total": 0, "completed": 0, "failed": 0}}
        record |= {"output_file_id": None, "error_file_id": None, "errors": None, "ray_job_id": None}
        folder = self._folder(record)
        folder.path.mkdir(parents=True)
        os.link(source, folder.input)  # so that deleting the file does not harm the batch
        return self._update(record)

    def get(self, batch_id: str) -> Json:
        if (record := self._records.get(batch_id)) is None:
            raise RequestError(f"no batch has the id {batch_id[:100]!r}", 404, "not_found")
        report = load(self._folder(record).report) if record["status"] in _UNFINISHED else None
        return record | report if report and "error" not in report else record

    def all(self) -> list[Json]:
        return [self.get(batch_id) for batch_id in list(self._records)]

    def cancel(self, batch_id: str) -> Json:
        with self._lock:
            if (record := self.get(batch_id))["status"] not in (*_UNFINISHED, "cancelled"):
                raise RequestError(f"the batch is already {record['status']}", 409, "conflict")
            return record if record["status"].startswith("cancel") else self._update(record, status="cancelling")

    def close(self) -> None:
        """Unfinished batches stay so, and go on when a server next uses this state folder."""
        self._closed.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():  # Ray's job client has no timeouts
            return
        for record in self._unfinished():
            with contextlib.suppress(RuntimeError, OSError):
                self._jobs.stop(record)

    def _watch(self) -> None:
        swept_s = 0.0
        while not self._closed.wait(_POLL_S):
            unfinished = self._unfinished()
            for rank, record in enumerate(unfinished):
                with _logging_faults(record["id"]):
                    if rank < self._settings.max_jobs or record["status"] == "cancelling":
                        self._advance(record)
            if time.time() - swept_s > min(_SWEEP_INTERVAL_S, self._settings.file_lifetime_s):
                swept_s = time.time()
                with _logging_faults("expiring files"):  # a batch may need any file that was alive at its creation
                    self._files.expire(min([swept_s, *(record["created_at"] for record in unfinished)]))

    def _advance(self, record: Json) -> None:
        state = self._jobs.state(record)
        if state == "running":
            if record["status"] == "cancelling":
                self._jobs.stop(record)
        elif state == "succeeded":
            self._conclude(record, "completed")
        elif record["status"] == "cancelling":
            self._conclude(record, "cancelled")
        elif state == "failed" and self._failed_jobs[record["id"]] + 1 >= _MAX_FAILED_JOBS:
            place = f"the Ray job {record['ray_job_id']}" if record["ray_job_id"] else "the server's log"
            cause = (load(self._folder(record).report) or {}).get("error", f"see {place}")
            self._conclude(
                record, "failed", errors={"object": "list", "data": [{"code": "job_failed", "message": cause}]}
            )
        else:
            self._failed_jobs[record["id"]] += state == "failed"
            self._start(record)

    def _start(self, record: Json) -> None:
        with self._lock:
            if self._records[record["id"]]["status"] == "cancelling":
                return
            record = self._update(record, status="in_progress", ray_job_id=self._jobs.new_ray_job_id(record["id"]))
        self._jobs.start(record)

    def _conclude(self, record: Json, status: str, **fields: object) -> None:
        folder, counts = self._folder(record), Counter[str]()
        if status != "completed" and folder.rows.exists() and folder.rows.stat().st_size:
            with Batch(folder.input, folder.rows) as batch:  # puts what was answered in order
                batch.finish()

        def rows(kind: str) -> Iterator[bytes]:
            with folder.rows.open("rb") as file:
                for row in file:
                    if (json.loads(row)["error"] is None) == (kind == "completed"):
                        counts[kind] += 1
                        yield row

        for kind, name in [("completed", "output"), ("failed", "error")] if folder.rows.exists() else []:
            file = self._files.add(rows(kind), f"{record['id']}_{name}.jsonl", "batch_output")
            if counts[kind]:
                fields[f"{name}_file_id"] = file["id"]
            else:
                self._files.delete(file["id"])
        latest = self.get(record["id"])
        request_counts = latest["request_counts"] | {"completed": counts["completed"], "failed": counts["failed"]}
        self._update(latest, status=status, request_counts=request_counts, **fields)
        for path in (folder.input, folder.rows, folder.report):
            path.unlink(missing_ok=True)

    def _update(self, record: Json, **fields: object) -> Json:
        with self._lock:
            record = record | fields
            if "status" in fields:
                record.setdefault(f"{fields['status']}_at", int(time.time()))
            save(self._folder(record).record, record)
            self._records[record["id"]] = record
            return record

    def _unfinished(self) -> list[Json]:
        records = [record for record in list(self._records.values()) if record["status"] in _UNFINISHED]
        return sorted(records, key=lambda record: record["created_at"])

    def _folder(self, record: Json) -> BatchFolder:
        return BatchFolder.of(self._settings, record["id"])


@contextlib.contextmanager
def _logging_faults(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a full disk or a busy job server: the next round tries again
        log.warning("%s: %s", subject, error)
