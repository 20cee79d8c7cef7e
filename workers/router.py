"""The pool's queue, and which worker gets what. Pure: no clock and no Ray.

Work is weighed in tokens of prefill.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..engine.tasks import Task

_TILE_WORK = 880
_DECODE_WORK = 4  # of one token, packed with others
_TEXT_PREFIX_TOKENS = 64  # prompts without pictures that agree this far are taken to share a prefix
# A worker takes new material while it has less than this before it, or only one job to prefill. That keeps it busy,
# with the next picture decoded in time, and leaves the rest in the queue for whoever is free first.
_BACKLOG_WORK = 2048
_LOOKAHEAD_GROUPS = 128
_REMEMBERED_A_WORKER = 256


@dataclass(eq=False)
class RoutedTask:
    task: Task
    media: Any
    client: str
    arrived_at_s: float = 0.0
    worker: str | None = None
    deaths: int = 0  # of workers that held it. After one it runs alone, so that the next can have no other cause.
    helpers: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        prompt = self.task.prompt
        length = len(prompt.token_ids)
        # What a worker could hold of it, and the work that each part would save.
        self.parts: dict[Hashable, int] = {
            (prompt.cache_salt, span.digest): span.layout.tiles * (_TILE_WORK + span.layout.tile_tokens)
            for span in prompt.spans
        }
        self.own_work = length - sum(span.layout.tiles * span.layout.tile_tokens for span in prompt.spans)
        if not prompt.spans and length > _TEXT_PREFIX_TOKENS:
            self.parts[prompt.cache_salt, hash(tuple(prompt.token_ids[:_TEXT_PREFIX_TOKENS]))] = _TEXT_PREFIX_TOKENS
        self.group: Hashable = tuple(self.parts) or self.task.id

    @property
    def queue_name(self) -> Hashable:
        return self.client, self.task.urgent


@dataclass(eq=False)
class _ClientQueue:
    """One client's waiting jobs."""

    urgent: bool
    served_work: int
    # Jobs with the same parts, the oldest group first.
    groups: dict[Hashable, deque[RoutedTask]] = field(default_factory=dict)


@dataclass(eq=False)
class _Worker:
    name: str
    jobs: dict[RoutedTask, int] = field(default_factory=dict)  # with the work that only each needs
    # Of the jobs that brought it new material, and are not yet prefilled.
    new_work: dict[RoutedTask, int] = field(default_factory=dict)
    held: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)
    draining: bool = False
    set_aside: bool = False  # for a job that must run alone

    @property
    def is_open(self) -> bool:
        return not (self.draining or self.set_aside)


class Router:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._queues: dict[Hashable, _ClientQueue] = {}
        self._suspects: deque[RoutedTask] = deque()  # waiting to run alone
        self._workers: dict[str, _Worker] = {}
        self._holders: dict[Hashable, set[_Worker]] = {}
        self._cold: dict[RoutedTask, int] = {}  # with the token that their missing tiles start at
        self._miss_share = 1.0  # of the work of new material, what Redis and the disk have lately failed to save
        self.queued = 0

    def add_worker(self, name: str) -> None:
        self._workers[name] = _Worker(name)

    def remove_worker(self, name: str) -> list[RoutedTask]:
        """Returns the jobs that it had."""
        worker = self._workers[name]
        jobs = list(worker.jobs)
        for job in jobs:
            self.remove(job)
        self._forget(worker, keep=0)
        del self._workers[name]
        return jobs

    def drain(self, name: str) -> bool:
        """Gives a worker no more jobs, and returns whether it has none left."""
        worker = self._workers[name]
        worker.draining = True
        self._forget(worker, keep=0)
        return not worker.jobs

    def enqueue(self, job: RoutedTask) -> None:
        self.queued += 1
        if job.deaths:
            self._suspects.append(job)
            return
        if job.queue_name not in self._queues:  # it starts level with the others: no credit for having been away
            level = min(
                (queue.served_work for queue in self._queues.values() if queue.urgent == job.task.urgent), default=0
            )
            self._queues[job.queue_name] = _ClientQueue(job.task.urgent, level)
        self._queues[job.queue_name].groups.setdefault(job.group, deque()).append(job)

    def found_cold(self, job: RoutedTask, first_token: int) -> None:
        if not job.deaths:  # or else it might take its helpers down too
            self._cold[job] = first_token

    def prefilled(self, job: RoutedTask, tiles_encoded: int, tokens_computed: int) -> None:
        self._cold.pop(job, None)
        if job.worker and (expected := self._workers[job.worker].new_work.pop(job, 0)) and job.task.prompt.spans:
            share = min(1.0, (tiles_encoded * _TILE_WORK + tokens_computed) / expected)
            self._miss_share = max(share, (share + self._miss_share) / 2)  # quick to rise, since overloading is dear

    def remove(self, job: RoutedTask) -> None:
        self._cold.pop(job, None)
        if job.worker:
            worker, job.worker = self._workers[job.worker], None
            worker.new_work.pop(job, None)
            del worker.jobs[job]
        else:
            self._dequeue(job)

    def assign(self) -> dict[str, list[RoutedTask]]:
        """Hands out all that can go now: urgent jobs first, then from whichever client has been served least."""
        assigned = self._assign_suspects()
        open_workers = {urgent: self._open_workers(urgent) for urgent in (True, False)}
        offers = {queue: self._offers(queue, open_workers) for queue in self._queues.values()}
        while offers:
            queue = min(offers, key=lambda queue: (not queue.urgent, queue.served_work))
            if (offer := next(offers[queue], None)) is None:
                del offers[queue]
                continue
            job, worker = offer
            self._give(job, worker)
            assigned.setdefault(worker.name, []).append(job)
            for urgent, workers in open_workers.items():
                if worker in workers and not self._has_room(worker, urgent, for_new=True):
                    workers.remove(worker)
        return assigned

    def assign_help(self) -> list[tuple[str, RoutedTask, int]]:
        """Pairs each worker that has nothing to prefill with the cold jobs that it has not been told of."""
        pairs = []
        for worker in self._workers.values() if self._cold else []:
            if not worker.new_work and worker.is_open:
                for job, first_token in self._cold.items():
                    if worker.name != job.worker and worker.name not in job.helpers:
                        job.helpers.add(worker.name)
                        pairs.append((worker.name, job, first_token))
        return pairs

    def _assign_suspects(self) -> dict[str, list[RoutedTask]]:
        """Each to a worker with nothing else to do. While any waits, at least one worker is kept for them."""
        workers, assigned = [worker for worker in self._workers.values() if not worker.draining], {}
        for worker in workers:
            if self._suspects and not worker.jobs and not any(worker.name in job.helpers for job in self._cold):
                job = self._suspects[0]
                self._dequeue(job)
                job.worker, worker.jobs[job], assigned[worker.name] = worker.name, job.own_work, [job]
            worker.set_aside = len(worker.jobs) == 1 and next(iter(worker.jobs)).deaths > 0
        if self._suspects and workers and not any(worker.set_aside for worker in workers):
            min(workers, key=_load).set_aside = True
        return assigned

    def _open_workers(self, urgent: bool) -> list[_Worker]:
        return [worker for worker in self._workers.values() if self._has_room(worker, urgent, for_new=True)]

    def _offers(
        self, queue: _ClientQueue, open_workers: dict[bool, list[_Worker]]
    ) -> Iterator[tuple[RoutedTask, _Worker]]:
        for group in list(islice(queue.groups.values(), _LOOKAHEAD_GROUPS)):
            while group and (worker := self._choose(group[0], open_workers[queue.urgent])):
                yield group[0], worker

    def _choose(self, job: RoutedTask, open_workers: list[_Worker]) -> _Worker | None:
        """The worker that holds most of the job, unless that would leave another idle for longer than it saves."""
        saved: Counter[_Worker] = Counter()
        for part, work in job.parts.items():
            for holder in self._holders.get(part, ()):
                saved[holder] += work
        if not saved:
            return min(open_workers, key=_load, default=None)
        most = max(saved.values())
        for_new = most < sum(job.parts.values()) or not job.task.prompt.spans
        holders = [
            worker
            for worker, work in saved.items()
            if work == most and self._has_room(worker, job.task.urgent, for_new)
        ]
        best = min(holders, key=_load, default=None)
        if not best and job.task.urgent:
            return min(open_workers, key=_load, default=None)
        if best and sum(best.jobs.values()) <= len(job.task.prompt.token_ids):
            return best
        return next((worker for worker in open_workers if not worker.jobs), best)

    def _has_room(self, worker: _Worker, urgent: bool, for_new: bool) -> bool:
        """Batches take no room from urgent jobs."""
        jobs = sum(job.task.urgent for job in worker.jobs) if urgent else len(worker.jobs)
        if not worker.is_open or jobs >= self._max_running:
            return False
        if not for_new:
            return True
        new = [(job, work) for job, work in worker.new_work.items() if job.task.urgent or not urgent]
        expected = (work * (self._miss_share if job.task.prompt.spans else 1) for job, work in new)
        return len(new) < 2 or sum(expected) < _BACKLOG_WORK

    def _give(self, job: RoutedTask, worker: _Worker) -> None:
        queue = self._queues[job.queue_name]
        self._dequeue(job)
        job.worker = worker.name
        worker.jobs[job] = job.own_work + _DECODE_WORK * job.task.extra_tokens
        unheld = sum(work for part, work in job.parts.items() if part not in worker.held)
        if unheld or not job.task.prompt.spans:
            worker.new_work[job] = unheld + job.own_work
        queue.served_work += worker.jobs[job] + unheld
        for part in job.parts:
            self._holders.setdefault(part, set()).add(worker)
            worker.held[part] = None
            worker.held.move_to_end(part)
        self._forget(worker, keep=_REMEMBERED_A_WORKER)

    def _dequeue(self, job: RoutedTask) -> None:
        self.queued -= 1
        if job.deaths:
            self._suspects.remove(job)
            return
        groups = self._queues[job.queue_name].groups
        groups[job.group].remove(job)
        if not groups[job.group]:
            del groups[job.group]
        if not groups:
            del self._queues[job.queue_name]

    def _forget(self, worker: _Worker, keep: int) -> None:
        while len(worker.held) > keep:
            part, _ = worker.held.popitem(last=False)
            self._holders[part].remove(worker)
            if not self._holders[part]:
                del self._holders[part]


def _load(worker: _Worker) -> tuple[int, str]:
    return sum(worker.new_work.values()) + sum(worker.jobs.values()), worker.name
