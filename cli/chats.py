"""Asks a server about a few pictures in plain chat requests, which spares the start of a job."""

import logging
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby, product
from multiprocessing.pool import ThreadPool

from ..asking.survey import Survey
from ..cache.keys import canonical, digest
from ..configs.errors import RequestError, SetupError
from ..media.reader import MediaReader
from ..pipeline.batch import Batch, IndexedLine
from ..pipeline.batch_output import answered_row, failed_row
from ..pipeline.responses import Json
from ..pipeline.runner import OnProgress, Progress, Result
from ..pipeline.unverified import unverified_notice
from ..workers.stats import Histogram, Snapshot
from .remote import Remote
from .uploads import Upload

log = logging.getLogger(__name__)

_MAX_AT_ONCE = 32


@dataclass(frozen=True)
class _Chat:
    line: int
    custom_id: str | None
    body: Json
    fingerprint: str
    line_fingerprint: str  # with the file's name in place of its bytes


@dataclass(frozen=True)
class Chats:
    remote: Remote
    model: Json  # as /v1/models gives it
    reader: MediaReader

    def run(self, survey: Survey, batch: Batch, limit: int | None, on_progress: OnProgress) -> Result:
        """Gives each of the survey's first `limit` lines a row in `batch`, as soon as its answer arrives."""
        count = min(batch.total, limit or batch.total)
        unverified: list[str] = []
        chats = list(self._unanswered(survey, batch, count, unverified))
        progress, counts = Progress(batch.total, kept=count - len(chats), unverified=len(unverified)), Counter[str]()
        start, started_s = _snapshot(self.remote), time.monotonic()
        # Half of the server's queue is left to others. These threads, unlike an executor's, do not hold up a Ctrl-C.
        with ThreadPool(max(1, min(_MAX_AT_ONCE, self.model["max_queued_requests"] // 2))) as threads:
            for row, row_counts in threads.imap_unordered(self._answer, chats):
                batch.write(row)
                counts.update(row_counts)
                on_progress(progress := progress._after(row, time.monotonic() - started_s))
        batch.finish()
        stats = _snapshot(self.remote).since(start, counts, progress.seconds).document()
        if unverified:
            stats["notices"] = [*stats["notices"], notice := unverified_notice(len(unverified), unverified[0])]
            log.warning("%s", notice)
        return Result(progress, stats)

    def _unanswered(self, survey: Survey, batch: Batch, count: int, unverified: list[str]) -> Iterator[_Chat]:
        """Uploads only the pictures that these need, from the very bytes that their fingerprints cover.

        For each answer that stays though its file cannot be read, the cause goes to `unverified`.
        """
        lines = sorted(batch.indexed_lines())[:count]
        pairs = zip(lines, product(survey.files, survey.questions), strict=False)
        for file, group in groupby(pairs, key=lambda pair: pair[1][0]):
            upload, url = Upload.read(file.url, self.reader), None
            for line, (_, question) in group:
                fingerprint = self._fingerprint(question.body(upload.file_id, file.kind, survey.detail))
                by_name = self._fingerprint(question.body(file.name, file.kind, survey.detail))
                if upload.fault and _was_answered_as(batch, line, by_name):
                    unverified.append(upload.fault)
                elif fingerprint != line.answered_as:
                    url = url or upload.send(self.remote)
                    body = question.body(url, file.kind, survey.detail)
                    yield _Chat(line.number, batch.read(line).custom_id, body, fingerprint, by_name)

    def _fingerprint(self, body: Json) -> str:
        return digest("chat on a server", self.model["fingerprint"], canonical(body))

    def _answer(self, chat: _Chat) -> tuple[Json, dict[str, int]]:
        """Its row, and what it adds to the stats."""
        try:
            response, counts = self.remote.chat(chat.body)
        except RequestError as error:
            return failed_row(chat.line, chat.custom_id, error), {"requests.failed": 1}
        if response.get("system_fingerprint") != self.model["fingerprint"]:
            raise SetupError(f"the model at {self.remote.url} has changed during the run: run again")
        row = answered_row(chat.line, chat.custom_id, response, chat.fingerprint)
        return row | {"line_fingerprint": chat.line_fingerprint}, counts


def _was_answered_as(batch: Batch, line: IndexedLine, line_fingerprint: str) -> bool:
    return bool(line.answered_as) and batch.earlier_row(line).get("line_fingerprint") == line_fingerprint


def _snapshot(remote: Remote) -> Snapshot:
    """What a run's stats take from the whole pool's, read back from their document."""
    stats = remote.call("GET", "/stats")
    redis = stats["redis"]
    info = {"used_memory": redis["bytes"], "maxmemory": redis["max_bytes"], "evicted_keys": redis["evictions"]}
    return Snapshot(
        counts=Counter({"redis.errors": redis["errors"], "disk.errors": stats["disk"]["errors"]})
        + Counter({"redis.kv_blocks_dropped": redis.get("kv_blocks_dropped", 0)}),
        running=0,
        queued=0,
        redis=info if redis["up"] else None,
        startup_s=stats["seconds"]["startup"],
        serving_s=stats["seconds"]["serving"],
        workers=stats["workers"],
        notices=stats["notices"],
        queue_time=Histogram(),
        time_to_first_token=Histogram(),
    )
