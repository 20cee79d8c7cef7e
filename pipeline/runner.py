"""Runs a batch: keeps a bounded window of lines in the pool, and writes each row as it arrives."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from ..media.reader import MediaReader
from .answering import Pipeline
from .batch import Batch, IndexedLine
from .lines import start_line
from .responses import Json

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

    @property
    def left(self) -> int:
        return self.total - self.answered - self.kept - self.failed

    @property
    def hit_rate(self) -> float:
        return 1 - self.tiles_encoded / self.tiles if self.tiles else 0.0

    @property
    def seconds_left(self) -> float | None:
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
        return replace(self, answered=self.answered + 1, tiles=tiles, tiles_encoded=encoded, seconds=seconds)


OnProgress = Callable[[Progress], object]


@dataclass(frozen=True)
class Result:
    progress: Progress
    stats: Json  # of this run alone


class Runner:
    def __init__(self, batch: Batch, pipeline: Pipeline, reader: MediaReader, window: int) -> None:
        self._batch, self._pipeline, self._reader, self._window = batch, pipeline, reader, window
        # One message for each line: its row, None if its earlier answer stands, or an error that ends the run.
        self._finished: queue.SimpleQueue[Json | BaseException | None] = queue.SimpleQueue()
        self._in_pool: set[Future[Json | None]] = set()
        self._stopped = threading.Event()

    def run(self, limit: int | None = None, on_progress: OnProgress | None = None) -> Progress:
        """Runs until every line has a row, or `limit` lines have got a new one."""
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
                row = self._finished.get()
                if isinstance(row, BaseException):
                    raise row
                if row:
                    self._batch.write(row)
                unfinished -= 1
                progress = progress._after(row, time.monotonic() - started_s)
                if on_progress:
                    on_progress(progress)
        finally:
            self._stopped.set()
            readers.shutdown(wait=False, cancel_futures=True)
            for unanswered in self._in_pool.copy():
                unanswered.cancel()
        self._batch.finish()
        return progress

    def _start(self, indexed: IndexedLine) -> None:
        try:
            line = self._batch.read(indexed)
            row = start_line(self._pipeline, indexed.number, line, self._reader, indexed.answered_as)
        except Exception as error:
            self._finished.put(error)
            return
        self._in_pool.add(row)
        row.add_done_callback(self._finish)
        if self._stopped.is_set():
            row.cancel()

    def _finish(self, row: Future[Json | None]) -> None:
        self._in_pool.discard(row)
        if not row.cancelled():
            self._finished.put(row.exception() or row.result())
