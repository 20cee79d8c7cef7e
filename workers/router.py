"""The pool's queue, and which worker gets what. Pure: no clock and no Ray.

Work is weighed in tokens of prefill.
"""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ..pipeline.tasks import Task

_TILE_WORK = 880
_DECODE_WORK = 4  # of one token, packed with others
_TEXT_PREFIX_TOKENS = 64  # prompts without pictures that agree this far are taken to share a prefix
# A worker takes new material while it has less than this before it, or only one job to prefill. That keeps it busy,
# with the next picture decoded in time, and leaves the rest in the queue for whoever is free first.
_BACKLOG_WORK = 2048
_LOOKAHEAD_GROUPS = 128
_REMEMBERED_A_WORKER = 256


@dataclass(eq=False)
class Job:
    task: Task
    media: Any
    client: str
    worker: str | None = None
    deaths: int = 0  # of workers that held it
    helpers: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        prompt = self.task.prompt
        length = len(prompt.token_ids)
        # What a worker could hold of it, and the work that each part would save.
        self.parts: dict[Hashable, int] = {
            (prompt.cache_salt, span.digest): span.grid.tiles * (_TILE_WORK + span.tile_tokens) for span in prompt.spans
        }
        self.own_work = length - sum(span.grid.tiles * span.tile_tokens for span in prompt.spans)
        if not prompt.spans and length > _TEXT_PREFIX_TOKENS:
            self.parts[prompt.cache_salt, hash(tuple(prompt.token_ids[:_TEXT_PREFIX_TOKENS]))] = _TEXT_PREFIX_TOKENS
        self.group: Hashable = tuple(self.parts) or self.task.id


@dataclass(eq=False)
class _Worker:
    name: str
    jobs: dict[Job, int] = field(default_factory=dict)  # with the work that only each needs
    new_work: dict[Job, int] = field(default_factory=dict)  # of those not yet prefilled that brought it new material
    held: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)


class Router:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._groups: dict[Hashable, deque[Job]] = {}  # jobs with the same parts, oldest group first
        self._workers: dict[str, _Worker] = {}
        self._holders: dict[Hashable, set[_Worker]] = {}
        self._cold: dict[Job, int] = {}  # with the token that their missing tiles start at
        self._miss_share = 1.0  # of the work of new material, what Redis and the disk have lately failed to save
        self.queued = 0

    def add_worker(self, name: str) -> None:
        self._workers[name] = _Worker(name)

    def remove_worker(self, name: str) -> list[Job]:
        """Returns the jobs that it had."""
        worker = self._workers[name]
        jobs = list(worker.jobs)
        for job in jobs:
            self.remove(job)
        self._forget(worker, keep=0)
        del self._workers[name]
        return jobs

    def enqueue(self, job: Job) -> None:
        self._groups.setdefault(job.group, deque()).append(job)
        self.queued += 1

    def found_cold(self, job: Job, first_token: int) -> None:
        self._cold[job] = first_token

    def prefilled(self, job: Job, tiles_encoded: int, tokens_computed: int) -> None:
        self._cold.pop(job, None)
        if job.worker and (expected := self._workers[job.worker].new_work.pop(job, 0)) and job.task.prompt.spans:
            share = min(1.0, (tiles_encoded * _TILE_WORK + tokens_computed) / expected)
            self._miss_share = max(share, (share + self._miss_share) / 2)  # quick to rise, since overloading is dear

    def remove(self, job: Job) -> None:
        self._cold.pop(job, None)
        if job.worker:
            worker, job.worker = self._workers[job.worker], None
            worker.new_work.pop(job, None)
            del worker.jobs[job]
        else:
            self._dequeue(job)

    def assign(self) -> dict[str, list[Job]]:
        """Hands out all that can go now."""
        assigned: dict[str, list[Job]] = {}
        open_workers = [worker for worker in self._workers.values() if self._has_room(worker, for_new=True)]
        for group in list(islice(self._groups.values(), _LOOKAHEAD_GROUPS)):
            while group and (worker := self._choose(group[0], open_workers)):
                assigned.setdefault(worker.name, []).append(group[0])
                self._give(group[0], worker)
                if worker in open_workers and not self._has_room(worker, for_new=True):
                    open_workers.remove(worker)
        return assigned

    def assign_help(self) -> list[tuple[str, Job, int]]:
        """Pairs each worker that has nothing to prefill with the cold jobs that it has not been told of."""
        pairs = []
        for worker in self._workers.values() if self._cold else []:
            if not worker.new_work:
                for job, first_token in self._cold.items():
                    if worker.name != job.worker and worker.name not in job.helpers:
                        job.helpers.add(worker.name)
                        pairs.append((worker.name, job, first_token))
        return pairs

    def _choose(self, job: Job, open_workers: list[_Worker]) -> _Worker | None:
        """The worker that holds most of the job, unless that would leave another idle for longer than it saves."""
        saved: Counter[_Worker] = Counter()
        for part, work in job.parts.items():
            for holder in self._holders.get(part, ()):
                saved[holder] += work
        if not saved:
            return min(open_workers, key=_load, default=None)
        most = max(saved.values())
        for_new = most < sum(job.parts.values()) or not job.task.prompt.spans
        holders = [worker for worker, work in saved.items() if work == most and self._has_room(worker, for_new)]
        best = min(holders, key=_load, default=None)
        if best and sum(best.jobs.values()) <= len(job.task.prompt.token_ids):
            return best
        return next((worker for worker in open_workers if not worker.jobs), best)

    def _has_room(self, worker: _Worker, for_new: bool) -> bool:
        if len(worker.jobs) >= self._max_running:
            return False
        if not for_new or len(worker.new_work) < 2:
            return True
        expected = (work * (self._miss_share if job.task.prompt.spans else 1) for job, work in worker.new_work.items())
        return sum(expected) < _BACKLOG_WORK

    def _give(self, job: Job, worker: _Worker) -> None:
        self._dequeue(job)
        job.worker = worker.name
        worker.jobs[job] = job.own_work + _DECODE_WORK * job.task.extra_tokens
        unheld = sum(work for part, work in job.parts.items() if part not in worker.held)
        if unheld or not job.task.prompt.spans:
            worker.new_work[job] = unheld + job.own_work
        for part in job.parts:
            self._holders.setdefault(part, set()).add(worker)
            worker.held[part] = None
            worker.held.move_to_end(part)
        self._forget(worker, keep=_REMEMBERED_A_WORKER)

    def _dequeue(self, job: Job) -> None:
        self._groups[job.group].remove(job)
        if not self._groups[job.group]:
            del self._groups[job.group]
        self.queued -= 1

    def _forget(self, worker: _Worker, keep: int) -> None:
        while len(worker.held) > keep:
            part, _ = worker.held.popitem(last=False)
            self._holders[part].remove(worker)
            if not self._holders[part]:
                del self._holders[part]


def _load(worker: _Worker) -> tuple[int, str]:
    return sum(worker.new_work.values()) + sum(worker.jobs.values()), worker.name
