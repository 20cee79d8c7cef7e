"""Keeps a live worker on every placement, and lets the others finish what they have."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from ...configs.errors import SetupError
from ..protocol import PoolConfig
from .nodes import last_line
from .placement import Placement
from .runtime import Report, Runtime, WorkerActor, backoff_s, now_s

_QUICK_STARTS = 3  # are tried one after another, before a worker counts as failing and backs off
_USUAL_START_S = 120  # A start that takes longer no longer keeps the pool from scaling.
_HEARTBEATS_A_SECOND = 100  # of all workers together, since each costs the pool a call


@dataclass(eq=False)
class WorkerHandle:
    id: str
    placement: Placement
    actor: WorkerActor | None = None
    state: Literal["starting", "ready", "draining", "stopping"] = "starting"
    starting_since_s: float = field(default_factory=now_s)
    fault: str | None = None  # why it keeps failing to start, until it does start
    about: dict[str, Any] = field(default_factory=lambda: {"pid": 0, "attention": None})
    counts: Counter[str] = field(default_factory=Counter)  # they add up over its restarts
    counts_at_launch: Counter[str] = field(default_factory=Counter)

    @property
    def is_serving(self) -> bool:
        return self.state in ("ready", "draining")

    def take_counts(self, since_launch: Counter[str]) -> None:
        self.counts |= self.counts_at_launch + since_launch  # the larger, since replies can overtake each other

    def kill(self) -> None:
        if self.actor:
            self.actor.kill()

    def describe(self) -> dict[str, Any]:
        return self.placement.describe(self.id, self.state, self.about, self.counts)


class Listener(Protocol):
    def worker_ready(self, worker: WorkerHandle) -> None: ...

    def worker_reported(self, worker: WorkerHandle, report: Report) -> None: ...

    def worker_lost(self, worker: WorkerHandle) -> None: ...

    def drain(self, worker: WorkerHandle) -> bool:
        """Gives it no more work, and returns whether it has none left."""


class Fleet:
    def __init__(self, config: PoolConfig, runtime: Runtime, redis_address: Any, listener: Listener) -> None:
        self.config, self._runtime, self._redis_address, self._listener = config, runtime, redis_address, listener
        self.workers: dict[str, WorkerHandle] = {}
        self.next_number = 0  # of a worker's id
        self._retired_counts: Counter[str] = Counter()
        self._wanted: set[Placement] = set()
        self._tending: dict[str, asyncio.Task[None]] = {}

    @property
    def counts(self) -> Counter[str]:
        counts = self._retired_counts.copy()
        for worker in self.workers.values():
            counts.update(worker.counts)
        return counts

    @property
    def expects_workers_soon(self) -> bool:
        recent_s = now_s() - _USUAL_START_S
        return any(not w.is_serving and not w.fault and w.starting_since_s > recent_s for w in self.workers.values())

    def on_broken_nodes(self) -> list[WorkerHandle]:
        """The workers of each node on which all of them keep failing to start."""
        sound = {worker.placement.node_id for worker in self.workers.values() if not worker.fault}
        return [worker for worker in self.workers.values() if worker.placement.node_id not in sound]

    def arrange(self, placements: list[Placement]) -> None:
        """Takes a step towards these placements. A node's old workers serve until all its new ones are ready."""
        self._wanted = set(placements)
        current, outdated = {}, []
        for worker in list(self.workers.values()):
            if worker.state != "draining" and worker.placement in self._wanted:
                current[worker.placement] = worker
            elif worker.state == "ready":
                outdated.append(worker)
            elif worker.state == "starting":
                self._retire(worker).cancel()
        successors = [current.get(placement) or self._add(placement) for placement in placements]
        unready_nodes = {worker.placement.node_id for worker in successors if worker.state != "ready"}
        for worker in outdated if any(worker.state == "ready" for worker in successors) else []:
            if worker.placement.node_id not in unready_nodes:
                worker.state = "draining"
                self._listener.drain(worker)

    def dismiss(self) -> None:
        """Lets every worker go, though none follows it."""
        self.arrange([])
        for worker in self.workers.values():
            if worker.state == "ready":
                worker.state = "draining"
                self._listener.drain(worker)

    def restart(self) -> None:
        for worker in self.workers.values():
            if worker.state == "ready":
                worker.state = "stopping"
                worker.kill()

    async def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""
        await asyncio.gather(*(self._flush(worker) for worker in self.workers.values() if worker.is_serving))

    def _add(self, placement: Placement) -> WorkerHandle:
        worker = WorkerHandle(f"worker-{self.next_number}", placement)
        self.next_number += 1
        self.workers[worker.id], self._tending[worker.id] = worker, asyncio.create_task(self._tend(worker))
        return worker

    def _retire(self, worker: WorkerHandle) -> asyncio.Task[None]:
        worker.kill()
        self._retired_counts += self.workers.pop(worker.id).counts
        return self._tending.pop(worker.id)

    async def _tend(self, worker: WorkerHandle) -> None:
        while worker.state != "draining" and worker.placement in self._wanted:
            actor = await self._launch(worker)
            self._listener.worker_ready(worker)
            await self._relay_reports(worker, actor)
            worker.kill()
            self._listener.worker_lost(worker)
        self._retire(worker)

    async def _launch(self, worker: WorkerHandle) -> WorkerActor:
        """Tries to start a worker until that succeeds, or until `arrange` has no more use for it."""
        worker.state, worker.starting_since_s, worker.counts_at_launch = "starting", now_s(), worker.counts.copy()
        failures = 0
        while True:
            try:
                actor = worker.actor = self._runtime.spawn(worker.placement)
                async with asyncio.timeout(self.config.settings.start_timeout_s):
                    worker.about = await actor.start(worker.id, self.config, self._redis_address)
            except Exception as error:
                worker.kill()
                failures += 1
                if isinstance(error, SetupError | TimeoutError) or failures >= _QUICK_STARTS:
                    cause = error if isinstance(error, SetupError) else last_line(error)
                    worker.fault = f"a worker cannot start on node {worker.placement.node}: {cause}"
                await asyncio.sleep(backoff_s(failures) if worker.fault else 0)
            else:
                worker.state, worker.fault = "ready", None
                return actor

    async def _relay_reports(self, worker: WorkerHandle, actor: WorkerActor) -> None:
        """Passes a worker's reports to the listener until the worker dies, hangs, or is drained."""
        timeout_s = self.config.settings.step_timeout_s
        while not (worker.state == "draining" and self._listener.drain(worker)):
            heartbeat_s = min(max(1, len(self.workers) / _HEARTBEATS_A_SECOND), timeout_s / 2)
            try:
                async with asyncio.timeout(timeout_s):
                    report = await actor.report(heartbeat_s)
            except Exception:
                return
            worker.take_counts(report.counts)
            self._listener.worker_reported(worker, report)
            if report.stuck_for_s > timeout_s:
                return
        await self._flush(worker)

    async def _flush(self, worker: WorkerHandle) -> None:
        with contextlib.suppress(Exception):  # Its reports will show that it has died or hangs.
            async with asyncio.timeout(self.config.settings.step_timeout_s):
                assert worker.actor
                worker.take_counts(await worker.actor.flush())
