"""Runs a batch: keeps a bounded window of lines in the pool, and writes each row as it arrives."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from ..media.reader import MediaReader, Unreadable
from .answering import Pipeline, Prepared
from .batch import Batch, IndexedLine
from .batch_input import Line
from .lines import start_line
from .pace import Pace
from .responses import Json
from .unverified import PartialCheck, unverified_notice

log = logging.getLogger(__name__)

_READERS = 8  # threads that read, download and hash


@dataclass(frozen=True)
class Progress:
    """How far a run has come, in lines."""

    total: int
    answered: int = 0
    kept: int = 0  # answered by an earlier run
    failed: int = 0
    tiles: int = 0
    tiles_encoded: int = 0
    seconds: float = 0.0
    first_error: str | None = None
    unverified: int = 0  # of those kept: their media could not be read
    cut: int = 0  # of those answered or kept: they ended at their token limit
    first_cut: str | None = None
    first_cut_line: int | None = None
    paced_s: float | None = None  # what `seconds_left` is, in a run that knows which lines have earlier answers

    @property
    def left(self) -> int:
        return self.total - self.answered - self.kept - self.failed

    @property
    def hit_rate(self) -> float:
        return 1 - self.tiles_encoded / self.tiles if self.tiles else 0.0

    @property
    def seconds_left(self) -> float | None:
        if self.paced_s is not None:
            return self.paced_s
        return self.left * self.seconds / self.answered if self.answered else None

    def _after(self, row: Json | None, seconds: float) -> "Progress":
        if row is None:
            return replace(self, kept=self.kept + 1, seconds=seconds)
        if row["error"]:
            first_error = self.first_error or row["error"]["message"]
            return replace(self, failed=self.failed + 1, seconds=seconds, first_error=first_error)
        items = row["response"]["body"]["prefill_pool"]["items"]
        tiles = self.tiles + sum(item["tiles"] for item in items)
        encoded = self.tiles_encoded + sum(item["encoded"] for item in items)
        progress = replace(self, answered=self.answered + 1, tiles=tiles, tiles_encoded=encoded, seconds=seconds)
        return progress._noting_cut(row, row["line"])

    def _noting_cut(self, row: Json, line: int) -> "Progress":
        if not _is_cut(row["response"]["body"]):
            return self
        first = min(line, self.first_cut_line or line)
        return replace(self, cut=self.cut + 1, first_cut=f"line {first}", first_cut_line=first)


def _is_cut(response: Json) -> bool:
    """A request with `max_tokens: 0` ends at its limit too, but has asked for no answer."""
    reasons = (choice["finish_reason"] for choice in response.get("choices", []))
    return "length" in reasons and response["usage"]["completion_tokens"] > 0


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class Result:
    progress: Progress
    stats: Json  # of this run alone


@dataclass
class _Started:
    indexed: IndexedLine
    earlier_row: Json  # empty if it has none
    kept_at: str | None = None  # the precision of its earlier answer, if that stands
    line_fingerprint: str = ""
    row: Json | None = None  # stays None if its earlier answer stands
    unverified_because: str | None = None


class Runner:
    def __init__(self, batch: Batch, pipeline: Pipeline, reader: MediaReader, window: int) -> None:
        self._batch, self._pipeline, self._reader, self._window = batch, pipeline, reader.for_job(), window
        self._partial_check = PartialCheck(pipeline, self._reader)
        self.notices: list[str] = []
        self._first_unverified, self._borrowed = "", 0
        # One message for each line, unless an error ends the run.
        self._finished: queue.SimpleQueue[_Started | BaseException] = queue.SimpleQueue()
        self._in_pool: set[Future[Json | None]] = set()
        self._stopped = threading.Event()

    def run(self, limit: int | None = None, on_progress: OnProgress | None = None) -> Progress:
        """Runs until every line has a row, or `limit` lines have got a new one."""
        pace = Pace(self._batch.total, sum(bool(indexed.answered_as) for indexed in self._batch.indexed_lines()))
        progress, started_s = Progress(self._batch.total), time.monotonic()
        indexed_lines, unfinished = self._batch.indexed_lines(), 0
        readers = ThreadPoolExecutor(_READERS, "reader")
        try:
            while True:
                room = self._window if limit is None else min(self._window, limit - progress.answered - progress.failed)
                while unfinished < room and (indexed := next(indexed_lines, None)):
                    readers.submit(self._start, indexed)
                    unfinished += 1
                if not unfinished:
                    break
                finished = self._finished.get()
                if isinstance(finished, BaseException):
                    raise finished
                unfinished -= 1
                row, seconds = finished.row, time.monotonic() - started_s
                pace.observe(seconds, bool(finished.indexed.answered_as), row is None, bool(row and not row["error"]))
                progress = replace(self._record(finished, progress)._after(row, seconds), paced_s=pace.seconds_left)
                if on_progress:
                    on_progress(progress)
        finally:
            self._stopped.set()
            readers.shutdown(wait=False, cancel_futures=True)
            for unanswered in self._in_pool.copy():
                unanswered.cancel()
        self._batch.finish()
        if self._borrowed:
            self._pipeline.count_borrowed(self._borrowed)
        if progress.unverified:
            self.notices.append(notice := unverified_notice(progress.unverified, self._first_unverified))
            log.warning("%s", notice)
        return progress

    def _record(self, finished: _Started, progress: Progress) -> Progress:
        if row := finished.row:
            has_media = not row["error"] and row["response"]["body"]["prefill_pool"]["items"]
            self._batch.write(row | {"line_fingerprint": finished.line_fingerprint} if has_media else row)
            return progress
        self._borrowed += finished.kept_at != self._pipeline.precision
        progress = progress._noting_cut(finished.earlier_row, finished.indexed.number)
        if finished.unverified_because:
            self._first_unverified = self._first_unverified or finished.unverified_because
            return replace(progress, unverified=progress.unverified + 1)
        self._batch.confirm(finished.indexed, finished.line_fingerprint)
        return progress

    def _start(self, indexed: IndexedLine) -> None:
        try:
            line = self._batch.read(indexed)
            started = _Started(indexed, self._batch.earlier_row(indexed) if indexed.answered_as else {})
            row = start_line(self._pipeline, indexed.number, line, self._reader, partial(self._stands, started, line))
            # A kept row goes on naming the precision that computed it, so that a run at that one still keeps it.
            started.line_fingerprint = self._pipeline.line_fingerprint(line, started.kept_at)
        except Exception as error:
            self._finished.put(error)
            return
        self._in_pool.add(row)
        row.add_done_callback(partial(self._finish, started))
        if self._stopped.is_set():
            row.cancel()

    def _stands(self, started: _Started, line: Line, found: Prepared | Unreadable) -> bool:
        if not started.earlier_row:
            return False
        if isinstance(found, Prepared):
            started.kept_at = self._pipeline.answered_at(line, found, started.earlier_row)
        else:
            started.kept_at = self._partial_check.answered_at(line, started.earlier_row)
            started.unverified_because = found.message
        return bool(started.kept_at)

    def _finish(self, started: _Started, row: Future[Json | None]) -> None:
        self._in_pool.discard(row)
        if not row.cancelled():
            self._finished.put(row.exception() or replace(started, row=row.result()))
