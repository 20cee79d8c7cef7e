"""The pool: one actor that owns the queue, the router and the counters."""

import asyncio
import contextlib
import logging
import math
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..engine.tasks import Encode, Errand, Finished, Prefilled, TextDelta, TilesMissing
from ..models.registry import ModelId
from .cluster.fleet import WorkerHandle
from .cluster.nodes import last_line
from .cluster.runtime import Report, Runtime, WorkerActor, now_s
from .cluster.supervisor import Supervisor
from .protocol import ClientMessage, Ledger, NotJoined, PoolConfig, PoolMessage
from .routed_task import RoutedTask
from .router import Router
from .stats import Snapshot

log = logging.getLogger(__name__)

_MAX_DEATHS = 3
_HEARTBEAT_S = 1.0
_CLIENT_TIMEOUT_S = 60.0
# A round of routing serves all news since the last. Each worker has its next task already, so it loses nothing by this.
_WORKERS_A_MILLISECOND = 50  # between two rounds


@dataclass
class _Client:
    is_owner: bool  # the pool ends with it, so it may stay silent for any time
    mail: PoolMessage = field(default_factory=PoolMessage)
    has_mail: asyncio.Event = field(default_factory=asyncio.Event)
    heard_at_s: float = field(default_factory=now_s)


class PoolActor:
    """Every method runs on one event loop, so none needs a lock."""

    _ledger: Ledger  # from `start`, or the owner's `join`, on

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        self._runtime, self._router = runtime, Router(settings.max_running)
        self._supervisor = Supervisor(settings, runtime, listener=self)
        self._tasks: dict[str, RoutedTask] = {}
        self._clients: dict[str, _Client] = {}
        self._actors: dict[str, WorkerActor] = {}  # of the workers that the router knows
        self._started, self._starting = asyncio.Event(), asyncio.Lock()
        self._ledger_sent_at_s = -math.inf
        self._is_round_due = False

    async def start(self, model: ModelId, template: str, began_at_s: float) -> Ledger:
        await self._supervisor.start(model, template)
        self._begin(Ledger(self._supervisor.fleet.config, time.time(), time.time() - began_at_s))
        return self._copy_ledger()

    async def join(self, client: str, ledger: Ledger | None = None) -> PoolConfig:
        """The pool's owner brings its copy of the ledger, with which an actor that was restarted begins a new life."""
        if ledger:
            async with self._starting:
                if not self._started.is_set():
                    await self._supervisor.resume(ledger.config, ledger.scaled_to, ledger.next_worker_number)
                    self._begin(ledger)
        await self._started.wait()
        self._clients.setdefault(client, _Client(is_owner=ledger is not None))
        self._notify([client], self._supervisor.notices)
        return self._supervisor.fleet.config

    async def leave(self, client: str) -> None:
        await self._started.wait()
        self._drop(client)
        self._ledger.other_counts += self._ledger.client_counts.pop(client, Counter())

    async def post(self, client: str, message: ClientMessage) -> None:
        self._heard_from(client)
        if message.counts:
            self._ledger.client_counts[client] = message.counts
        for original, media in message.tasks:
            if original.id not in self._tasks:
                task = self._tasks[original.id] = RoutedTask(original, media, client, arrived_at_s=now_s())
                self._router.enqueue(task)
        self._cancel(filter(None, map(self._tasks.get, message.cancelled)))

    async def collect(self, client: str) -> PoolMessage:
        """Waits for news, but no longer than a heartbeat."""
        known = self._heard_from(client)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                await known.has_mail.wait()
        mail, known.mail = known.mail, PoolMessage()
        known.has_mail.clear()
        mail.workers = len(self._actors)
        if known.is_owner and now_s() - self._ledger_sent_at_s >= _HEARTBEAT_S:
            mail.ledger, self._ledger_sent_at_s = self._copy_ledger(), now_s()
        return mail

    async def snapshot(self) -> Snapshot:
        await self._started.wait()
        redis, fleet, ledger = await self._supervisor.check_redis(), self._supervisor.fleet, self._ledger
        requests = Counter[bool]()  # by whether they are running
        for task in self._tasks.values():
            requests[bool(task.worker)] += task.original.requests
        return Snapshot(
            counts=sum(ledger.client_counts.values(), ledger.other_counts + fleet.counts),
            running=requests[True],
            queued=requests[False],
            redis=redis,
            startup_s=ledger.startup_s,
            serving_s=time.time() - ledger.ready_at_s,
            workers=[worker.describe() for worker in fleet.workers.values()],
            notices=self._supervisor.notices,
            queue_time=ledger.queue_time,
            time_to_first_token=ledger.time_to_first_token,
        )

    async def has_ready_worker(self) -> bool:
        if not self._started.is_set():
            return False
        workers = self._supervisor.fleet.workers.values()
        return self._supervisor.may_have_no_workers or any(worker.state == "ready" for worker in workers)

    async def flush(self) -> None:
        await self._started.wait()
        await self._supervisor.fleet.flush()

    async def scale(self, workers: int, wait: bool) -> None:
        await self._started.wait()
        await self._supervisor.scale(workers)
        self._ledger.scaled_to, self._ledger_sent_at_s = workers, -math.inf
        if wait:
            await self._supervisor.wait_until_whole()

    async def restart_workers(self) -> None:
        await self._started.wait()
        await self._supervisor.restart_workers()

    async def close(self) -> None:
        self._runtime.close()

    # The fleet calls these four.

    def worker_ready(self, worker: WorkerHandle) -> None:
        assert worker.actor
        self._actors[worker.id] = worker.actor
        self._router.add_worker(worker.id)
        self._route_soon()

    def worker_reported(self, worker: WorkerHandle, report: Report) -> None:
        for event in report.events:
            task = self._tasks.get(event.task_id)
            if task is None or task.worker != worker.id or _is_cancellation(event):
                continue
            if isinstance(event, TilesMissing):
                self._router.found_cold(task, event.first_token, event.missing_tiles)
            elif isinstance(event, Prefilled):
                self._router.prefilled(task, event.tiles_encoded, event.tokens_computed)
                if not isinstance(task.original.goal, Encode | Errand):
                    self._ledger.time_to_first_token.observe(now_s() - task.arrived_at_s)
            elif isinstance(event, Finished):
                self._finish(task, event)
            else:
                self._tell(task.client, event)
            self._route_soon()

    def worker_lost(self, worker: WorkerHandle) -> None:
        del self._actors[worker.id]
        if worker.state == "ready":
            self._notify(self._clients, [f"A worker on {worker.placement.node} died or hung. Its requests run again."])
        for task in self._router.remove_worker(worker.id):
            task.deaths += worker.state != "stopping"
            self._call_off(task, task.helpers)
            task.helpers.clear()
            self._router.enqueue(task)
            if task.deaths >= _MAX_DEATHS:
                error = RequestError(f"{task.deaths} workers died or hung while running it", 500, "worker_died")
                self._finish(task, Finished(task.id, error))
        self._route_soon()

    def drain(self, worker: WorkerHandle) -> bool:
        self._route_soon()  # Others may now take what was waiting for it.
        return self._router.drain(worker.id)

    def _begin(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._watching = asyncio.create_task(self._watch())
        self._started.set()

    def _copy_ledger(self) -> Ledger:
        fleet, ledger = self._supervisor.fleet, self._ledger
        return replace(ledger, other_counts=ledger.other_counts + fleet.counts, next_worker_number=fleet.next_number)

    async def _watch(self) -> None:
        known = self._supervisor.notices
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            try:
                await self._supervisor.adjust(self._router.queued, len(self._tasks) - self._router.queued)
                notices = self._supervisor.notices
            except Exception as error:  # Whatever it was, the pool needs its next round of supervision.
                log.exception("supervision failed")
                notices = [*self._supervisor.notices, f"Supervision met a fault, and goes on: {last_line(error)}"]
            self._notify(self._clients, [text for text in notices if text not in known])
            known = notices
            if outage := self._supervisor.outage:  # Only the waiting tasks fail, since workers may yet start.
                for task in list(self._tasks.values()):
                    self._finish(task, Finished(task.id, SetupError(outage)))
            for name, client in list(self._clients.items()):
                if not client.is_owner and now_s() - client.heard_at_s > _CLIENT_TIMEOUT_S:
                    self._drop(name)

    def _heard_from(self, client: str) -> _Client:
        if client not in self._clients:
            raise NotJoined
        self._clients[client].heard_at_s = now_s()
        return self._clients[client]

    def _drop(self, client: str) -> None:
        self._cancel([task for task in self._tasks.values() if task.client == client])
        if known := self._clients.pop(client, None):
            known.has_mail.set()

    def _tell(self, client: str, event: TextDelta | Finished) -> None:
        self._clients[client].mail.events.append(event)
        self._clients[client].has_mail.set()

    def _notify(self, clients: Iterable[str], notices: list[str]) -> None:
        for client in map(self._clients.__getitem__, clients if notices else ()):
            client.mail.notices += notices
            client.has_mail.set()

    def _finish(self, task: RoutedTask, event: Finished) -> None:
        self._tell(task.client, event)
        self._forget(task)

    def _cancel(self, tasks: Iterable[RoutedTask]) -> None:
        for task in tasks:
            self._call_off(task, [task.worker])
            self._forget(task)
        self._route_soon()

    def _forget(self, task: RoutedTask) -> None:
        self._router.remove(self._tasks.pop(task.id))
        self._call_off(task, task.helpers)

    def _call_off(self, task: RoutedTask, workers: Iterable[str | None]) -> None:
        for name in workers:
            if name and name in self._actors:
                self._actors[name].cancel(task.id)

    def _route_soon(self) -> None:
        if not self._is_round_due:
            self._is_round_due = True
            asyncio.get_running_loop().call_later(len(self._actors) // _WORKERS_A_MILLISECOND / 1000, self._route)

    def _route(self) -> None:
        self._is_round_due = False
        for worker, tasks in self._router.assign().items():
            self._actors[worker].add([(task.original, task.media) for task in tasks])
            for task in tasks:
                if not isinstance(task.original.goal, Errand):  # It stands for any number of requests, or none.
                    self._ledger.queue_time.observe(now_s() - task.arrived_at_s)
        for worker, task, first_token in self._router.assign_help():
            self._actors[worker].help_with(task.original, task.media, first_token)


def _is_cancellation(event: object) -> bool:
    """A worker's answer to being called off. A client that has joined anew may have sent the same task again since."""
    return isinstance(event, Finished) and isinstance(event.result, RequestError) and event.result.code == "cancelled"
