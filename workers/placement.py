"""Where workers go. Pure: nodes in, seats out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..configs.errors import SetupError
from ..configs.settings import Precision, Settings

_DEFAULT_CORES_A_WORKER = 4
_BYTES_A_WORKER = 4 << 30


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: tuple[int, ...]
    devices: Mapping[str, tuple[Precision, ...]]  # the native precisions of each, the best first
    memory_bytes: float = math.inf

    @property
    def default_workers(self) -> int:
        """Workers beat threads, which wait for each other after every operation, but each holds its own weights."""
        wanted = max(2, math.ceil(len(self.cpus) / _DEFAULT_CORES_A_WORKER))
        return max(1, int(min(wanted, len(self.cpus), self.memory_bytes / _BYTES_A_WORKER)))

    def matching(self, device: str) -> list[str]:
        """`GPU` matches `GPU.0` and `GPU.1`, and `GPU.0` a node's only `GPU`."""
        return [name for name in self.devices if device in (name, name.partition(".")[0], f"{name}.0")]


@dataclass(frozen=True)
class Seat:
    node_id: str
    node: str  # its address
    device: str
    cpus: tuple[int, ...] = ()  # empty where the worker is not pinned


def resolve_precision(nodes: Sequence[Node], settings: Settings) -> Precision:
    """`auto` is the best that every node's device has natively."""
    offers = {(node.address, name): node.devices[name] for node in nodes for name in node.matching(settings.device)}
    if not offers:
        found = "; ".join(f"{', '.join(node.devices)} on {node.address}" for node in nodes)
        raise SetupError(f"no device {settings.device}. Found: {found or 'no node with cores'}")
    if settings.precision == "auto":
        return next(best for best in next(iter(offers.values())) if all(best in offer for offer in offers.values()))
    for (address, name), offer in offers.items():
        if settings.precision not in offer:
            raise SetupError(f"{name} on node {address} lacks {settings.precision}; it has {', '.join(offer)}")
    return settings.precision


def place(nodes: Sequence[Node], device: str, workers: int | None) -> list[Seat]:
    """Every node's cores are divided among its CPU workers. Any other device takes one worker."""
    if device != "CPU":
        seats = [Seat(node.id, node.address, name) for node in nodes for name in node.matching(device)]
        if workers and workers > len(seats):
            raise SetupError(f"{workers} workers need a {device} each, but there are {len(seats)}")
        return seats[:workers]
    if workers is None:
        counts = [node.default_workers for node in nodes]
    elif workers > (cores := sum(len(node.cpus) for node in nodes)):
        raise SetupError(f"{workers} workers need a core each, but there are {cores}")
    else:
        counts = [0] * len(nodes)
        for _ in range(workers):  # to an unused node first, then wherever it would get the most cores
            counts[max(range(len(nodes)), key=lambda i: (not counts[i], len(nodes[i].cpus) / (counts[i] + 1)))] += 1
    return [
        Seat(node.id, node.address, device, node.cpus[len(node.cpus) * i // count : len(node.cpus) * (i + 1) // count])
        for node, count in zip(nodes, counts, strict=True)
        for i in range(count)
    ]
