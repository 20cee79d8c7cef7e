"""What the pool did in the last hours. It is kept in memory only, so each start of the server begins a new one."""

import contextlib
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, get_args

from ..configs.errors import SetupError
from ..configs.polling import on_thread
from ..engine.tasks import TileSource
from ..pipeline.responses import Json
from ..workers.protocol import PoolClient
from ..workers.stats import Snapshot

KEPT_S = 6 * 3600
_INTERVAL_S = 2
_STEPS = 60  # in a chart, whatever its span
_RATE_OVER_S = 60
_IDLE_AFTER_S = 6
_TILE_SOURCES = get_args(TileSource)
_COUNTS = ("requests.completed", "requests.failed", *(f"tiles.{source}" for source in _TILE_SOURCES))


class _Sample(NamedTuple):
    """What the pool did in the `seconds` that ended at `at_s`."""

    at_s: float
    seconds: float
    is_busy: bool
    completed: int
    failed: int
    tiles: tuple[int, ...]  # by source


class History:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=KEPT_S // _INTERVAL_S)
        self._highest: Counter[str] = Counter()
        self._sampled_at_s: float | None = None

    def sampling(self, pool: PoolClient) -> contextlib.AbstractContextManager[None]:
        def run(closed: threading.Event) -> None:
            while not (closed.is_set() or pool.failure):
                with contextlib.suppress(SetupError):  # The charts then have a gap.
                    self.observe(pool.snapshot(), time.time())
                closed.wait(_INTERVAL_S - time.time() % _INTERVAL_S)  # Drifting samples would skip a step.

        return on_thread(run, "history", _INTERVAL_S)  # It may be waiting for a pool that will never answer.

    def observe(self, snapshot: Snapshot, now_s: float) -> None:
        # A pool that has just restarted counts less, until its clients have reported again. Only a new high is news.
        completed, failed, *tiles = (max(0, snapshot.counts[name] - self._highest[name]) for name in _COUNTS)
        self._highest |= snapshot.counts
        if self._sampled_at_s is not None and (seconds := now_s - self._sampled_at_s) > 0:
            is_busy = bool(completed or snapshot.running or snapshot.queued)
            self._samples.append(_Sample(now_s, seconds, is_busy, completed, failed, tuple(tiles)))
        self._sampled_at_s = now_s

    def document(self, span_s: int, now_s: float) -> Json:
        """Steps begin at round times, so one that is over never changes. A step without a sample is null."""
        step_s = span_s // _STEPS
        first = int((now_s - _INTERVAL_S) // step_s) + 1 - _STEPS  # A step shows once its first sample is due.
        steps = defaultdict(list)
        for sample in self._since(first * step_s):
            steps[int(sample.at_s // step_s)].append(sample)
        return {
            "start_s": first * step_s,
            "step_s": step_s,
            "steps": [_summary(steps[index]) if index in steps else None for index in range(first, first + _STEPS)],
            "answered_a_second": self._current_rate(now_s),
        }

    def _current_rate(self, now_s: float) -> float:
        """Answers a second. It looks back far enough for slow answers, but not to before the work began."""
        working, idle_s = list[_Sample](), 0.0
        for sample in reversed(self._since(now_s - _RATE_OVER_S)):
            if (idle_s := 0 if sample.is_busy else idle_s + sample.seconds) >= _IDLE_AFTER_S:
                break
            working += [sample] * sample.is_busy
        return sum(sample.completed for sample in working) / (sum(sample.seconds for sample in working) or 1)

    def _since(self, start_s: float) -> list[_Sample]:
        return list(takewhile(lambda sample: sample.at_s >= start_s, reversed(self._samples.copy())))[::-1]


def _summary(samples: Sequence[_Sample]) -> Json:
    seconds, tiles = sum(sample.seconds for sample in samples), zip(*(sample.tiles for sample in samples), strict=True)
    return {
        "answered_a_second": sum(sample.completed for sample in samples) / seconds,
        "failed_a_second": sum(sample.failed for sample in samples) / seconds,
        "tiles": dict(zip(_TILE_SOURCES, map(sum, tiles), strict=True)),
    }
