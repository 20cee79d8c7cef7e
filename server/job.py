"""The job that runs one batch. As a Ray job, it is `python -m prefill_pool.server.job BATCH_ID`."""

import contextlib
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from ..api.session import Session
from ..configs.errors import SetupError
from ..configs.settings import Settings, load_settings
from ..media.reader import MediaPolicy, MediaReader
from ..pipeline.batch import Batch
from ..pipeline.responses import Json
from ..pipeline.runner import Progress
from .state import save

_REPORT_INTERVAL_S = 0.5


class JobStopped(SetupError):
    """Ends a job that the server has told to stop, which is no fault of its batch."""


@dataclass(frozen=True)
class BatchFolder:
    """What the server and a job share."""

    path: Path

    @classmethod
    def of(cls, settings: Settings, batch_id: str) -> "BatchFolder":
        return cls(settings.state_dir / "batches" / batch_id)

    @property
    def record(self) -> Path:
        return self.path / "batch.json"

    @property
    def report(self) -> Path:
        return self.path / "report.json"

    @property
    def input(self) -> Path:
        return self.path / "input.jsonl"

    @property
    def rows(self) -> Path:
        return self.path / "rows.jsonl"


def server_reader(settings: Settings) -> MediaReader:
    """For requests from outside: only uploads, and what the settings allow."""
    policy = MediaPolicy(settings.media_folders, settings.media_hosts, uploads=settings.state_dir / "files")
    return MediaReader(policy, base=next(iter(settings.media_folders), Path("/")))


def run_batch(session: Session, batch_id: str) -> None:
    """Failed lines are part of a batch's result, not a failure of its job."""
    settings = session.client.config.settings
    folder, reported_s = BatchFolder.of(settings, batch_id), 0.0

    def report(progress: Progress) -> None:
        nonlocal reported_s
        if not progress.left or time.monotonic() - reported_s > _REPORT_INTERVAL_S:
            reported_s = time.monotonic()
            save(folder.report, _report(progress))

    try:
        with Batch(folder.input, folder.rows) as batch:
            report(Progress(batch.total))
            result = session.run(batch, server_reader(settings), None, report)
        save(folder.report, _report(result.progress) | {"stats": result.stats})
    except SetupError as error:
        if not isinstance(error, JobStopped):
            save(folder.report, {"error": str(error).replace(f"{folder.path}/", "")})
        raise


def _report(progress: Progress) -> Json:
    counts = {"total": progress.total, "completed": progress.answered + progress.kept, "failed": progress.failed}
    return {"request_counts": counts, "tiles": {"total": progress.tiles, "encoded": progress.tiles_encoded}}


def _main(batch_id: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as stack:
        try:
            run_batch(Session.join(Settings.model_construct(pool=load_settings().pool), stack), batch_id)
        except SetupError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1]))
