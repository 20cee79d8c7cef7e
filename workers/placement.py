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
    has_free_cores: bool = True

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
    precision: Precision
    cpus: tuple[int, ...] = ()  # its share, of a CPU worker
    pinned: bool = False


def resolve_precision(nodes: Sequence[Node], settings: Settings) -> Precision:
    """`auto` is the best that every node has natively or, if mixing is allowed, that any has."""
    offers = [node.devices[name] for node in nodes for name in node.matching(settings.device)]
    if not offers:
        found = "; ".join(f"{', '.join(node.devices)} on {node.address}" for node in nodes)
        raise SetupError(f"no device {settings.device}. Found: {found or 'no node with cores'}")
    if settings.precision != "auto":
        return settings.precision
    enough = any if settings.mixed_precision else all
    return next(best for best in max(offers, key=len) if enough(best in offer for offer in offers))


def precision_fault(node: Node, settings: Settings, precision: Precision) -> str | None:
    for name in node.matching(settings.device):
        if precision not in node.devices[name] and not settings.mixed_precision:
            return f"{name} on node {node.address} lacks {precision}; it has {', '.join(node.devices[name])}"
    return None


def capacity(nodes: Sequence[Node], device: str) -> int:
    return sum(len(node.cpus if device == "CPU" else node.matching(device)) for node in nodes)


def place(nodes: Sequence[Node], device: str, workers: int | None, precision: Precision) -> list[Seat]:
    """Every node's cores are divided among its CPU workers. Any other device takes one worker."""

    def seat(node: Node, name: str, cpus: tuple[int, ...] = ()) -> Seat:
        own_precision = precision if precision in node.devices[name] else node.devices[name][0]
        return Seat(node.id, node.address, name, own_precision, cpus, pinned=bool(cpus) and node.has_free_cores)

    if device != "CPU":
        return [seat(node, name) for node in nodes for name in node.matching(device)][:workers]
    counts = [0 if workers else node.default_workers for node in nodes]
    for _ in range(workers or 0):  # to an unused node first, then wherever it would get the most cores
        counts[max(range(len(nodes)), key=lambda i: (not counts[i], len(nodes[i].cpus) / (counts[i] + 1)))] += 1
    return [
        seat(node, device, node.cpus[len(node.cpus) * i // count : len(node.cpus) * (i + 1) // count])
        for node, count in zip(nodes, counts, strict=True)
        for i in range(count)
    ]
