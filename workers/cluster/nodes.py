"""What each node of the cluster has. Ray counts cores, but cannot name them, nor Intel's devices."""

import asyncio
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...engine.devices import native_precisions, usable_cpus
from ..local import this_machine
from .connection import inherited_address, ray_connection
from .placement import Node, Placement

_FREE_CORE_TIMEOUT_S = 3


def on_node(node_id: str) -> dict[str, Any]:
    """Workers reserve no CPUs from Ray: they overlap while cores are divided anew, and would starve users' tasks."""
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def actor_name(placement: Placement) -> str:
    """Tells other pools that a node's cores are taken."""
    return f"{'pinned' if placement.pinned else 'unpinned'}:{placement.node_id}:{uuid.uuid4().hex}"


def _look_around() -> tuple[list[int], Any]:
    return usable_cpus(), native_precisions()


class NodeRegistry:
    def __init__(self) -> None:
        self._known: dict[str, Node] = {}
        self.failures: dict[str, str] = {}  # by node id

    async def nodes(self) -> list[Node]:
        """Those that are alive and offer cores, the oldest known first."""
        listed = await asyncio.to_thread(ray.nodes)
        offers = {node["NodeID"]: node for node in listed if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}
        await asyncio.gather(
            *(self._meet(offers[new]) for new in offers.keys() - self._known.keys() - {*self.failures})
        )
        self._known = {node_id: node for node_id, node in self._known.items() if node_id in offers}
        return list(self._known.values())

    async def _meet(self, offer: dict[str, Any]) -> None:
        node_id, address, resources = offer["NodeID"], offer["NodeManagerAddress"], offer["Resources"]
        try:
            if node_id == ray.get_runtime_context().get_node_id():
                cpus, devices = await asyncio.to_thread(_look_around)
            else:  # a process that has used OpenVINO cannot be pinned, so it must not live on to become a worker
                cpus, devices = await ray.remote(max_calls=1)(_look_around).options(**on_node(node_id)).remote()
        except ray.exceptions.RayError as error:
            self.failures[node_id] = f"node {address} cannot run prefill-pool: {str(error).strip().splitlines()[-1]}"
            return
        cores = tuple(cpus[: int(resources["CPU"])])
        free = await asyncio.to_thread(_has_free_cores, node_id)
        self._known[node_id] = Node(node_id, address, cores, devices, resources.get("memory", 0), free)


def _has_free_cores(node_id: str) -> bool:
    """Ray publishes free cores only as a sum over the cluster, so this reserves one on the node and gives it back."""
    if any(str(name).startswith(f"pinned:{node_id}") for name in ray.util.list_named_actors()):
        return False
    core = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": node_id}])
    try:
        return bool(core.wait(_FREE_CORE_TIMEOUT_S))
    finally:
        ray.util.remove_placement_group(core)


def look_at_nodes(address: str | None) -> tuple[list[Node], list[str]]:
    """A cluster's nodes and why others are left out; without a cluster, this machine."""
    if not (address or inherited_address()):
        return [this_machine()], []
    with ray_connection(address):
        registry = NodeRegistry()
        return asyncio.run(registry.nodes()), list(registry.failures.values())
