"""A worker: the Ray actor around one engine."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import ray

from ..cache.redis_tier import RedisTier
from ..configs.settings import Precisions, Settings
from ..engine.devices import pin_process
from ..engine.engine import Engine
from ..engine.events import Event
from ..engine.tasks import Task
from ..models.registry import ModelId, load_same_model
from .cluster.placement import Placement
from .cluster.redis_service import RedisAddress, connect

log = logging.getLogger(__name__)

Media = Mapping[str, "ray.ObjectRef[Any]"]  # by item digest
_HEARTBEAT_S = 1.0


@dataclass(frozen=True)
class PoolConfig:
    """What all workers of a pool have in common."""

    settings: Settings
    model: ModelId
    template: str
    precisions: Precisions
    redis: RedisAddress


@dataclass(frozen=True)
class Report:
    events: list[Event]
    counts: Counter[str]  # since the worker's start
    stuck_for_s: float  # how long the present step, or the decoding of a file, has lasted


class Worker:
    """Its methods run on Ray's threads, and reach the engine's thread through queues."""

    _step_began_s: float | None = None

    def start(self, name: str, placement: Placement, config: PoolConfig) -> dict[str, Any]:
        """Returns what only it knows of itself, once warmed up."""
        pin_process(placement.cpus if placement.pinned else ())
        model = load_same_model(config.model)
        self._redis = RedisTier(connect(config.redis))
        self._redis.probe_soon()  # so that no request has to find out that it is down
        self._engine = Engine(name, model, placement.devices, config.settings, self._redis)
        self._engine.store.label(self._engine.producer, model.id.name, placement.devices.precisions)
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
        threading.Thread(target=self._run_or_die, name="engine", daemon=True).start()
        return {"pid": os.getpid(), "attention": self._engine.language_model.attention}

    def add(self, tasks: list[tuple[Task, Media]]) -> None:
        self._order(*(partial(self._engine.add, task, partial(_fetch, media)) for task, media in tasks))

    def help_with(self, task: Task, media: Media, first_token: int) -> None:
        self._order(partial(self._engine.help_with, task, partial(_fetch, media), first_token))

    def flush(self) -> Counter[str]:
        self._engine.kv.flush()
        return self._counts()

    def cancel(self, task_id: str) -> None:
        self._order(partial(self._engine.cancel, task_id))

    def report(self) -> Report:
        """Waits for an event, but no longer than a heartbeat."""
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            events += self._events.get(timeout=_HEARTBEAT_S)
            while True:
                events += self._events.get_nowait()
        now_s, begun = time.monotonic(), (self._step_began_s, self._engine.tiles.decoding_began_s)
        return Report(events, self._counts(), now_s - min(filter(None, begun), default=now_s))

    def _counts(self) -> Counter[str]:
        counts = Counter({f"redis.{kind}": count for kind, count in self._redis.faults.items()})
        counts["redis.errors"], counts["disk.errors"] = self._redis.errors, self._engine.store.disk_errors
        counts["tiles_encoded"] = self._engine.tiles.encoded
        return counts

    def _order(self, *orders: Callable[[], None]) -> None:
        for order in orders:
            self._orders.put(order)
        self._engine.wake.set()

    def _run_or_die(self) -> None:
        try:
            while True:
                while not self._orders.empty():
                    self._orders.get()()
                self._step_began_s = time.monotonic()
                busy = self._engine.step()
                self._step_began_s = None
                if events := self._engine.take_events():
                    self._events.put(events)
                if not busy:
                    self._engine.rest()
        except BaseException:  # the engine's state is now unknown; the pool reruns its tasks on a new worker
            log.exception("the engine failed")
            os._exit(1)


def _fetch(media: Media, digest: str) -> bytes:
    data: bytes = ray.get(media[digest])
    return data
