"""A pool that is one engine on a thread of this process. It needs no Ray, and can neither scale nor outlive a crash."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial

from ..cache.health import CacheHealth
from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..engine.embedder import Embedder
from ..engine.engine import Engine
from ..engine.tasks import Encode, Errand, Event, Finished, OnText, Outcome, Prefilled, Task, TextDelta
from ..models.registry import EmbeddingModel, Model
from .advice import NoticeLog
from .cluster.placement import Placement, offers_int8
from .errands import Errands
from .in_flight import InFlight, Submitted
from .local import place_here, this_machine
from .protocol import PoolConfig
from .redis_access import RedisAccess
from .stats import Histogram, Snapshot

log = logging.getLogger(__name__)

_WORKER = "worker-0"


@contextlib.contextmanager
def start_in_process(
    settings: Settings, model: Model | EmbeddingModel, template: str, began_at_s: float
) -> Iterator["InProcessPool"]:
    redis, here = RedisAccess.checked(settings.redis), this_machine()
    placement = place_here(settings, here)
    settings = settings.model_copy(update={"redis_kv_bytes": redis.kv_budget_bytes(settings)})
    config = PoolConfig(settings, model.id, template, placement.devices.precisions, offers_int8([here], settings))
    with contextlib.closing(InProcessPool(config, model, placement, redis, began_at_s)) as pool:
        pool.start()
        yield pool


class InProcessPool:
    """A `PoolClient`. Until `start`, its engine moves only when `loop.step` is called."""

    def __init__(
        self,
        config: PoolConfig,
        model: Model | EmbeddingModel,
        placement: Placement,
        redis: RedisAccess,
        began_at_s: float,
    ) -> None:
        self.config, self._model, self._placement, self._redis = config, model, placement, redis
        self.own_counts: Counter[str] = Counter()
        self._in_flight = InFlight[bytes](lambda data: data, self._cancel)
        self._on_engine: dict[str, Submitted[bytes]] = {}  # for the engine's thread alone
        self._lock = threading.Lock()  # over the counts and the health
        self._queue_time, self._time_to_first_token = Histogram(), Histogram()
        self._health, self._notices = CacheHealth(), NoticeLog()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._encoded_before = 0  # by engines that were replaced
        self._errands = Errands(
            _WORKER, model if isinstance(model, Model) else None, self._new_engine(), self._take_events
        )
        self.loop = self._errands.loop
        self._ready_at_s = time.time()
        self._startup_s = self._ready_at_s - began_at_s

    @property
    def failure(self) -> SetupError | None:
        return self._in_flight.failure

    def start(self) -> None:
        self._thread.start()

    def submit(self, task: Task, media: Mapping[str, bytes], on_text: OnText | None = None) -> Future[Outcome]:
        submitted = self._in_flight.add(task, media, on_text)
        self.loop.order(partial(self._add, submitted))
        return submitted.future

    def count(self, counts: Counter[str]) -> None:
        with self._lock:
            self.own_counts.update(counts)

    def snapshot(self) -> Snapshot:
        engine, redis = self.loop.engine, self._redis.memory()
        counts = engine.counts() + Counter(tiles_encoded=self._encoded_before)
        notices = self._check_health(redis_is_up=redis is not None)
        tasks, state = len(self._in_flight.all()), "ready" if self.has_ready_worker() else "stopping"
        queued = min(tasks, engine.queued)
        with self._lock:
            return Snapshot(
                counts=self.own_counts + counts,
                running=tasks - queued,
                queued=queued,
                redis=redis,
                startup_s=self._startup_s,
                serving_s=time.time() - self._ready_at_s,
                workers=[self._placement.describe(_WORKER, state, engine.describe(), counts)],
                notices=notices,
                queue_time=self._queue_time,
                time_to_first_token=self._time_to_first_token,
                uses_redis=self._redis.is_named,
            )

    def has_ready_worker(self) -> bool:
        return not self._in_flight.failure

    def flush(self) -> None:
        self.loop.engine.flush()

    def scale(self, workers: int, wait: bool) -> None:
        if workers != 1:
            raise SetupError(f"an in-process pool is one engine, and cannot scale to {workers}")

    def restart_workers(self) -> None:
        if self._in_flight.failure:
            raise self._in_flight.failure
        replaced = threading.Event()
        self.loop.order(partial(self._replace_engine, self._new_engine()), replaced.set)
        while not replaced.wait(0.1) and self._thread.is_alive():
            pass

    def close(self) -> None:
        self._fail(SetupError("the pool is closed"))
        self.loop.stop()
        if self._thread.is_alive():
            self._thread.join()
        self.flush()

    def _new_engine(self) -> Engine | Embedder:
        if isinstance(self._model, EmbeddingModel):
            return Embedder(_WORKER, self._placement.devices, self.config.settings, self._redis.tier)
        tiers = self._redis.tier, self._redis.kv_tier
        return Engine(_WORKER, self._model, self._placement.devices, self.config.settings, *tiers)

    def _cancel(self, task_id: str) -> None:
        self.loop.order(partial(self._errands.cancel, task_id))

    def _fail(self, error: SetupError) -> None:
        self._in_flight.fail(error)
        self._errands.in_flight.fail(error)

    def _check_health(self, redis_is_up: bool) -> list[str]:
        with self._lock:
            self._health.observe(self.loop.engine.counts(), redis_is_up or not self._redis.is_named, time.monotonic())
            notices = self._health.notices
        self._notices.say_once(*notices)
        return notices

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            self.loop.run()
        except Exception as error:
            log.debug("the engine failed", exc_info=True)
            remedy = "With --no-in-process, a request that does this fails alone"
            self._fail(SetupError(f"the engine failed: {error!r}. {remedy}"))

    def _add(self, submitted: Submitted[bytes]) -> None:
        self._on_engine[submitted.task.id] = submitted
        self._queue_time.observe(time.monotonic() - submitted.at_s)
        self._errands.add(submitted.task, submitted.media.__getitem__)

    def _replace_engine(self, engine: Engine | Embedder) -> None:
        """The old engine's tasks begin again on the new one."""
        self.flush()
        self._encoded_before += self.loop.engine.counts()["tiles_encoded"]
        self._errands.replace_engine(engine)
        for submitted in list(self._on_engine.values()):
            if not isinstance(submitted.task.goal, Errand):
                self._add(submitted)

    def _take_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Prefilled) and not isinstance(self._on_engine[event.task_id].task.goal, Encode):
                self._time_to_first_token.observe(time.monotonic() - self._on_engine[event.task_id].at_s)
            if isinstance(event, Finished):
                del self._on_engine[event.task_id]
            if isinstance(event, TextDelta | Finished):
                self._in_flight.deliver(event)
        self._check_health(self._redis.tier.up)
