"""A pool's runtime on Ray."""

import asyncio
import contextlib
import uuid
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...configs.errors import SetupError
from ...configs.settings import Settings
from ...engine.devices import native_precisions, usable_cpus
from ...engine.tasks import Task
from ..local import this_machine
from ..protocol import Media, PoolConfig
from ..worker import Worker
from .connection import NAMESPACE, inherited_address, ray_connection
from .demand import Demand
from .nodes import NodeRegistry
from .placement import Node, Placement
from .redis_service import RedisService
from .runtime import NodeOffer, Report, SharedRedis

_FREE_CORE_TIMEOUT_S = 3


def on_node(node_id: str) -> dict[str, Any]:
    """Workers reserve no CPUs from Ray: they overlap while cores are divided anew, and would starve users' tasks.

    Reporting each call to Ray's dashboard would cost the head more than the call itself.
    """
    affinity = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return {"num_cpus": 0, "scheduling_strategy": affinity, "enable_task_events": False}


def look_at_nodes(address: str | None) -> tuple[list[Node], list[str]]:
    """A cluster's nodes and why others are left out; without a cluster, this machine."""
    if not (address or inherited_address()):
        return [this_machine()], []
    with ray_connection(address):
        registry = NodeRegistry(RayRuntime())
        asyncio.run(registry.survey())
        return registry.nodes, list(registry.failures.values())


class RayRuntime:
    """A `Runtime`. It is made in the driver, and Ray gives a copy to each new life of the pool's actor."""

    def __init__(self) -> None:
        self._pool_id = uuid.uuid4().hex
        self._redis: RedisService | None = None
        self._demand: Any = None

    def address(self) -> str:
        return str(ray.util.get_node_ip_address())

    async def node_offers(self) -> list[NodeOffer]:
        return [
            NodeOffer(node["NodeID"], node["NodeManagerAddress"], cores, node["Resources"].get("memory", 0))
            for node in await asyncio.to_thread(ray.nodes)
            if node["Alive"] and (cores := int(node["Resources"].get("CPU", 0)))
        ]

    async def look_at(self, offer: NodeOffer) -> Node:
        """Ray counts cores, but cannot name them, nor Intel's devices."""
        if offer.id == ray.get_runtime_context().get_node_id():
            cpus, devices = await asyncio.to_thread(_look_around)
        else:  # A process that has used OpenVINO cannot be pinned, so it must not live on to become a worker.
            cpus, devices = await ray.remote(max_calls=1)(_look_around).options(**on_node(offer.id)).remote()
        free = await asyncio.to_thread(self._has_free_cores, offer.id)
        return Node(offer.id, offer.address, tuple(cpus[: offer.cores]), devices, offer.memory_bytes, free)

    def spawn(self, placement: Placement) -> "_RayWorker":
        """The actor's name tells other pools that the node's cores are taken."""
        name = f"{'pinned' if placement.pinned else 'unpinned'}:{placement.node_id}:{self._pool_id}:{uuid.uuid4().hex}"
        options = on_node(placement.node_id) | {"name": name, "max_concurrency": 4}
        return _RayWorker(ray.remote(Worker).options(**options).remote(), placement)

    async def request_cores(self, cores: int) -> None:
        if self._demand is None:
            shared = {"name": "demand", "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
            options = ray.remote(Demand).options(**on_node(ray.get_runtime_context().get_node_id()), **shared)
            self._demand = await asyncio.to_thread(options.remote)
        try:
            await self._demand.ask_for.remote(self._pool_id, cores)
        except ray.exceptions.RayActorError:  # It has just ended, or gone with its node. The next call makes another.
            self._demand = None

    async def open_redis(self, settings: Settings) -> SharedRedis:
        redis = self._redis = await asyncio.to_thread(RedisService, settings, self.address())
        return SharedRedis(redis.address, await asyncio.to_thread(redis.kv_budget_bytes, settings), redis.notice)

    async def check_redis(self) -> dict[str, Any] | None:
        assert self._redis
        memory = await asyncio.to_thread(self._redis.memory)
        self._redis.revive()
        return memory

    def close(self) -> None:
        if self._demand:
            with contextlib.suppress(ray.exceptions.RayError):
                self._demand.ask_for.remote(self._pool_id, 0)
        if self._redis:
            self._redis.close()

    def _has_free_cores(self, node_id: str) -> bool:
        """Ray publishes free cores only as a sum over the cluster, so this reserves one and gives it back."""
        names = map(str, ray.util.list_named_actors())
        if any(name.startswith(f"pinned:{node_id}") and self._pool_id not in name for name in names):
            return False
        core = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": node_id}])
        try:
            return bool(core.wait(_FREE_CORE_TIMEOUT_S))
        finally:
            ray.util.remove_placement_group(core)


class _RayWorker:
    """A `WorkerActor`."""

    def __init__(self, actor: Any, placement: Placement) -> None:
        self._actor, self._placement = actor, placement

    async def start(self, name: str, config: PoolConfig, redis_address: Any) -> dict[str, Any]:
        try:
            return dict(await self._actor.start.remote(name, self._placement, config, redis_address))
        except ray.exceptions.RayTaskError as error:
            raise (error.cause if isinstance(error.cause, SetupError) else RuntimeError(repr(error.cause))) from None

    async def report(self, wait_s: float) -> Report:
        report: Report = await self._actor.report.remote(wait_s)
        return report

    async def flush(self) -> Counter[str]:
        return Counter(await self._actor.flush.remote())

    def add(self, tasks: list[tuple[Task, Media]]) -> None:
        self._actor.add.remote(tasks)

    def help_with(self, task: Task, media: Media, first_token: int) -> None:
        self._actor.help_with.remote(task, media, first_token)

    def cancel(self, task_id: str) -> None:
        self._actor.cancel.remote(task_id)

    def kill(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError, ValueError):  # It may never have come to life.
            ray.kill(self._actor)


def _look_around() -> tuple[list[int], Any]:
    return usable_cpus(), native_precisions()
