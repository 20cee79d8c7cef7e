"""The Ray job that runs one batch: `python -m prefill_pool.server.job BATCH_ID`."""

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


def run_batch(batch_id: str) -> int:
    """Failed lines are part of a batch's result, not a failure of its job."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reported_s = 0.0

    def report(progress: Progress) -> None:
        nonlocal reported_s
        if not progress.left or time.monotonic() - reported_s > _REPORT_INTERVAL_S:
            reported_s = time.monotonic()
            save(folder.report, _report(progress))

    with contextlib.ExitStack() as stack:
        session = Session.join(Settings.model_construct(pool=load_settings().pool), stack)
        settings = session.client.config.settings
        folder = BatchFolder.of(settings, batch_id)
        try:
            batch = stack.enter_context(Batch(folder.input, folder.rows))
            report(Progress(batch.total))
            result = session.run(batch, server_reader(settings), None, report)
            save(folder.report, _report(result.progress) | {"stats": result.stats})
        except SetupError as error:
            save(folder.report, {"error": str(error).replace(f"{folder.path}/", "")})
            print(f"error: {error}", file=sys.stderr)
            return 2
    return 0


def _report(progress: Progress) -> Json:
    counts = {"total": progress.total, "completed": progress.answered + progress.kept, "failed": progress.failed}
    return {"request_counts": counts, "tiles": {"total": progress.tiles, "encoded": progress.tiles_encoded}}


if __name__ == "__main__":
    sys.exit(run_batch(sys.argv[1]))
