"""Keeps a live worker on every placement, and lets the others finish what they have."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import ray

from ...configs.errors import SetupError
from ..protocol import PoolConfig
from ..worker import Report, Worker
from .nodes import actor_name, on_node
from .placement import Placement
from .redis_service import RedisAddress

_MAX_FAILED_LAUNCHES = 3  # in a row, before a node is refused


@dataclass(eq=False)
class WorkerHandle:
    id: str
    placement: Placement
    actor: Any = None
    state: Literal["starting", "ready", "draining", "stopping"] = "starting"
    about: dict[str, Any] = field(default_factory=lambda: {"pid": 0, "attention": None})
    counts: Counter[str] = field(default_factory=Counter)  # they add up over its restarts
    counts_at_launch: Counter[str] = field(default_factory=Counter)

    def take_counts(self, since_launch: Counter[str]) -> None:
        self.counts |= self.counts_at_launch + since_launch  # the larger, since replies can overtake each other

    def describe(self) -> dict[str, Any]:
        return self.placement.describe(self.id, self.state, self.about, self.counts)


class Listener(Protocol):
    def worker_ready(self, worker: WorkerHandle) -> None: ...

    def worker_reported(self, worker: WorkerHandle, report: Report) -> None: ...

    def worker_lost(self, worker: WorkerHandle) -> None: ...

    def drain(self, worker: WorkerHandle) -> bool:
        """Gives it no more work, and returns whether it has none left."""


class Fleet:
    def __init__(self, config: PoolConfig, redis: RedisAddress, listener: Listener) -> None:
        self.config, self._redis, self._listener = config, redis, listener
        self.workers: dict[str, WorkerHandle] = {}
        self.refusals: dict[str, str] = {}  # by node id
        self._retired_counts: Counter[str] = Counter()
        self._placements: list[Placement] = []
        self._numbers = itertools.count()
        self._tending: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> Counter[str]:
        return sum((worker.counts for worker in self.workers.values()), self._retired_counts)

    @property
    def is_starting(self) -> bool:
        return any(worker.state in ("starting", "stopping") for worker in self.workers.values())

    def arrange(self, placements: list[Placement]) -> None:
        """Takes a step towards these placements. Old workers serve until the new ones are ready."""
        self._placements = placements
        taken = {worker.placement for worker in self.workers.values() if worker.state != "draining"}
        for worker in (
            WorkerHandle(f"worker-{next(self._numbers)}", placement)
            for placement in placements
            if placement not in taken
        ):
            self.workers[worker.id] = worker
            self._tending.add(task := asyncio.create_task(self._tend(worker)))
            task.add_done_callback(self._tending.discard)
        for worker in self.workers.values():
            if worker.state == "ready" and worker.placement not in placements and not self.is_starting:
                worker.state = "draining"
                self._listener.drain(worker)

    def restart(self) -> None:
        for worker in self.workers.values():
            if worker.state == "ready":
                worker.state = "stopping"
                ray.kill(worker.actor)

    async def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""
        await asyncio.gather(*(self._flush(m) for m in self.workers.values() if m.state in ("ready", "draining")))

    async def _flush(self, worker: WorkerHandle) -> None:
        [counts] = await asyncio.gather(worker.actor.flush.remote(), return_exceptions=True)
        if isinstance(counts, Counter):
            worker.take_counts(counts)

    async def _tend(self, worker: WorkerHandle) -> None:
        while worker.state != "draining" and await self._launch(worker):
            self._listener.worker_ready(worker)
            await self._relay_reports(worker)
            ray.kill(worker.actor)
            self._listener.worker_lost(worker)
        self._retired_counts += self.workers.pop(worker.id).counts

    async def _launch(self, worker: WorkerHandle) -> bool:
        worker.state, worker.counts_at_launch = "starting", worker.counts.copy()
        for _ in range(_MAX_FAILED_LAUNCHES):
            if worker.placement not in self._placements:
                return False
            options = on_node(worker.placement.node_id) | {"name": actor_name(worker.placement), "max_concurrency": 4}
            worker.actor = ray.remote(Worker).options(**options).remote()
            try:
                worker.about = await worker.actor.start.remote(worker.id, worker.placement, self.config, self._redis)
                worker.state = "ready"
                return True
            except ray.exceptions.RayError as error:
                ray.kill(worker.actor)
                cause = getattr(error, "cause", error)
            if isinstance(cause, SetupError):
                break
        self.refusals[worker.placement.node_id] = f"no worker could start on node {worker.placement.node}: {cause}"
        return False

    async def _relay_reports(self, worker: WorkerHandle) -> None:
        """Until the worker dies, hangs, or is drained."""
        timeout_s = self.config.settings.step_timeout_s
        while not (worker.state == "draining" and self._listener.drain(worker)):
            try:
                async with asyncio.timeout(timeout_s):
                    report: Report = await worker.actor.report.remote()
            except (ray.exceptions.RayError, TimeoutError):
                return
            worker.take_counts(report.counts)
            self._listener.worker_reported(worker, report)
            if report.stuck_for_s > timeout_s:
                return
        await self._flush(worker)
