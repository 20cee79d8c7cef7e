"""Batches' records, from their creation to their conclusion."""

import contextlib
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator

from blake3 import blake3

from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..pipeline.responses import Json, new_id
from .batch_folder import BatchFolder
from .files import FileStore, Position, creation_time, load, position, save, sweep_drafts

_UNFINISHED = ("validating", "in_progress", "cancelling")


class Batches:
    """A batch's saved record is the truth: a change that cannot be saved has not happened."""

    def __init__(self, settings: Settings, files: FileStore) -> None:
        self._settings, self._files = settings, files
        self._records: dict[str, Json] = {}
        self._unfinished: dict[str, Json] = {}  # a part of the records, so that a step need not read them all
        self._ended: list[str] = []  # the others' ids, in the order of their ends
        self._setbacks: dict[str, Json] = {}  # These are not saved, since a full disk is one.
        self._headway_at_setback: dict[str, int] = {}
        self._lock = threading.RLock()
        for path in settings.state_dir.glob("batches/batch_*"):
            self._take_up(BatchFolder(path))
        self._ended.sort(key=lambda batch_id: _end(self._records[batch_id]))

    def create(
        self,
        input_file_id: str,
        endpoint: str,
        window: str,
        metadata: dict[str, str] | None,
        output_lifetime_s: int | None = None,
        output: str | None = None,
    ) -> Json:
        """Only a job from bucket to bucket has an `output`."""
        source = self._files.path(input_file_id)
        if len(self.unfinished()) >= (limit := self._settings.max_queued_batches):
            raise RequestError(f"{limit} batches are unfinished, which is the limit", 429, "queue_full")
        record: Json = {"id": f"batch_{new_id()}", "object": "batch", "status": "validating", "metadata": metadata}
        record |= {"input_file_id": input_file_id, "endpoint": endpoint, "completion_window": window}
        record |= {"input_filename": self._files.get(input_file_id)["filename"]}
        record |= {"request_counts": {"total": 0, "completed": 0, "failed": 0}}
        record |= {"output_file_id": None, "error_file_id": None, "errors": None, "ray_job_id": None}
        record |= {"output": output} if output else {}
        if output_lifetime_s:
            record["output_expires_after"] = {"anchor": "created_at", "seconds": output_lifetime_s}
        folder = self.folder(record["id"])
        try:
            folder.path.mkdir(parents=True)
            os.link(source, folder.input)
            folder.keep_uploads(self._files.folder)
            with self._lock:
                return self._save(record | creation_time())
        except OSError:
            shutil.rmtree(folder.path, ignore_errors=True)
            raise

    def get(self, batch_id: str) -> Json:
        # The report is read first, since a batch that concludes changes its record and then deletes its report.
        is_unfinished = self._record(batch_id)["status"] in _UNFINISHED
        progress = self._report(batch_id) | self._setbacks.get(batch_id, {}) if is_unfinished else {}
        record = self._record(batch_id)
        return record | progress if record["status"] in _UNFINISHED else record

    def all(self) -> list[Json]:
        return [self.get(batch_id) for batch_id in list(self._records)]

    def unfinished(self) -> list[Json]:
        """The records of the unfinished batches, oldest first."""
        return sorted(self._unfinished.copy().values(), key=position)

    def last_ended(self, limit: int) -> list[str]:
        """The ids of the batches that ended last, the latest first."""
        return self._ended[-limit:][::-1]

    @property
    def ended_count(self) -> int:
        return len(self._ended)

    def is_held_up(self, batch_id: str) -> bool:
        """Whether a batch has had a setback, and no new reply since."""
        headway = self._headway_at_setback.get(batch_id)
        return headway is not None and self.folder(batch_id).headway <= headway

    def folder(self, batch_id: str) -> BatchFolder:
        return BatchFolder.of(self._settings, batch_id)

    def cancel(self, batch_id: str) -> Json:
        with self._lock:
            if (status := self._record(batch_id)["status"]) not in (*_UNFINISHED, "cancelled"):
                raise RequestError(f"the batch is already {status}", 409, "conflict")
            if not status.startswith("cancel"):
                self._change(batch_id, "cancelling")
            return self.get(batch_id)

    def begin(self, batch_id: str, ray_job_id: str | None) -> Json | None:
        """The record for a job that is about to start, or None if the batch has been cancelled."""
        with self._lock:
            if self._record(batch_id)["status"] == "cancelling":
                return None
            return self._change(batch_id, "in_progress", ray_job_id=ray_job_id)

    def note_setback(self, batch_id: str, cause: str, dead_jobs: int) -> None:
        self._setbacks[batch_id] = {"setback": {"cause": cause, "dead_jobs": dead_jobs}}
        self._headway_at_setback[batch_id] = self.folder(batch_id).headway

    def conclude(self, batch_id: str, status: str, cause: str | None = None) -> None:
        """Turns a batch's replies into files. If this is cut short, at any point, it can be done again."""
        folder, counts = self.folder(batch_id), Counter(completed=0, failed=0)
        if status != "completed":
            folder.sort_rows()
        fields = self._record(batch_id) | self._report(batch_id)
        fields.pop("seconds_left", None)
        fields["output_file_id"] = self._publish(batch_id, "output", "completed", counts)
        fields["error_file_id"] = self._publish(batch_id, "error", "failed", counts)
        fields["request_counts"] = fields["request_counts"] | ({} if "output" in fields else counts)
        if cause := fields.pop("fault", cause):
            status = "failed" if status == "completed" else status
            fields["errors"] = {"object": "list", "data": [{"code": "job_failed", "message": cause}]}
        self._save(fields | {"status": status, f"{status}_at": int(time.time())})
        self._setbacks.pop(batch_id, None)
        self._headway_at_setback.pop(batch_id, None)
        folder.clear()

    def _publish(self, batch_id: str, name: str, kind: str, counts: Counter[str]) -> str | None:
        """The file's id follows from the batch's, so a second attempt replaces the file of the first."""
        filename, folder = f"{batch_id}_{name}.jsonl", self.folder(batch_id)
        file_id = f"file-{blake3(filename.encode()).hexdigest(16)}"

        def replies() -> Iterator[bytes]:
            for reply in folder.read_rows(failed=kind == "failed"):
                counts[kind] += 1
                yield reply

        with contextlib.suppress(RequestError):
            self._files.delete(file_id)
        if not any(folder.read_rows(failed=kind == "failed")):
            return None
        lifetime_s = self._record(batch_id).get("output_expires_after", {}).get("seconds")
        self._files.add(replies(), filename, "batch_output", lifetime_s, file_id)
        return file_id

    def _take_up(self, folder: BatchFolder) -> None:
        """Loads a batch from its folder. The server that wrote it may have been killed at any point."""
        if (record := load(folder.record)) is None:  # It was never accepted.
            shutil.rmtree(folder.path, ignore_errors=True)
            return
        self._remember(record)
        if record["status"] not in _UNFINISHED:
            folder.clear()
            return
        sweep_drafts(folder.path)
        if not folder.uploads.exists():  # Release 0.1.0 kept none.
            with contextlib.suppress(OSError):  # Each of its jobs tries again.
                folder.keep_uploads(self._files.folder)

    def _record(self, batch_id: str) -> Json:
        if (record := self._records.get(batch_id)) is None:
            raise RequestError(f"no batch has the id {batch_id[:100]!r}", 404, "not_found")
        return record

    def _report(self, batch_id: str) -> Json:
        report = load(self.folder(batch_id).report) or {}
        return report if "request_counts" in report else {}  # Release 0.1.0 left a job's error there.

    def _change(self, batch_id: str, status: str, **fields: object) -> Json:
        record = self._record(batch_id) | {"status": status, **fields}
        record.setdefault(f"{status}_at", int(time.time()))
        return self._save(record)

    def _save(self, record: Json) -> Json:
        with self._lock:
            save(self.folder(record["id"]).record, record)
            self._remember(record)
            return record

    def _remember(self, record: Json) -> None:
        batch_id = record["id"]
        had_ended = batch_id in self._records and batch_id not in self._unfinished
        self._records[batch_id] = record
        if record["status"] in _UNFINISHED:
            self._unfinished[batch_id] = record
        elif not had_ended:
            self._ended.append(batch_id)
            self._unfinished.pop(batch_id, None)


def _end(record: Json) -> tuple[int, Position]:
    return record.get(f"{record['status']}_at", 0), position(record)
