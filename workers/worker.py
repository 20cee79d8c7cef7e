"""A worker: the Ray actor around one engine."""

import contextlib
import logging
import os
import queue
import threading
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

import ray

from ..cache.redis_tier import RedisTier
from ..engine.devices import pin_process
from ..engine.embedder import Embedder
from ..engine.engine import Engine
from ..engine.tasks import Event, Task
from ..models.registry import load_same_model
from .cluster.placement import Placement
from .cluster.redis_service import RedisAddress, connect
from .cluster.runtime import Report
from .errands import Errands
from .protocol import PoolConfig

log = logging.getLogger(__name__)

Media = Mapping[str, "ray.ObjectRef[Any]"]  # by item digest


class Worker:
    """Its methods run on Ray's threads, and reach the engine's thread through queues."""

    def start(self, name: str, placement: Placement, config: PoolConfig, redis: RedisAddress) -> dict[str, Any]:
        """Returns what only it knows of itself, once warmed up."""
        pin_process(placement.cpus if placement.pinned else ())
        tier, kv_tier = RedisTier(connect(redis)), RedisTier(connect(redis))
        must_fit = placement.devices.decoder.name == "CPU"
        model = load_same_model(config.model, must_fit) if config.model.has_decoder else None
        self._engine: Engine | Embedder = (
            Engine(name, model, placement.devices, config.settings, tier, kv_tier)
            if model
            else Embedder(name, placement.devices, config.settings, tier)
        )
        self._events: queue.SimpleQueue[list[Event]] = queue.SimpleQueue()
        self._errands = Errands(name, model, self._engine, self._events.put)
        self._loop = self._errands.loop
        threading.Thread(target=self._run_or_die, name="engine", daemon=True).start()
        return self._engine.describe()

    def add(self, tasks: list[tuple[Task, Media]]) -> None:
        self._loop.order(*(partial(self._errands.add, task, partial(_fetch, media)) for task, media in tasks))

    def help_with(self, task: Task, media: Media, first_token: int) -> None:
        self._loop.order(partial(self._engine.help_with, task, partial(_fetch, media), first_token))

    def flush(self) -> Counter[str]:
        self._engine.flush()
        return self._engine.counts()

    def cancel(self, task_id: str) -> None:
        self._loop.order(partial(self._errands.cancel, task_id))

    def report(self, wait_s: float) -> Report:
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            events += self._events.get(timeout=wait_s)
            while True:
                events += self._events.get_nowait()
        return Report(events, self._engine.counts(), self._loop.stuck_for_s)

    def _run_or_die(self) -> None:
        try:
            self._loop.run()
        except BaseException:  # the pool reruns its tasks on a new worker
            log.exception("the engine failed")
            os._exit(1)


def _fetch(media: Media, digest: str) -> bytes:
    data: bytes = ray.get(media[digest])
    return data
