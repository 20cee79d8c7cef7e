"""The pool's queue, and which worker gets what. Pure: no clock and no Ray.

No call looks at every worker. What each has room for is worked out when its own tasks change, and kept in sets.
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

# A worker takes new material while it has less than this before it, or only one task to prefill. That keeps it busy,
# with the next picture decoded in time, and leaves the rest in the queue for whoever is free first.
_BACKLOG_WORK = 2048
_LOOKAHEAD_GROUPS = 128  # beyond those that the workers with room could take
_REMEMBERED_A_WORKER = 256
_MAX_HOLDERS = 32  # A part that more workers hold, such as a picture in every prompt, is no reason to choose one.
_MAX_TASKS_A_HELPER = 4


@dataclass(eq=False)
class _ClientQueue:
    """One client's waiting tasks."""

    urgent: bool
    served_work: int
    # Tasks with the same parts, the oldest group first.
    groups: OrderedDict[Hashable, deque[RoutedTask]] = field(default_factory=OrderedDict)


@dataclass(eq=False)
class _Worker:
    name: str
    tasks: dict[RoutedTask, int] = field(default_factory=dict)  # with the work that only each needs
    # Of the tasks that brought it new material, and are not yet prefilled.
    new_work: dict[RoutedTask, int] = field(default_factory=dict)
    helping: dict[RoutedTask, None] = field(default_factory=dict)
    held: OrderedDict[Hashable, None] = field(default_factory=OrderedDict)
    urgent_tasks: int = 0
    load: int = 0  # all the work in `tasks` and `new_work`
    draining: bool = False
    set_aside: bool = False  # for a task that must run alone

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
        self._suspects: deque[RoutedTask] = deque()  # have lost a worker, and wait to run alone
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
        self._reindex(self._workers[name])

    def remove_worker(self, name: str) -> list[RoutedTask]:
        """Returns the tasks that the worker had."""
        self.drain(name)
        tasks = list(self._workers[name].tasks)
        for task in tasks:
            self.remove(task)
        for task in self._workers.pop(name).helping:
            task.helpers.remove(name)
        return tasks

    def drain(self, name: str) -> bool:
        """Gives a worker no more tasks, and returns whether it has none left."""
        worker = self._workers[name]
        worker.draining = True
        self._forget(worker, keep=0)
        self._reindex(worker)
        return not worker.tasks

    def enqueue(self, task: RoutedTask) -> None:
        self.queued += 1
        if task.deaths:
            self._suspects.append(task)
            return
        if task.queue_name not in self._queues:  # it starts level with the others: no credit for having been away
            level = min(
                (queue.served_work for queue in self._queues.values() if queue.urgent == task.urgent), default=0
            )
            self._queues[task.queue_name] = _ClientQueue(task.urgent, level)
        self._queues[task.queue_name].groups.setdefault(task.group, deque()).append(task)

    def found_cold(self, task: RoutedTask, first_token: int, missing_tiles: int) -> None:
        """Asks for helpers with all tiles but one. A task that has lost a worker gets none: it might kill them too."""
        if missing_tiles > 1 and not task.deaths:
            self._cold[task] = _HelpWanted(first_token, missing_tiles - 1)

    def prefilled(self, task: RoutedTask, tiles_encoded: int, tokens_computed: int) -> None:
        self._release_helpers(task)
        if task.worker and (expected := (worker := self._workers[task.worker]).new_work.pop(task, 0)):
            if task.prompt.spans:
                share = min(1.0, (tiles_encoded * TILE_WORK + tokens_computed) / expected)
                self._miss_share = max(share, (share + self._miss_share) / 2)  # It rises at once: overloading is dear.
            worker.load -= expected
            self._reindex(worker)

    def remove(self, task: RoutedTask) -> None:
        self._release_helpers(task)
        if task.worker:
            worker, task.worker = self._workers[task.worker], None
            worker.load -= worker.new_work.pop(task, 0) + worker.tasks.pop(task)
            worker.urgent_tasks -= task.urgent
            self._reindex(worker)
        else:
            self._dequeue(task)

    def assign(self) -> dict[str, list[RoutedTask]]:
        """Hands out all that can go now: urgent tasks first, then from whichever client has been served least."""
        assigned = self._assign_suspects() if self._suspects or self._has_set_aside else {}
        offers = {queue: self._offers(queue) for queue in self._queues.values()}
        while offers:
            queue = min(offers, key=lambda queue: (not queue.urgent, queue.served_work))
            if (offer := next(offers[queue], None)) is None:
                del offers[queue]
                continue
            task, worker = offer
            queue.served_work += self._give(task, worker)
            assigned.setdefault(worker.name, []).append(task)
        return assigned

    def assign_help(self) -> list[tuple[str, RoutedTask, int]]:
        """Pairs cold tasks with workers that have nothing to prefill, which take turns."""
        pairs, served = [], []
        for task, wanted in self._cold.items():
            if not self._spare:
                break
            fresh = (worker for worker in self._spare if worker.name != task.worker and task not in worker.helping)
            for worker in list(islice(fresh, max(0, wanted.helpers - len(task.helpers)))):
                task.helpers.append(worker.name)
                worker.helping[task] = None
                del self._spare[worker]
                self._reindex(worker)
                pairs.append((worker.name, task, wanted.first_token))
            if len(task.helpers) >= wanted.helpers:
                served.append(task)
        for task in served:
            del self._cold[task]
        return pairs

    def _release_helpers(self, task: RoutedTask) -> None:
        self._cold.pop(task, None)
        for worker in filter(None, map(self._workers.get, task.helpers)):
            worker.helping.pop(task, None)
            self._reindex(worker)

    def _assign_suspects(self) -> dict[str, list[RoutedTask]]:
        """Gives each suspect to a worker with nothing else to do. While any waits, one worker at least is kept."""
        workers, assigned = [worker for worker in self._workers.values() if not worker.draining], {}
        for worker in workers:
            if self._suspects and not worker.tasks and not worker.helping:
                assigned[worker.name] = [task := self._suspects[0]]
                self._dequeue(task)
                self._place(task, worker, task.own_work)
        alone = {worker for worker in workers if len(worker.tasks) == 1 and next(iter(worker.tasks)).deaths}
        if self._suspects and workers and not alone:
            alone = {min(workers, key=lambda worker: (not worker.set_aside, worker.load))}
        for worker in workers:
            if worker.set_aside != (worker in alone):
                worker.set_aside = worker in alone
                self._reindex(worker)
        self._has_set_aside = bool(alone)
        return assigned

    def _offers(self, queue: _ClientQueue) -> Iterator[tuple[RoutedTask, _Worker]]:
        lookahead = _LOOKAHEAD_GROUPS + 2 * len(self._with_room[queue.urgent])
        for group in list(islice(queue.groups.values(), lookahead)):
            while group and (worker := self._choose(group[0])):
                yield group[0], worker

    def _choose(self, task: RoutedTask) -> _Worker | None:
        """The worker that holds most of the task, unless that would leave another idle for longer than it saves."""
        shared = [(holders, work) for part, work in task.parts.items() if (holders := self._holders.get(part))]
        if not (shared := [(holders, work) for holders, work in shared if len(holders) <= _MAX_HOLDERS]):
            return self._least_loaded(task)
        saved: Counter[_Worker] = Counter()
        for holders, work in shared:
            saved.update(dict.fromkeys(holders, work))
        most = max(saved.values())
        for_new = most < sum(task.parts.values()) or not task.prompt.spans
        fitting = (w for w, work in saved.items() if work == most and self._has_room(w, task.urgent, for_new))
        best = min(fitting, key=_load, default=None)
        if not best and task.urgent:
            return self._least_loaded(task)
        if best and sum(best.tasks.values()) <= len(task.prompt.token_ids):
            return best
        return next(iter(self._idle), best)

    def _least_loaded(self, task: RoutedTask) -> _Worker | None:
        with_room = self._with_room[task.urgent]
        return (next(iter(self._idle), None) or min(with_room, key=_load)) if with_room else None

    def _has_room(self, worker: _Worker, urgent: bool, for_new: bool) -> bool:
        """Batches take no room from urgent tasks."""
        if not worker.is_open or (worker.urgent_tasks if urgent else len(worker.tasks)) >= self._max_running:
            return False
        if not for_new or len(worker.new_work) < 2:
            return True
        new = [(task, work) for task, work in worker.new_work.items() if task.urgent or not urgent]
        expected = (work * (self._miss_share if task.prompt.spans else 1) for task, work in new)
        return len(new) < 2 or sum(expected) < _BACKLOG_WORK

    def _reindex(self, worker: _Worker) -> None:
        """Puts a worker that has changed into the sets that it now belongs to, and takes it out of the others."""
        can_help = worker.is_open and not worker.new_work and len(worker.helping) < _MAX_TASKS_A_HELPER
        for workers, belongs in (
            (self._with_room[True], self._has_room(worker, urgent=True, for_new=True)),
            (self._with_room[False], self._has_room(worker, urgent=False, for_new=True)),
            (self._idle, worker.is_open and not worker.tasks),
            (self._spare, can_help),
        ):
            if belongs:
                workers[worker] = None
            else:
                workers.pop(worker, None)

    def _give(self, task: RoutedTask, worker: _Worker) -> int:
        """Moves a task from the queue to a worker, and returns the work that it will take there."""
        self._dequeue(task)
        unheld = sum(work for part, work in task.parts.items() if part not in worker.held)
        if unheld or not task.prompt.spans:
            worker.new_work[task] = unheld + task.own_work
            worker.load += worker.new_work[task]
        for part in task.parts:
            self._holders.setdefault(part, {})[worker] = None
            worker.held[part] = None
            worker.held.move_to_end(part)
        self._forget(worker, keep=_REMEMBERED_A_WORKER)
        self._place(task, worker, task.own_work + DECODE_WORK * min(task.original.extra_tokens, _USUAL_ANSWER_TOKENS))
        return worker.tasks[task] + unheld

    def _place(self, task: RoutedTask, worker: _Worker, work: int) -> None:
        task.worker, worker.tasks[task] = worker.name, work
        worker.load += work
        worker.urgent_tasks += task.urgent
        self._reindex(worker)

    def _dequeue(self, task: RoutedTask) -> None:
        self.queued -= 1
        if task.deaths:
            self._suspects.remove(task)
            return
        groups = self._queues[task.queue_name].groups
        groups[task.group].remove(task)
        if not groups[task.group]:
            del groups[task.group]
        if not groups:
            del self._queues[task.queue_name]

    def _forget(self, worker: _Worker, keep: int) -> None:
        while len(worker.held) > keep:
            part, _ = worker.held.popitem(last=False)
            del self._holders[part][worker]
            if not self._holders[part]:
                del self._holders[part]
