"""Where workers go. Pure: nodes in, placements out."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...configs.errors import SetupError
from ...configs.settings import Precision, Precisions, Settings, is_int8
from ...engine.devices import Device, Devices

_DEFAULT_CORES_A_WORKER = 4
_BYTES_BESIDE_WEIGHTS = 3 << 30  # of a worker: KV, activations and the process itself


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    cpus: tuple[int, ...]
    devices: Mapping[str, tuple[Precision, ...]]  # the native precisions of each, the best first
    memory_bytes: float = math.inf
    has_free_cores: bool = True

    def default_workers(self, weight_bytes: int) -> int:
        """Workers beat threads, which wait for each other after every operation, but each holds its own weights."""
        wanted = max(2, math.ceil(len(self.cpus) / _DEFAULT_CORES_A_WORKER))
        return max(1, int(min(wanted, len(self.cpus), self.memory_bytes / (weight_bytes + _BYTES_BESIDE_WEIGHTS))))

    def device(self, name: str, precision: Precision, threads: int | None) -> Device:
        """One of the node's devices, at its own best precision if it lacks the one asked for."""
        return Device(name, precision if precision in self.devices[name] else self.devices[name][0], threads)

    def matching(self, device: str) -> list[str]:
        """`GPU` matches `GPU.0` and `GPU.1`, and `GPU.0` a node's only `GPU`."""
        return [name for name in self.devices if device in (name, name.partition(".")[0], f"{name}.0")]


@dataclass(frozen=True)
class Placement:
    node_id: str
    node: str  # its address
    devices: Devices
    cpus: tuple[int, ...] = ()  # its share, of a CPU worker
    pinned: bool = False

    def describe(self, worker: str, state: str, about: dict[str, Any], counts: Counter[str]) -> dict[str, Any]:
        """The entry in the stats of the worker that runs here."""
        decoder, encoder = self.devices
        return {
            "id": worker,
            "node": self.node,
            **about,
            "device": decoder.name,
            "cpus": [*self.cpus] if self.pinned else [],
            "precision": decoder.precision,
            "encoder_device": encoder.name,
            "encoder_precision": encoder.precision,
            "state": state,
            "tiles_encoded": counts["tiles_encoded"],
        }


def resolve_precisions(nodes: Sequence[Node], settings: Settings) -> Precisions:
    """`auto` is the best that every node has natively or, if mixing is allowed, that any has.

    `int8` is `auto` too, but for an encoder that would gain from int8.
    """

    def resolve(device: str, int8: bool) -> Precision:
        offers = [node.devices[name] for node in nodes for name in node.matching(device)]
        if not offers:
            found = "; ".join(f"{', '.join(node.devices)} on {node.address}" for node in nodes)
            raise SetupError(f"no device {device}. Found: {found or 'no node with cores'}")
        if settings.precision != "auto" and settings.precision != "int8":
            return settings.precision
        enough = any if settings.mixed_precision else all
        if settings.weights == "int8" or (settings.attention == "plain" and device == settings.device):
            offers = [tuple(each for each in offer if each != "int16") for offer in offers]
        known = list(dict.fromkeys(each for offer in sorted(offers, key=len, reverse=True) for each in offer))
        floats = [each for each in known if not is_int8(each)]
        wanted = [*filter(is_int8, known), *floats] if int8 else floats
        return next((best for best in wanted if enough(best in offer for offer in offers)), floats[0])

    decoder, encoder = _device_names(settings)
    return Precisions(resolve(decoder, int8=False), resolve(encoder, int8=settings.precision == "int8"))


def offers_int8(nodes: Sequence[Node], settings: Settings) -> bool:
    return is_int8(resolve_precisions(nodes, settings.model_copy(update={"precision": "int8"})).encoder)


def device_fault(node: Node, settings: Settings, precisions: Precisions) -> str | None:
    for device, precision in zip(_device_names(settings), precisions, strict=True):
        if not node.matching(device):
            return f"node {node.address} has no {device}"
        for name in node.matching(device):
            if precision not in node.devices[name] and not settings.mixed_precision:
                return f"{name} on node {node.address} lacks {precision}; it has {', '.join(node.devices[name])}"
    return None


def capacity(nodes: Sequence[Node], device: str) -> int:
    return sum(len(node.cpus if device == "CPU" else node.matching(device)) for node in nodes)


def place(
    nodes: Sequence[Node], settings: Settings, workers: int | None, precisions: Precisions, weight_bytes: int = 0
) -> list[Placement]:
    """Every node's cores are divided among its CPU workers. Any other device takes one worker."""

    def placement(node: Node, number: int, name: str, cpus: tuple[int, ...] = ()) -> Placement:
        encoders = node.matching(settings.encoder_device or name)
        devices = Devices(
            node.device(name, precisions.decoder, len(cpus) or None),
            node.device(encoders[number % len(encoders)], precisions.encoder, len(cpus) or None),
        )
        return Placement(node.id, node.address, devices, cpus, pinned=bool(cpus) and node.has_free_cores)

    if settings.device != "CPU":
        everywhere = [placement(node, *named) for node in nodes for named in enumerate(node.matching(settings.device))]
        return everywhere[:workers]
    counts = [0 if workers else node.default_workers(weight_bytes) for node in nodes]
    for _ in range(workers or 0):  # to an unused node first, then wherever it would get the most cores
        counts[max(range(len(nodes)), key=lambda i: (not counts[i], len(nodes[i].cpus) / (counts[i] + 1)))] += 1
    return [
        placement(node, i, "CPU", node.cpus[len(node.cpus) * i // count : len(node.cpus) * (i + 1) // count])
        for node, count in zip(nodes, counts, strict=True)
        for i in range(count)
    ]


def _device_names(settings: Settings) -> tuple[str, str]:
    return settings.device, settings.encoder_device or settings.device
