"""The job that runs one batch: on a thread, or as the Ray job `python -m prefill_pool.server.job BATCH_ID`."""

import contextlib
import signal
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ..configs.errors import SetupError
from ..configs.polling import polling
from ..configs.settings import Settings, load_settings
from ..jobs.backends import OpenBackend
from ..jobs.batch import answer_batch
from ..pipeline.backends.pool import PoolBackend, Session
from ..pipeline.batch_file import raw_lines
from ..pipeline.progress import Progress
from ..pipeline.responses import Json
from ..storage.reader import MediaPolicy, MediaReader
from .batch_folder import BatchFolder
from .dispatcher import JobState
from .files import disk_error, load, save

ERROR_PREFIX = "error: "  # of the line in a Ray job's log that says why it failed
_REPORT_INTERVAL_S = 0.5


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
    policy = MediaPolicy(settings.media_folders, settings.media_hosts, uploads, settings.media_prefixes)
    return MediaReader(policy, base=next(iter(settings.media_folders), Path("/")))


def run_batch(backend: PoolBackend, settings: Settings, batch_id: str) -> None:
    """Failed lines are part of a batch's result, not a failure of its job."""
    folder, latest = BatchFolder.of(settings, batch_id), deque[Progress](maxlen=1)
    earlier = (load(folder.report) or {}).get("request_counts", {}).get("completed", 0)  # It takes time to find those.

    def report() -> None:
        with contextlib.suppress(OSError, IndexError):  # The rows are what counts, and they may still fit.
            save(folder.report, _report(latest.pop(), earlier))

    try:
        folder.keep_uploads(settings.state_dir / "files")  # Some may have come since the batch was accepted.
        with folder.input.open("rb") as lines:
            latest.append(Progress(sum(1 for _ in raw_lines(lines))))
        report()
        reader, open_backend = server_reader(settings, folder.uploads), OpenBackend(settings, lambda: backend)
        with polling(report, _REPORT_INTERVAL_S):
            result = answer_batch(folder.input, folder.rows, open_backend, None, latest.append, reader)
        save(folder.report, _report(result.progress) | {"stats": result.stats, "counts": backend.counts})
    except OSError as error:
        raise SetupError(disk_error(error, f"the state folder {settings.state_dir}").message) from None


def _report(progress: Progress, at_least: int = 0) -> Json:
    completed = max(at_least, progress.answered + progress.kept)
    counts = {"total": progress.total, "completed": completed, "failed": progress.failed}
    tiles = {"total": progress.tiles, "encoded": progress.tiles_encoded}
    return {"request_counts": counts, "tiles": tiles, "seconds_left": progress.seconds_left}


def _main(batch_id: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        try:
            session = Session.join(Settings.model_construct(pool=load_settings().pool), stack)
            run_batch(session.backend(), session.client.config.settings, batch_id)
        except SetupError as error:
            print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
