"""The job that runs one batch: on a thread, or as the Ray job `python -m prefill_pool.server.job BATCH_ID`."""

import contextlib
import gc
import shutil
import signal
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ..configs.errors import SetupError
from ..configs.polling import polling
from ..configs.settings import Settings, load_settings
from ..jobs.backends import OpenBackend
from ..jobs.batch import answer_batch
from ..jobs.orders import JOBS_URL, Order, result_fields
from ..pipeline.backends.pool import PoolBackend, Session
from ..pipeline.batch_file import raw_lines
from ..pipeline.progress import OnProgress, Progress, Result
from ..pipeline.responses import Json
from ..storage.reader import MediaPolicy, MediaReader
from .batch_folder import BatchFolder
from .dispatcher import JobState
from .files import disk_error, load, save

ERROR_PREFIX = "error: "  # of the line in a Ray job's log that says why it failed
_REPORT_INTERVAL_S = 0.5
_ORDERS = TypeAdapter[Order](Order)


class _Job(NamedTuple):
    backend: PoolBackend
    end: Future[None]


class ThreadJobs:
    """A `dispatcher.Jobs`."""

    failure: SetupError | None = None

    def __init__(self, session: Session, max_jobs: int) -> None:
        self._session = session
        self._threads = ThreadPoolExecutor(max_jobs, "job")
        self._jobs: dict[str, _Job] = {}  # The latest job of each batch, by the batch's id.

    def new_ray_job_id(self, batch_id: str) -> None:
        return None

    def start(self, record: Json) -> None:
        backend, settings = self._session.backend(), self._session.client.config.settings
        self._jobs[record["id"]] = _Job(backend, self._threads.submit(run_batch, backend, settings, record["id"]))

    def state(self, record: Json) -> JobState:
        if (job := self._jobs.get(record["id"])) is None:
            return "absent"
        if not job.end.done():
            return "running"
        if job.end.exception() is None:
            return "succeeded"
        return "absent" if job.backend.is_stopped else "failed"

    def fault(self, record: Json) -> BaseException:
        error = self._jobs[record["id"]].end.exception()
        assert error
        return error

    def stop(self, record: Json) -> None:
        if job := self._jobs.get(record["id"]):
            job.backend.stop()

    def close(self) -> None:
        """Returns once no job writes to the state folder any more."""
        for job in list(self._jobs.values()):
            job.backend.stop()
        self._threads.shutdown(cancel_futures=True)


def server_reader(settings: Settings, uploads: Path) -> MediaReader:
    """For requests from outside: only uploads, and what the settings allow."""
    policy = MediaPolicy.of(settings, uploads)
    return MediaReader(policy, base=next(iter(settings.media_folders), Path("/")))


def run_batch(backend: PoolBackend, settings: Settings, batch_id: str) -> None:
    """Failed lines are part of a batch's result, not a failure of its job."""
    folder, latest = BatchFolder.of(settings, batch_id), deque[Progress](maxlen=1)
    earlier = (load(folder.report) or {}).get("request_counts", {}).get("completed", 0)  # It takes time to find those.
    is_order = (load(folder.record) or {}).get("endpoint") == JOBS_URL

    def report() -> None:
        with contextlib.suppress(OSError, IndexError):  # The rows are what counts, and they may still fit.
            save(folder.report, _report(latest.pop(), is_order, earlier))

    open_backend = OpenBackend(settings, lambda: backend)
    try:
        with polling(report, _REPORT_INTERVAL_S):
            result = (_run_order if is_order else _answer_lines)(folder, open_backend, latest.append)
        fields = result_fields(result) if is_order else {"stats": result.stats, "counts": backend.counts}
        save(folder.report, _report(result.progress, is_order) | fields)
    except OSError as error:
        raise SetupError(disk_error(error, f"the state folder {settings.state_dir}").message) from None
    except SetupError as error:
        assert backend.session
        if not is_order or backend.is_stopped or not backend.session.client.has_ready_worker():
            raise
        # The pool is sound, so another try would meet the same source or output.
        save(folder.report, (load(folder.report) or _report(Progress(0), is_order)) | {"fault": str(error)})


def _answer_lines(folder: BatchFolder, open_backend: OpenBackend, on_progress: OnProgress) -> Result:
    settings = open_backend.settings
    folder.keep_uploads(settings.state_dir / "files")  # Some may have come since the batch was accepted.
    with folder.input.open("rb") as lines:
        on_progress(Progress(sum(1 for _ in raw_lines(lines))))
    reader = server_reader(settings, folder.uploads)
    return answer_batch(folder.input, folder.rows, open_backend, None, on_progress, reader)


def _run_order(folder: BatchFolder, open_backend: OpenBackend, on_progress: OnProgress) -> Result:
    order, settings = _ORDERS.validate_json(folder.input.read_bytes()), open_backend.settings
    order.check_allowed(settings)  # The server may have been started again with other settings.
    open_backend.policy, open_backend.shares_state = MediaPolicy.of(settings), True
    result = order.run(open_backend, on_progress)
    shutil.rmtree(order.local_folder, ignore_errors=True)  # The bucket has all of it.
    return result


def _report(progress: Progress, is_order: bool, at_least: int = 0) -> Json:
    completed = max(at_least, progress.answered + progress.kept)
    counts = {"total": progress.total, "completed": completed, "failed": progress.failed}
    tiles = {"total": progress.tiles, "encoded": progress.tiles_encoded}
    whole = {"progress": asdict(progress)} if is_order else {}
    return {"request_counts": counts, "tiles": tiles, "seconds_left": progress.seconds_left, **whole}


def _main(batch_id: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        try:
            session = Session.join(Settings.model_construct(pool=load_settings().pool), stack)
            gc.freeze()  # A collection would walk all that Ray has imported, and the rows under way again and again.
            gc.set_threshold(20_000)
            run_batch(session.backend(), session.client.config.settings, batch_id)
        except SetupError as error:
            print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
