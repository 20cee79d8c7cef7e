"""Decides where a pool's workers should be as nodes and demand come and go, and has the fleet follow."""

import asyncio
import contextlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

from ...cache.health import CacheHealth
from ...cache.redis_link import is_local_only
from ...configs.errors import SetupError
from ...configs.settings import Settings
from ...models.registry import ModelId
from ..protocol import PoolConfig
from .fleet import Fleet, Listener
from .nodes import NodeRegistry
from .placement import Node, Placement, capacity, device_fault, offers_int8, place, resolve_precisions
from .runtime import Runtime, now_s

_SURVEY_PATIENCE_S = 10  # for a node that has just joined, before a request to scale is judged without it
_SETTLE_POLL_S = 0.1
_REDIS_CHECK_S = 2.5  # A server's stats look more often than this, and their look counts.
_CALL_TIMEOUT_S = 10  # Supervision waits for nothing without a limit.


class Supervisor:
    fleet: Fleet  # from `start` or `resume` on

    def __init__(self, settings: Settings, runtime: Runtime, listener: Listener) -> None:
        self._settings, self._runtime, self._listener = settings, runtime, listener
        self._nodes, self._scaler, self._health = NodeRegistry(runtime), Scaler(settings), CacheHealth()
        self._here = runtime.address()
        self._usable: dict[str, Node] = {}  # by id
        self._unfit: list[str] = []  # why each of the other nodes is left out
        self._has_unseen_nodes = False  # as of the same moment as those two
        self._redis_notice: str | None = None
        self._redis_due_s = 0.0
        self._placements = lru_cache(1)(self._place)  # Placing a thousand workers anew each second would be dear.

    @property
    def notices(self) -> list[str]:
        """What holds now, and users should know."""
        notices = [f"Refused: {fault}" for fault in self._unfit]
        notices += [f"Trying again: {fault}" for fault in self._start_faults()]
        notices += [
            f"Node {node.address} has no free cores, so its workers run unpinned."
            for node in self._usable.values()
            if not node.has_free_cores
        ]
        return [*notices, *filter(None, [self._nodes.listing_fault, self._redis_notice]), *self._health.notices]

    @property
    def outage(self) -> str | None:
        """Why no worker is there and none is to be expected. A cluster without nodes has none, since some may join."""
        if not self._has_unseen_nodes and all(worker.fault for worker in self.fleet.workers.values()):
            return "; ".join(self._start_faults() + self._unfit) or None
        return None

    @property
    def may_have_no_workers(self) -> bool:
        """Whether the pool is sound without any, since a request would bring one."""
        return self._scaler.may_rest and not self.outage

    async def start(self, model: ModelId, template: str) -> None:
        """Returns once the first workers are all warmed up."""
        await self._nodes.survey()
        if self._scaler.follows_queue:
            await self._await_first_node()
        precisions = resolve_precisions(self._nodes.nodes, self._settings)
        if fault := next(filter(None, map(self._redis_fault, self._nodes.nodes)), None):
            raise SetupError(fault)
        has_int8 = offers_int8(self._nodes.nodes, self._settings)
        await self._open_fleet(PoolConfig(self._settings, model, template, precisions, has_int8))
        self._sift_nodes()
        if self._usable and self._settings.workers and not self._scaler.follows_queue:
            self._check_room(self._settings.workers)
        await self._settle()

    async def resume(self, config: PoolConfig, scaled_to: int | None, next_worker_number: int) -> None:
        """Takes over from a pool that died. Its workers went with it, and `adjust` starts new ones."""
        await self._open_fleet(config)
        self.fleet.next_number = next_worker_number
        if scaled_to:
            self._scaler.set(scaled_to)
        await self._nodes.refresh()

    async def adjust(self, queued: int, running: int) -> None:
        self._scaler.observe(queued, running, self.fleet.expects_workers_soon, now_s())
        await self._nodes.refresh()
        self._arrange()
        if now_s() >= self._redis_due_s:
            await self.check_redis()
        await self._request_cores()

    async def scale(self, workers: int) -> None:
        await self._nodes.survey(_SURVEY_PATIENCE_S)
        self._sift_nodes()
        if not self._scaler.follows_queue:
            self._check_room(workers)
        self._scaler.set(workers)
        self._arrange()

    async def wait_until_whole(self) -> None:
        """Fails if a worker that the pool counts on keeps failing to start. The pool goes on trying."""
        await self._settle()
        for worker in self.fleet.workers.values():
            if worker.fault and worker.placement.node_id in self._usable:
                raise SetupError(worker.fault)

    async def restart_workers(self) -> None:
        await self.fleet.flush()
        self.fleet.restart()
        await self.wait_until_whole()

    async def check_redis(self) -> dict[str, Any] | None:
        """Redis's memory figures, or None while it is down."""
        memory, self._redis_due_s = None, now_s() + _REDIS_CHECK_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                memory = await self._runtime.check_redis()
        self._health.observe(self.fleet.counts, memory is not None, now_s())
        return memory

    async def _request_cores(self) -> None:
        """A demand lapses unless it is repeated."""
        if self._scaler.follows_queue:
            async with asyncio.timeout(_CALL_TIMEOUT_S):
                await self._runtime.request_cores(self._scaler.wanted or 0)

    async def _await_first_node(self) -> None:
        """Only a node can say which precision the pool is to have, so an autoscaler must bring one."""
        deadline_s = now_s() + self._settings.start_timeout_s
        while not self._nodes.nodes and now_s() < deadline_s:
            with contextlib.suppress(TimeoutError):
                await self._request_cores()
            await asyncio.sleep(1)
            await self._nodes.survey()

    async def _open_fleet(self, config: PoolConfig) -> None:
        redis = await self._runtime.open_redis(self._settings)
        settings = self._settings.model_copy(update={"redis_kv_bytes": redis.kv_budget_bytes})
        config = replace(config, settings=settings)
        self.fleet, self._redis_notice = Fleet(config, self._runtime, redis.address, self._listener), redis.notice

    async def _settle(self) -> None:
        """Returns once each worker is ready or keeps failing, and one at least is ready."""
        while True:
            self._arrange()
            if self.outage:
                raise SetupError(self.outage)
            if self._scaler.wanted == 0:
                return
            if self.fleet.workers and all(w.state == "ready" or w.fault for w in self.fleet.workers.values()):
                return
            await asyncio.sleep(_SETTLE_POLL_S)
            await self._nodes.refresh()

    def _arrange(self) -> None:
        """A broken node's share goes to the others, while its own workers keep trying to start."""
        alive = self._sift_nodes()
        set_aside = (worker.placement for worker in self.fleet.on_broken_nodes())
        on_trial = [each for each in set_aside if each.node_id in alive and each.node_id not in self._usable]
        if self._scaler.wanted == 0:
            self.fleet.dismiss()
        else:
            self.fleet.arrange(self._placements(tuple(self._usable), self._scaler.wanted) + on_trial)

    def _place(self, node_ids: tuple[str, ...], wanted: int | None) -> list[Placement]:
        nodes, pool = [self._usable[node_id] for node_id in node_ids], self.fleet.config
        count = wanted and min(wanted, capacity(nodes, self._settings.device))
        return place(nodes, self._settings, count, pool.precisions, pool.model.weight_bytes)

    def _sift_nodes(self) -> dict[str, Node]:
        """Returns the nodes that are fit for the pool. A broken one among them is used only if there is no other."""
        faults = [(node, self._fault(node)) for node in self._nodes.nodes if node.matching(self._settings.device)]
        fit = {node.id: node for node, fault in faults if not fault}
        broken = {worker.placement.node_id for worker in self.fleet.on_broken_nodes()}
        self._usable = {node_id: node for node_id, node in fit.items() if node_id not in broken} or fit
        self._unfit = [*(fault for _, fault in faults if fault), *self._nodes.failures.values()]
        self._has_unseen_nodes = self._nodes.has_unseen_nodes
        return fit

    def _start_faults(self) -> list[str]:
        return list(dict.fromkeys(worker.fault for worker in self.fleet.workers.values() if worker.fault))

    def _fault(self, node: Node) -> str | None:
        return device_fault(node, self._settings, self.fleet.config.precisions) or self._redis_fault(node)

    def _redis_fault(self, node: Node) -> str | None:
        if self._settings.redis and is_local_only(self._settings.redis) and node.address != self._here:
            return f"node {node.address} cannot reach a Redis on the loopback address of {self._here}"
        return None

    def _check_room(self, workers: int) -> None:
        if workers > (room := capacity(list(self._usable.values()), self._settings.device)):
            unit = "core" if self._settings.device == "CPU" else self._settings.device
            raise SetupError(f"{workers} workers need a {unit} each, but there are {room}")


class Scaler:
    """`wanted` is None for as many as suit the nodes. With `max_workers` it follows the queue."""

    def __init__(self, settings: Settings) -> None:
        self._least, self._most, self._idle_s = settings.min_workers, settings.max_workers, settings.scale_down_after_s
        self.wanted = settings.workers or (max(1, self._least) if self._most else None)
        self._busy_at_s: float | None = None

    @property
    def follows_queue(self) -> bool:
        return self._most is not None

    @property
    def may_rest(self) -> bool:
        return self._least == 0

    def set(self, workers: int) -> None:
        """While following the queue, this is the new minimum."""
        self.wanted = self._least = workers
        self._most = self._most and max(self._most, workers)

    def observe(self, queued: int, running: int, is_starting: bool, now_s: float) -> None:
        if self._most is None or self.wanted is None:
            return
        if queued or running >= max(1, self.wanted) or is_starting or self._busy_at_s is None:
            self._busy_at_s = now_s
        if queued and not is_starting:
            # While a node is on its way, no worker starts. One request must not then ask for ever more of them.
            self.wanted = max(self.wanted, min(self._most, 2 * self.wanted or 1, running + queued))
        elif now_s - self._busy_at_s > self._idle_s:
            self.wanted = max(self._least, running)
