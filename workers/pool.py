"""The pool: one Ray actor that owns the queue, the router and the counters."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..engine.events import Cold, Finished, Prefilled, Wrote
from ..engine.tasks import Task
from ..models.registry import ModelId
from .cluster.fleet import WorkerHandle
from .cluster.supervisor import Supervisor
from .protocol import PoolConfig
from .router import RoutedTask, Router
from .stats import Histogram, Snapshot
from .worker import Media, Report

_MAX_DEATHS = 3
_HEARTBEAT_S = 1.0
_CLIENT_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Notice:
    text: str


PoolMessage = Finished | Wrote | Notice | SetupError


@dataclass
class ClientMessage:
    """All that a client has to say, in one call."""

    tasks: list[tuple[Task, Media]] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


@dataclass
class _Client:
    is_owner: bool  # the pool ends with it, so it may stay silent for any time
    mailbox: asyncio.Queue[PoolMessage] = field(default_factory=asyncio.Queue)
    heard_at_s: float = field(default_factory=time.monotonic)


class PoolActor:
    """Every method runs on one event loop, so none needs a lock."""

    def __init__(self, settings: Settings) -> None:
        self._router = Router(settings.max_running)
        self._supervisor = Supervisor(settings, listener=self)
        self._jobs: dict[str, RoutedTask] = {}
        self._clients: dict[str, _Client] = {}
        self._counts: Counter[str] = Counter()
        self._queue_time, self._time_to_first_token = Histogram(), Histogram()
        self._started = asyncio.Event()

    async def start(self, model: ModelId, template: str, began_at_s: float) -> None:
        await self._supervisor.start(model, template)
        self._ready_at_s = time.time()
        self._startup_s = self._ready_at_s - began_at_s
        self._watching = asyncio.create_task(self._watch())
        self._started.set()

    async def join(self, client: str, is_owner: bool) -> PoolConfig:
        await self._started.wait()
        self._clients[client] = _Client(is_owner)
        for text in self._supervisor.notices:
            self._tell(client, Notice(text))
        return self._supervisor.fleet.config

    async def leave(self, client: str) -> None:
        await self.post(
            client, ClientMessage(cancelled=[job.task.id for job in self._jobs.values() if job.client == client])
        )
        self._tell(client, SetupError("the pool is closed"))
        self._clients.pop(client, None)

    async def post(self, client: str, message: ClientMessage) -> None:
        self._counts += message.counts
        for task, media in message.tasks:
            self._jobs[task.id] = RoutedTask(task, media, client, arrived_at_s=time.monotonic())
            self._router.enqueue(self._jobs[task.id])
        for job in filter(None, map(self._jobs.get, message.cancelled)):
            self._call_off(job, [job.worker])
            self._forget(job)
        self._dispatch()

    async def collect(self, client: str) -> list[PoolMessage]:
        """Waits for a message, but no longer than a heartbeat."""
        if client not in self._clients:
            raise SetupError("the pool no longer knows this run, which was silent for too long")
        self._clients[client].heard_at_s = time.monotonic()
        mailbox, messages = self._clients[client].mailbox, []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                messages.append(await mailbox.get())
        return messages + [mailbox.get_nowait() for _ in range(mailbox.qsize())]

    async def snapshot(self) -> Snapshot:
        redis, fleet = await self._supervisor.check_redis(), self._supervisor.fleet
        return Snapshot(
            counts=self._counts + fleet.counts,
            running=len(self._jobs) - self._router.queued,
            queued=self._router.queued,
            redis=redis,
            startup_s=self._startup_s,
            serving_s=time.time() - self._ready_at_s,
            workers=[worker.describe() for worker in fleet.workers.values()],
            notices=self._supervisor.notices,
            queue_time=self._queue_time,
            time_to_first_token=self._time_to_first_token,
        )

    async def has_ready_worker(self) -> bool:
        return any(worker.state == "ready" for worker in self._supervisor.fleet.workers.values())

    async def flush(self) -> None:
        await self._supervisor.fleet.flush()

    async def scale(self, workers: int, wait: bool) -> None:
        await self._supervisor.scale(workers, wait)

    async def restart_workers(self) -> None:
        await self._supervisor.restart_workers()

    async def close(self) -> None:
        self._supervisor.close()

    def worker_ready(self, worker: WorkerHandle) -> None:
        self._router.add_worker(worker.id)
        self._dispatch()

    def worker_reported(self, worker: WorkerHandle, report: Report) -> None:
        for event in report.events:
            job = self._jobs.get(event.task_id)
            if job is None:  # cancelled
                continue
            if isinstance(event, Cold):
                self._router.found_cold(job, event.first_token)
            elif isinstance(event, Prefilled):
                self._router.prefilled(job, event.tiles_encoded, event.tokens_computed)
                self._time_to_first_token.observe(time.monotonic() - job.arrived_at_s)
            else:
                self._tell(job.client, event)
                if isinstance(event, Finished):
                    self._forget(job)
        self._dispatch()

    def worker_lost(self, worker: WorkerHandle) -> None:
        for client in self._clients if worker.state == "ready" else ():
            self._tell(client, Notice(f"A worker on {worker.placement.node} died or hung. Its requests run again."))
        for job in self._router.remove_worker(worker.id):
            job.deaths += worker.state != "stopping"
            self._call_off(job, job.helpers)
            job.helpers.clear()
            self._router.enqueue(job)
            if job.deaths >= _MAX_DEATHS:
                error = RequestError(f"{job.deaths} workers died or hung while running it", 500, "worker_died")
                self._tell(job.client, Finished(job.task.id, error))
                self._forget(job)
        self._dispatch()

    def drain(self, worker: WorkerHandle) -> bool:
        return self._router.drain(worker.id)

    async def _watch(self) -> None:
        while True:
            known = self._supervisor.notices
            await asyncio.sleep(_HEARTBEAT_S)
            try:
                await self._supervisor.adjust(self._router.queued, len(self._jobs) - self._router.queued)
                messages: list[PoolMessage] = [Notice(text) for text in self._supervisor.notices if text not in known]
            except SetupError as error:  # no worker is left, and none can start
                messages = [error]
            for name, client in list(self._clients.items()):
                for item in messages:
                    client.mailbox.put_nowait(item)
                if not client.is_owner and time.monotonic() - client.heard_at_s > _CLIENT_TIMEOUT_S:
                    await self.leave(name)

    def _tell(self, client: str, message: PoolMessage) -> None:
        if client in self._clients:
            self._clients[client].mailbox.put_nowait(message)

    def _forget(self, job: RoutedTask) -> None:
        self._router.remove(self._jobs.pop(job.task.id))
        self._call_off(job, job.helpers)

    def _call_off(self, job: RoutedTask, workers: Iterable[str | None]) -> None:
        for worker in (self._supervisor.fleet.workers.get(name or "") for name in workers):
            if worker and worker.state != "starting":
                worker.actor.cancel.remote(job.task.id)

    def _dispatch(self) -> None:
        workers = self._supervisor.fleet.workers
        for worker, jobs in self._router.assign().items():
            workers[worker].actor.add.remote([(job.task, job.media) for job in jobs])
            for job in jobs:
                self._queue_time.observe(time.monotonic() - job.arrived_at_s)
        for worker, job, first_token in self._router.assign_help():
            workers[worker].actor.help_with.remote(job.task, job.media, first_token)
