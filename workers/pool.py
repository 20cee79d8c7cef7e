"""The pool: one Ray actor that owns the queue, the router and the counters."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import ray

from ..configs.errors import RequestError, SetupError
from ..configs.settings import Settings
from ..models.registry import ModelId
from ..pipeline.tasks import Task
from .actor import Blueprint, Media, Report
from .events import Cold, Finished, Prefilled
from .fleet import Fleet, Member, survey
from .placement import place, resolve_precision
from .redis_service import RedisService, is_local_only
from .router import Job, Router
from .stats import Snapshot

_MAX_DEATHS = 3
_HEARTBEAT_S = 1.0


@dataclass(frozen=True)
class Notice:
    text: str


News = Finished | Notice | SetupError


@dataclass
class Letter:
    """All that a client has to say, in one call."""

    tasks: list[tuple[Task, Media]] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class PoolActor:
    """Every method runs on one event loop, so none needs a lock."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._mailboxes: dict[str, asyncio.Queue[News]] = {}
        self._counts: Counter[str] = Counter()
        self._redis: RedisService | None = None

    async def start(self, settings: Settings, model: ModelId, began_at_s: float) -> None:
        nodes, here = await survey(), ray.util.get_node_ip_address()
        precision = resolve_precision(nodes, settings)
        self._seats = place(nodes, settings.device, settings.workers)
        if settings.redis and is_local_only(settings.redis) and (far := {s.node for s in self._seats} - {here}):
            raise SetupError(f"workers on {', '.join(sorted(far))} cannot reach a Redis on this machine's loopback")
        self._redis = await asyncio.to_thread(RedisService, settings, here)
        kv_bytes = await asyncio.to_thread(self._redis.kv_budget_bytes, settings)
        settings = settings.model_copy(update={"redis_kv_bytes": kv_bytes})
        self._router = Router(settings.max_running)
        self._fleet = Fleet(Blueprint(settings, model, precision, self._redis.address), listener=self)
        await self._fleet.start(self._seats)
        self._ready_at_s = time.time()
        self._startup_s = self._ready_at_s - began_at_s

    async def join(self, client: str) -> Blueprint:
        self._mailboxes[client] = asyncio.Queue()
        if self._redis and self._redis.notice:
            self._mailboxes[client].put_nowait(Notice(self._redis.notice))
        return self._fleet.blueprint

    async def leave(self, client: str) -> None:
        await self.post(client, Letter(cancelled=[job.task.id for job in self._jobs.values() if job.client == client]))
        self._mailboxes.pop(client).put_nowait(SetupError("the pool is closed"))

    async def post(self, client: str, letter: Letter) -> None:
        self._counts += letter.counts
        for task, media in letter.tasks:
            self._jobs[task.id] = Job(task, media, client)
            self._router.enqueue(self._jobs[task.id])
        for job in filter(None, map(self._jobs.get, letter.cancelled)):
            self._call_off(job, [job.worker])
            self._forget(job)
        self._dispatch()

    async def collect(self, client: str) -> list[News]:
        """Waits for news, but no longer than a heartbeat."""
        if client not in self._mailboxes:
            raise SetupError("the pool is closed")
        mailbox, news = self._mailboxes[client], []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_S):
                news.append(await mailbox.get())
        return news + [mailbox.get_nowait() for _ in range(mailbox.qsize())]

    async def snapshot(self) -> Snapshot:
        assert self._redis
        redis, members = await asyncio.to_thread(self._redis.memory), self._fleet.members.values()
        workers = [
            {"id": member.id, "node": member.seat.node, "pid": member.pid, "device": member.seat.device}
            | {"cpus": list(member.seat.cpus), "precision": self._fleet.blueprint.precision, "state": member.state}
            | {"tiles_encoded": member.counts["tiles_encoded"]}
            for member in members
        ]
        counts = sum((member.counts for member in members), self._counts)
        queued = self._router.queued
        return Snapshot(
            counts, len(self._jobs) - queued, queued, redis, self._startup_s, time.time() - self._ready_at_s, workers
        )

    async def flush(self) -> None:
        await self._fleet.flush()

    async def restart_workers(self) -> None:
        await self.flush()
        await self._fleet.stop()
        await self._fleet.start(self._seats)

    async def close(self) -> None:
        if self._redis:
            self._redis.close()

    def worker_ready(self, member: Member) -> None:
        self._router.add_worker(member.id)
        self._dispatch()

    def worker_reported(self, member: Member, report: Report) -> None:
        for event in report.events:
            job = self._jobs.get(event.task_id)
            if job is None:  # cancelled
                continue
            if isinstance(event, Cold):
                self._router.found_cold(job, event.first_token)
            elif isinstance(event, Prefilled):
                self._router.prefilled(job, event.tiles_encoded, event.tokens_computed)
            else:
                self._forget(job)
                self._mailboxes[job.client].put_nowait(event)
        self._dispatch()

    def worker_lost(self, member: Member) -> None:
        for job in self._router.remove_worker(member.id):
            job.deaths += member.state != "stopped"
            if job.deaths < _MAX_DEATHS:
                self._router.enqueue(job)
            else:
                error = RequestError(f"{job.deaths} workers died while running it", 500, "worker_died")
                self._mailboxes[self._jobs.pop(job.task.id).client].put_nowait(Finished(job.task.id, error))
        self._dispatch()

    def fleet_failed(self, error: SetupError) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.put_nowait(error)

    def _forget(self, job: Job) -> None:
        self._router.remove(self._jobs.pop(job.task.id))
        self._call_off(job, job.helpers)

    def _call_off(self, job: Job, workers: Iterable[str | None]) -> None:
        for member in (self._fleet.members.get(worker or "") for worker in workers):
            if member and member.state == "ready":
                member.actor.cancel.remote(job.task.id)

    def _dispatch(self) -> None:
        for worker, jobs in self._router.assign().items():
            if member := self._fleet.members.get(worker):  # else it is being stopped, and its jobs will come back
                member.actor.add.remote([(job.task, job.media) for job in jobs])
        for worker, job, first_token in self._router.assign_help():
            if member := self._fleet.members.get(worker):
                member.actor.help_with.remote(job.task, job.media, first_token)
