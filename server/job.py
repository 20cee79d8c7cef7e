"""The job that runs one batch. As a Ray job, it is `python -m prefill_pool.server.job BATCH_ID`."""

import contextlib
import signal
import sys
import time
from pathlib import Path

from ..configs.errors import SetupError
from ..configs.settings import Settings, load_settings
from ..jobs.batch import answer_batch
from ..pipeline.backends.pool import PoolBackend
from ..pipeline.backends.session import Session
from ..pipeline.batch_lines import raw_lines
from ..pipeline.progress import Progress
from ..pipeline.responses import Json
from ..storage.reader import MediaPolicy, MediaReader
from .batch_folder import BatchFolder
from .state import disk_error, save

ERROR_PREFIX = "error: "  # of the line in a Ray job's log that says why it failed
_REPORT_INTERVAL_S = 0.5


class JobStopped(SetupError):
    """Ends a job that the server has told to stop."""


def server_reader(settings: Settings, uploads: Path) -> MediaReader:
    """For requests from outside: only uploads, and what the settings allow."""
    policy = MediaPolicy(settings.media_folders, settings.media_hosts, uploads, settings.media_prefixes)
    return MediaReader(policy, base=next(iter(settings.media_folders), Path("/")))


def run_batch(session: Session, batch_id: str) -> None:
    """Failed lines are part of a batch's result, not a failure of its job."""
    settings = session.client.config.settings
    folder, reported_s = BatchFolder.of(settings, batch_id), 0.0

    def report(progress: Progress) -> None:
        nonlocal reported_s
        if not progress.left or time.monotonic() - reported_s > _REPORT_INTERVAL_S:
            reported_s = time.monotonic()
            with contextlib.suppress(OSError):  # The rows are what counts, and they may still fit.
                save(folder.report, _report(progress))

    try:
        folder.keep_uploads(settings.state_dir / "files")  # Some may have come since the batch was accepted.
        with folder.input.open("rb") as lines:
            report(Progress(sum(1 for _ in raw_lines(lines))))
        backend, reader = PoolBackend(session), server_reader(settings, folder.uploads)
        result = answer_batch(folder.input, folder.rows, lambda is_small=None, tune=None: backend, None, report, reader)
        save(folder.report, _report(result.progress) | {"stats": result.stats, "counts": backend.counts()})
    except OSError as error:
        raise SetupError(disk_error(error, f"the state folder {settings.state_dir}").message) from None


def _report(progress: Progress) -> Json:
    counts = {"total": progress.total, "completed": progress.answered + progress.kept, "failed": progress.failed}
    tiles = {"total": progress.tiles, "encoded": progress.tiles_encoded}
    return {"request_counts": counts, "tiles": tiles, "seconds_left": progress.seconds_left}


def _main(batch_id: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        try:
            run_batch(Session.join(Settings.model_construct(pool=load_settings().pool), stack), batch_id)
        except SetupError as error:
            print(f"{ERROR_PREFIX}{error}", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
