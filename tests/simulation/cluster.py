"""A fake cluster: nodes, and workers that take as long as real ones. It is the `Runtime` of a real pool."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

from prefill_pool.configs.errors import RequestError, SetupError
from prefill_pool.engine.tasks import Finished, Prefilled, TilesMissing
from prefill_pool.workers.cluster.placement import Node
from prefill_pool.workers.cluster.runtime import NodeOffer, Report, SharedRedis, now_s
from tests.simulation.clock import forever

TILE_S, TOKEN_S = 1.25, 0.0014  # on one core, as in docs/performance.md
CALL_S = 0.001


@dataclass
class Photo:
    """Its tiles in the shared cache."""

    unclaimed: int
    encoded_at_s: float = 0.0


class FakeCluster:
    def __init__(self, nodes, cores, seed=0, speed=1.0):
        self.dice, self.speed = random.Random(seed), speed
        self.offers, self.workers, self.photos = {}, {}, {}  # Workers stay until the pool kills them.
        self.faults = {}  # "fail", "refuse", "hang" or "slow", by the kind of call and perhaps its node.
        self.calls, self.deaths_seen, self.help_allowed = Counter(), Counter(), Counter()
        self.poisoned = set()  # the ids of tasks that kill the worker that prefills them
        self.busy_s, self.may_kill_sound_workers, self.misdeeds = 0.0, False, []
        self.lost_at_s = -100  # when the pool last gave up a worker that had served
        for _ in range(nodes):
            self.add_node(cores)

    def add_node(self, cores):
        self.calls["add_node"] += 1
        name = f"node-{self.calls['add_node']}"
        self.offers[name] = NodeOffer(name, name, cores, 1e12)

    def remove_node(self, name):
        del self.offers[name]
        for worker in self.workers:
            if worker.placement.node_id == name:
                worker.die()

    @property
    def serving(self):
        """As far as the pool can know."""
        return [worker for worker in self.workers if worker.name]

    async def meet_fault(self, *call):
        match self.faults.get(call):
            case "fail":
                raise RuntimeError(f"{call} fails")
            case "refuse":
                raise SetupError(f"{call} is refused")
            case "hang":
                await forever()
            case "slow":
                await asyncio.sleep(self.dice.uniform(1, 9))

    # The pool calls the rest.

    def address(self):
        return "head"

    async def node_offers(self):
        await self.meet_fault("list")
        return list(self.offers.values())

    async def look_at(self, offer):
        await self.meet_fault("look", offer.id)
        return Node(offer.id, offer.address, tuple(range(offer.cores)), {"CPU": ("f32",)})

    def spawn(self, placement):
        self.workers[worker := FakeWorker(self, placement)] = None
        return worker

    async def request_cores(self, cores):
        await self.meet_fault("autoscaler")

    async def open_redis(self, settings):
        return SharedRedis("redis", 0)

    async def check_redis(self):
        await self.meet_fault("redis")
        return {}

    def close(self):
        pass


class FakeWorker:
    """Encodes a tile or prefills a prompt at a time, and answers each task with its id."""

    def __init__(self, cluster, placement):
        self.cluster, self.placement, self.name = cluster, placement, None
        self.is_dead, self.is_frozen, self.stuck_since_s = False, False, None
        self._tasks, self._helping, self._called_for_help, self._prefixes = {}, {}, set(), set()
        self._events, self._counts, self._is_busy = [], Counter(), False
        self._loop, self._reporter = asyncio.get_running_loop(), None

    @property
    def is_sound(self):
        return not self.is_dead and not self.is_frozen and self.stuck_since_s is None

    def die(self):
        self.is_dead = True
        self._wake_reporter()

    async def start(self, name, config, redis_address):
        self.cluster.calls["start"] += 1
        await asyncio.sleep(self.cluster.dice.uniform(0.5, 2))
        await self.cluster.meet_fault("start", self.placement.node_id)
        await self._answer()
        self.name = name
        return {"pid": 1, "attention": "paged"}

    async def report(self, wait_s):
        self.cluster.calls["report"] += 1
        if not self._events and not self.is_dead:
            self._reporter = self._loop.create_future()
            timer = self._loop.call_later(wait_s, self._wake_reporter)
            await self._reporter
            timer.cancel()
        await self._answer()
        events, self._events = self._events, []
        return Report(events, self._counts.copy(), now_s() - (self.stuck_since_s or now_s()))

    async def flush(self):
        await self.cluster.meet_fault("flush")
        await self._answer()
        return self._counts.copy()

    def add(self, tasks):
        self.cluster.calls["add"] += 1
        self._tasks |= {task.id: task for task, _ in tasks}
        self._loop.call_later(CALL_S, self._go_on)

    def help_with(self, task, media, first_token):
        self.cluster.calls["help"] += 1
        self.cluster.help_allowed[task.id] -= 1
        if self.cluster.help_allowed[task.id] < 0:
            self.cluster.misdeeds.append(f"{task.id} has more helpers than missing tiles")
        self._helping[task.id] = task
        self._loop.call_later(CALL_S, self._go_on)

    def cancel(self, task_id):
        self.cluster.calls["cancel"] += 1
        self._helping.pop(task_id, None)
        if self._tasks.pop(task_id, None):
            self._emit(Finished(task_id, RequestError("cancelled", 499, "cancelled")))

    def kill(self):
        cluster = self.cluster
        if cluster.workers.pop(self, "gone") == "gone":
            return
        is_wanton = self.name and self.is_sound and not cluster.may_kill_sound_workers
        is_last = not cluster.serving and now_s() - cluster.lost_at_s > 10  # A successor may die during a drain.
        if self.name and not self.is_sound:
            cluster.lost_at_s = now_s()
        if is_wanton and (self._tasks or is_last):
            cluster.misdeeds.append(f"{self.name} was killed while it was needed")
        cluster.deaths_seen.update(list(self._tasks))
        cluster.help_allowed.update(list(self._helping))  # Another may take its place.
        self.die()

    async def _answer(self):
        if self.is_frozen and not self.is_dead:
            await forever()
        if self.is_dead or self.placement.node_id not in self.cluster.offers:
            self.is_dead = True
            raise RuntimeError("the actor died")

    def _wake_reporter(self):
        if self._reporter and not self._reporter.done():
            self._reporter.set_result(None)

    def _emit(self, *events):
        self._events += events
        self._loop.call_later(CALL_S, self._wake_reporter)

    def _photo(self, task):
        [span] = task.prompt.spans
        return self.cluster.photos.setdefault(span.digest, Photo(span.layout.tiles))

    def _go_on(self):
        if self._is_busy or not self.is_sound:
            return
        for task in self._tasks.values():
            if (photo := self._photo(task)).unclaimed:
                if task.id not in self._called_for_help:
                    self._called_for_help.add(task.id)
                    self.cluster.help_allowed[task.id] += photo.unclaimed
                    self._emit(TilesMissing(task.id, 0, photo.unclaimed))
                return self._encode(photo)
            if photo.encoded_at_s <= now_s() + 1e-6:
                return self._prefill(task)
        for task in reversed(self._helping.values()):
            if (photo := self._photo(task)).unclaimed:
                return self._encode(photo)
        if self._tasks:  # Helpers have all their missing tiles.
            self._loop.call_at(min(self._photo(task).encoded_at_s for task in self._tasks.values()), self._go_on)

    def _encode(self, photo):
        photo.unclaimed -= 1
        self._counts["tiles_encoded"] += 1
        photo.encoded_at_s = max(photo.encoded_at_s, now_s() + self._work(TILE_S, lambda: None))

    def _prefill(self, task):
        [span] = task.prompt.spans
        is_new = span.digest not in self._prefixes
        tokens = len(task.prompt.token_ids) - (0 if is_new else span.layout.tiles * span.layout.tile_tokens)
        self._prefixes.add(span.digest)

        def answer():
            if task.id in self.cluster.poisoned:
                self.die()
            elif self._tasks.pop(task.id, None):
                encoded = span.layout.tiles if task.id in self._called_for_help else 0
                self._emit(Prefilled(task.id, encoded, tokens), Finished(task.id, task.id))

        self._work(tokens * TOKEN_S, answer)

    def _work(self, one_core_s, then):
        def finish():
            self._is_busy = False
            if self.is_sound:
                self.cluster.busy_s += seconds
                then()
                self._go_on()

        seconds = one_core_s * self.cluster.dice.uniform(0.8, 1.2) / self.cluster.speed
        self._is_busy = True
        self._loop.call_later(seconds, finish)
        return seconds
