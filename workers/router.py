"""The pool's queue, and which worker gets what. Pure: no clock and no Ray.

No call looks at every worker. What each has room for is worked out when its own jobs change, and kept in sets.
Those sets are dicts without values, whose order does not differ from run to run.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from .routed_task import DECODE_WORK, TILE_WORK, RoutedTask

_USUAL_ANSWER_TOKENS = 256  # Most answers end long before their limit, which by default is the whole context.

# A worker takes new material while it has less than this before it, or only one job to prefill. That keeps it busy,
# with the next picture decoded in time, and leaves the rest in the queue for whoever is free first.
_BACKLOG_WORK = 2048
_LOOKAHEAD_GROUPS = 128  # beyond those that the workers with room could take
_REMEMBERED_A_WORKER = 256
_MAX_HOLDERS = 32  # A part that more workers hold, such as a picture in every prompt, is no reason to choose one.
_MAX_JOBS_A_HELPER = 4


@dataclass(eq=False)
class _ClientQueue:
    """One client's waiting jobs."""

    urgent: bool
    served_work: int
    # Jobs with the same parts, the oldest group first.
    groups: OrderedDict[Hashable, deque[RoutedTask]] = field(default_factory=OrderedDict)


@dataclass(eq=False)
class _Worker:
    name: str
    jobs: dict[RoutedTask, int] = field(default_factory=dict)  # with the work that only each needs
    # Of the jobs that brought it new material, and are not yet prefilled.
    new_work: dict[RoutedTask, int] = field(default_factory=dict)
    helping: dict[RoutedTask, None] = field(default_factory=dict)
    held: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)
    urgent_jobs: int = 0
    load: int = 0  # all the work in `jobs` and `new_work`
    draining: bool = False
    set_aside: bool = False  # for a job that must run alone

    @property
    def is_open(self) -> bool:
        return not (self.draining or self.set_aside)


class _HelpWanted(NamedTuple):
    first_token: int  # where the missing tiles start
    helpers: int


_load = attrgetter("load")


class Router:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._queues: dict[Hashable, _ClientQueue] = {}
        self._suspects: deque[RoutedTask] = deque()  # waiting to run alone
        self._workers: dict[str, _Worker] = {}
        self._holders: dict[Hashable, dict[_Worker, None]] = {}
        self._with_room: dict[bool, dict[_Worker, None]] = {True: {}, False: {}}  # for new material, by its urgency
        self._idle: dict[_Worker, None] = {}
        self._spare: dict[_Worker, None] = {}  # could help with another's tiles; the longest unasked first
        self._has_set_aside = False
        self._cold: dict[RoutedTask, _HelpWanted] = {}
        self._miss_share = 1.0  # of the work of new material, what Redis and the disk have lately failed to save
        self.queued = 0

    def add_worker(self, name: str) -> None:
        self._workers[name] = _Worker(name)
        self._file(self._workers[name])

    def remove_worker(self, name: str) -> list[RoutedTask]:
        """Returns the jobs that it had."""
        self.drain(name)
        jobs = list(self._workers[name].jobs)
        for job in jobs:
            self.remove(job)
        for job in self._workers.pop(name).helping:
            job.helpers.remove(name)
        return jobs

    def drain(self, name: str) -> bool:
        """Gives a worker no more jobs, and returns whether it has none left."""
        worker = self._workers[name]
        worker.draining = True
        self._forget(worker, keep=0)
        self._file(worker)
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

    def found_cold(self, job: RoutedTask, first_token: int, missing_tiles: int) -> None:
        """Its own worker takes one of the tiles. A job that has lost a worker might take its helpers down too."""
        if missing_tiles > 1 and not job.deaths:
            self._cold[job] = _HelpWanted(first_token, missing_tiles - 1)

    def prefilled(self, job: RoutedTask, tiles_encoded: int, tokens_computed: int) -> None:
        self._release_helpers(job)
        if job.worker and (expected := (worker := self._workers[job.worker]).new_work.pop(job, 0)):
            if job.task.prompt.spans:
                share = min(1.0, (tiles_encoded * TILE_WORK + tokens_computed) / expected)
                self._miss_share = max(share, (share + self._miss_share) / 2)  # It rises at once: overloading is dear.
            worker.load -= expected
            self._file(worker)

    def remove(self, job: RoutedTask) -> None:
        self._release_helpers(job)
        if job.worker:
            worker, job.worker = self._workers[job.worker], None
            worker.load -= worker.new_work.pop(job, 0) + worker.jobs.pop(job)
            worker.urgent_jobs -= job.task.urgent
            self._file(worker)
        else:
            self._dequeue(job)

    def assign(self) -> dict[str, list[RoutedTask]]:
        """Hands out all that can go now: urgent jobs first, then from whichever client has been served least."""
        assigned = self._assign_suspects() if self._suspects or self._has_set_aside else {}
        offers = {queue: self._offers(queue) for queue in self._queues.values()}
        while offers:
            queue = min(offers, key=lambda queue: (not queue.urgent, queue.served_work))
            if (offer := next(offers[queue], None)) is None:
                del offers[queue]
                continue
            job, worker = offer
            queue.served_work += self._give(job, worker)
            assigned.setdefault(worker.name, []).append(job)
        return assigned

    def assign_help(self) -> list[tuple[str, RoutedTask, int]]:
        """Pairs cold jobs with workers that have nothing to prefill, which take turns."""
        pairs, served = [], []
        for job, wanted in self._cold.items():
            if not self._spare:
                break
            fresh = (worker for worker in self._spare if worker.name != job.worker and job not in worker.helping)
            for worker in list(islice(fresh, max(0, wanted.helpers - len(job.helpers)))):
                job.helpers.append(worker.name)
                worker.helping[job] = None
                del self._spare[worker]
                self._file(worker)
                pairs.append((worker.name, job, wanted.first_token))
            if len(job.helpers) >= wanted.helpers:
                served.append(job)
        for job in served:
            del self._cold[job]
        return pairs

    def _release_helpers(self, job: RoutedTask) -> None:
        self._cold.pop(job, None)
        for worker in filter(None, map(self._workers.get, job.helpers)):
            worker.helping.pop(job, None)
            self._file(worker)

    def _assign_suspects(self) -> dict[str, list[RoutedTask]]:
        """Each to a worker with nothing else to do. While any waits, at least one worker is kept for them."""
        workers, assigned = [worker for worker in self._workers.values() if not worker.draining], {}
        for worker in workers:
            if self._suspects and not worker.jobs and not worker.helping:
                assigned[worker.name] = [job := self._suspects[0]]
                self._dequeue(job)
                self._place(job, worker, job.own_work)
        alone = {worker for worker in workers if len(worker.jobs) == 1 and next(iter(worker.jobs)).deaths}
        if self._suspects and workers and not alone:
            alone = {min(workers, key=lambda worker: (not worker.set_aside, worker.load))}
        for worker in workers:
            if worker.set_aside != (worker in alone):
                worker.set_aside = worker in alone
                self._file(worker)
        self._has_set_aside = bool(alone)
        return assigned

    def _offers(self, queue: _ClientQueue) -> Iterator[tuple[RoutedTask, _Worker]]:
        lookahead = _LOOKAHEAD_GROUPS + 2 * len(self._with_room[queue.urgent])
        for group in list(islice(queue.groups.values(), lookahead)):
            while group and (worker := self._choose(group[0])):
                yield group[0], worker

    def _choose(self, job: RoutedTask) -> _Worker | None:
        """The worker that holds most of the job, unless that would leave another idle for longer than it saves."""
        shared = [(holders, work) for part, work in job.parts.items() if (holders := self._holders.get(part))]
        if not (shared := [(holders, work) for holders, work in shared if len(holders) <= _MAX_HOLDERS]):
            return self._least_loaded(job)
        saved: Counter[_Worker] = Counter()
        for holders, work in shared:
            saved.update(dict.fromkeys(holders, work))
        most = max(saved.values())
        for_new = most < sum(job.parts.values()) or not job.task.prompt.spans
        fitting = (w for w, work in saved.items() if work == most and self._has_room(w, job.task.urgent, for_new))
        best = min(fitting, key=_load, default=None)
        if not best and job.task.urgent:
            return self._least_loaded(job)
        if best and sum(best.jobs.values()) <= len(job.task.prompt.token_ids):
            return best
        return next(iter(self._idle), best)

    def _least_loaded(self, job: RoutedTask) -> _Worker | None:
        with_room = self._with_room[job.task.urgent]
        return (next(iter(self._idle), None) or min(with_room, key=_load)) if with_room else None

    def _has_room(self, worker: _Worker, urgent: bool, for_new: bool) -> bool:
        """Batches take no room from urgent jobs."""
        if not worker.is_open or (worker.urgent_jobs if urgent else len(worker.jobs)) >= self._max_running:
            return False
        if not for_new or len(worker.new_work) < 2:
            return True
        new = [(job, work) for job, work in worker.new_work.items() if job.task.urgent or not urgent]
        expected = (work * (self._miss_share if job.task.prompt.spans else 1) for job, work in new)
        return len(new) < 2 or sum(expected) < _BACKLOG_WORK

    def _file(self, worker: _Worker) -> None:
        """Puts a worker that has changed into the sets that it now belongs to, and takes it out of the others."""
        can_help = worker.is_open and not worker.new_work and len(worker.helping) < _MAX_JOBS_A_HELPER
        for workers, belongs in (
            (self._with_room[True], self._has_room(worker, urgent=True, for_new=True)),
            (self._with_room[False], self._has_room(worker, urgent=False, for_new=True)),
            (self._idle, worker.is_open and not worker.jobs),
            (self._spare, can_help),
        ):
            if belongs:
                workers[worker] = None
            else:
                workers.pop(worker, None)

    def _give(self, job: RoutedTask, worker: _Worker) -> int:
        """Returns the work that this takes."""
        self._dequeue(job)
        unheld = sum(work for part, work in job.parts.items() if part not in worker.held)
        if unheld or not job.task.prompt.spans:
            worker.new_work[job] = unheld + job.own_work
            worker.load += worker.new_work[job]
        for part in job.parts:
            self._holders.setdefault(part, {})[worker] = None
            worker.held[part] = None
            worker.held.move_to_end(part)
        self._forget(worker, keep=_REMEMBERED_A_WORKER)
        self._place(job, worker, job.own_work + DECODE_WORK * min(job.task.extra_tokens, _USUAL_ANSWER_TOKENS))
        return worker.jobs[job] + unheld

    def _place(self, job: RoutedTask, worker: _Worker, work: int) -> None:
        job.worker, worker.jobs[job] = worker.name, work
        worker.load += work
        worker.urgent_jobs += job.task.urgent
        self._file(worker)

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
            del self._holders[part][worker]
            if not self._holders[part]:
                del self._holders[part]
