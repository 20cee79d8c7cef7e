"""Decides where a pool's workers should be as nodes and demand come and go, and has the fleet follow."""

import asyncio
import contextlib
import time
from typing import Any

import ray
from ray.autoscaler.sdk import request_resources

from ...cache.health import CacheHealth
from ...cache.redis_link import is_local_only
from ...configs.errors import SetupError
from ...configs.settings import Settings
from ...models.registry import ModelId
from ..protocol import PoolConfig
from .fleet import Fleet, Listener
from .nodes import NodeRegistry
from .placement import Node, capacity, device_fault, place, resolve_precisions
from .redis_service import RedisService
from .scaling import Scaler


class Supervisor:
    fleet: Fleet  # from `start` on

    def __init__(self, settings: Settings, listener: Listener) -> None:
        self._settings, self._listener = settings, listener
        self._nodes, self._scaler, self._health = NodeRegistry(), Scaler(settings), CacheHealth()
        self._redis: RedisService | None = None
        self._usable: list[Node] = []
        self._requested: int | None = None
        self._here = ray.util.get_node_ip_address()
        self._node_notices: list[str] = []

    @property
    def notices(self) -> list[str]:
        """What holds now, and users should know."""
        stand_in = [self._redis.notice] if self._redis and self._redis.notice else []
        return self._node_notices + stand_in + self._health.notices

    async def start(self, model: ModelId, template: str) -> None:
        """Returns once the first workers are all warmed up."""
        nodes = await self._nodes.nodes()
        if not nodes and self._nodes.failures:
            raise SetupError("; ".join(self._nodes.failures.values()))
        precisions = resolve_precisions(nodes, self._settings)
        if fault := next(filter(None, map(self._redis_fault, nodes)), None):
            raise SetupError(fault)
        self._redis = await asyncio.to_thread(RedisService, self._settings, self._here)
        kv_bytes = await asyncio.to_thread(self._redis.kv_budget_bytes, self._settings)
        settings = self._settings.model_copy(update={"redis_kv_bytes": kv_bytes})
        self.fleet = Fleet(PoolConfig(settings, model, template, precisions), self._redis.address, self._listener)
        await self._sift_nodes()
        if self._settings.workers and not self._scaler.follows_queue:
            self._check_room(self._settings.workers)
        await self._settle()

    async def adjust(self, queued: int, running: int) -> None:
        self._scaler.observe(queued, running, self.fleet.is_starting, time.monotonic())
        await self._arrange()
        await self.check_redis()

    async def scale(self, workers: int, wait: bool) -> None:
        await self._sift_nodes()
        if not self._scaler.follows_queue:
            self._check_room(workers)
        self._scaler.set(workers)
        await (self._settle() if wait else self._arrange())

    async def restart_workers(self) -> None:
        await self.fleet.flush()
        self.fleet.restart()
        await self._settle()

    async def check_redis(self) -> dict[str, Any] | None:
        """Its memory figures, or None while it is down."""
        assert self._redis
        memory = await asyncio.to_thread(self._redis.memory)
        self._health.observe(self.fleet.counts, memory is not None, time.monotonic())
        self._redis.revive()
        return memory

    def close(self) -> None:
        if self._requested:
            with contextlib.suppress(ray.exceptions.RayError):
                request_resources(num_cpus=0)
        if self._redis:
            self._redis.close()

    async def _settle(self) -> None:
        while True:
            await self._arrange()
            if self.fleet.workers and all(worker.state == "ready" for worker in self.fleet.workers.values()):
                return
            await asyncio.sleep(0.1)

    async def _arrange(self) -> None:
        await self._sift_nodes()
        wanted, pool = self._scaler.wanted, self.fleet.config
        count = wanted and min(wanted, capacity(self._usable, self._settings.device))
        self.fleet.arrange(place(self._usable, self._settings, count, pool.precisions, pool.model.weight_bytes))
        if self._scaler.follows_queue and wanted != self._requested:
            self._requested = wanted
            await asyncio.to_thread(request_resources, bundles=[{"CPU": 1}] * (wanted or 0))

    async def _sift_nodes(self) -> None:
        """Fails if there are nodes, but all are refused. If there are none, more may yet join."""
        nodes = [node for node in await self._nodes.nodes() if node.matching(self._settings.device)]
        faults = {node.id: self._fault(node) for node in nodes}
        self._usable = [node for node in nodes if not faults[node.id]]
        refusals = [*filter(None, faults.values()), *self._nodes.failures.values()]
        if nodes and not self._usable and not self.fleet.workers:
            raise SetupError("; ".join(refusals))
        self._node_notices = [f"Refused: {fault}" for fault in refusals]
        self._node_notices += [
            f"Node {node.address} has no free cores, so its workers run unpinned."
            for node in self._usable
            if not node.has_free_cores
        ]

    def _fault(self, node: Node) -> str | None:
        unfit = device_fault(node, self._settings, self.fleet.config.precisions)
        return self.fleet.refusals.get(node.id) or unfit or self._redis_fault(node)

    def _redis_fault(self, node: Node) -> str | None:
        if self._settings.redis and is_local_only(self._settings.redis) and node.address != self._here:
            return f"node {node.address} cannot reach a Redis on the loopback address of {self._here}"
        return None

    def _check_room(self, workers: int) -> None:
        if workers > (room := capacity(self._usable, self._settings.device)):
            unit = "core" if self._settings.device == "CPU" else self._settings.device
            raise SetupError(f"{workers} workers need a {unit} each, but there are {room}")
