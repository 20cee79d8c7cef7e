"""The pool's queue, and which worker gets what. Pure: no clock and no Ray."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..pipeline.tasks import Task

_PREFILLS_A_WORKER = 2  # one to run, and one to decode pictures for meanwhile


@dataclass(eq=False)
class Job:
    task: Task
    media: Any
    client: str
    worker: str | None = None
    deaths: int = 0  # of workers that held it


@dataclass
class _Load:
    jobs: set[Job] = field(default_factory=set)
    prefilling: set[Job] = field(default_factory=set)


class Router:
    def __init__(self, max_running: int) -> None:
        self._max_running = max_running
        self._queue: deque[Job] = deque()
        self._loads: dict[str, _Load] = {}

    @property
    def queued(self) -> int:
        return len(self._queue)

    def add_worker(self, worker: str) -> None:
        self._loads[worker] = _Load()

    def remove_worker(self, worker: str) -> set[Job]:
        """Returns the jobs that it held."""
        jobs = self._loads.pop(worker).jobs
        for job in jobs:
            job.worker = None
        return jobs

    def enqueue(self, job: Job) -> None:
        self._queue.append(job)

    def prefilled(self, job: Job) -> None:
        if job.worker:
            self._loads[job.worker].prefilling.discard(job)

    def remove(self, job: Job) -> None:
        self.prefilled(job)
        (self._loads[job.worker].jobs if job.worker else self._queue).remove(job)

    def assign(self) -> dict[str, list[Job]]:
        assigned: dict[str, list[Job]] = {}
        while self._queue and (open_workers := [name for name, load in self._loads.items() if self._has_room(load)]):
            job = self._queue.popleft()
            job.worker = min(open_workers, key=lambda name: len(self._loads[name].prefilling))
            self._loads[job.worker].jobs.add(job)
            self._loads[job.worker].prefilling.add(job)
            assigned.setdefault(job.worker, []).append(job)
        return assigned

    def _has_room(self, load: _Load) -> bool:
        return len(load.jobs) < self._max_running and len(load.prefilling) < _PREFILLS_A_WORKER
