"""Has any number of items encoded, a few at a time, and passes over those that fail."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.pool import AsyncResult, ThreadPool
from typing import Generic, Protocol, TypeVar

from ..configs.errors import SetupError, as_request_error
from ..media.reader import media_name
from ..pipeline.encodings import Encoding
from ..pipeline.runner import OnProgress, Progress
from .items import Item

log = logging.getLogger(__name__)

_CACHE_WAITS_S = (0, 0.5, 2, 4)  # before each try of an item that the caches do not take


@dataclass(frozen=True)
class Warmed:
    hash: str
    tiles: int
    encoded: int  # of its tiles, those that no cache had
    cache_bytes: int = 0  # where that is known


class Encoder(Protocol):
    max_at_once: int

    def count_failure(self) -> None: ...


Done = TypeVar("Done", Warmed, Encoding)


class EncodingRun(Generic[Done]):
    def __init__(self, encoder: Encoder, work: Callable[[Item], Done], total: int, on_progress: OnProgress) -> None:
        """`work` is called from several threads. It raises `SetupError` if no other item could be done either."""
        self._work: Callable[[Item], Done] = work
        self._encoder, self._on_progress = encoder, on_progress
        self.progress, self._began_s = Progress(total), time.monotonic()

    def over(self, items: Iterable[Item]) -> Iterator[tuple[Item, Done]]:
        """In their order. Each one that fails is named in the log, and left out."""
        waiting: deque[tuple[Item, AsyncResult[Done | str]]] = deque()
        # These threads, unlike an executor's, do not hold up a Ctrl-C.
        with ThreadPool(self._encoder.max_at_once) as threads:
            for item in items:
                waiting.append((item, threads.apply_async(self._attempt, (item,))))
                if len(waiting) >= 2 * self._encoder.max_at_once:  # Threads have work while the first is slow.
                    yield from self._take(*waiting.popleft())
            while waiting:
                yield from self._take(*waiting.popleft())

    def _attempt(self, item: Item) -> Done | str:
        """What came of it, or why it failed. Caches that take nothing end the run, whose work would all be lost."""
        if item.fault:
            return item.fault
        for wait_s in _CACHE_WAITS_S:
            time.sleep(wait_s)
            try:
                return self._work(item)
            except SetupError:
                raise
            except Exception as error:
                fault = as_request_error(error)
                message = fault.message.replace(media_name(item.url), item.name)
                if fault.code != "cache_unavailable":
                    return message
        raise SetupError(f"the cache is not warm: {message}")

    def _take(self, item: Item, attempt: "AsyncResult[Done | str]") -> Iterator[tuple[Item, Done]]:
        outcome, before = attempt.get(), self.progress
        if isinstance(outcome, str):
            log.warning("Failed: %s", outcome if item.name in outcome else f"{item.name}: {outcome}")
            self._encoder.count_failure()
            after = replace(before, failed=before.failed + 1)
        else:
            yield item, outcome
            tiles, encoded = before.tiles + outcome.tiles, before.tiles_encoded + outcome.encoded
            after = replace(before, answered=before.answered + 1, tiles=tiles, tiles_encoded=encoded)
        self.progress = replace(after, seconds=time.monotonic() - self._began_s)
        self._on_progress(self.progress)
