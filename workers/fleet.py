"""Keeps a live worker on every seat."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..configs.errors import SetupError
from .actor import Blueprint, Report, Worker
from .devices import native_precisions, usable_cpus
from .placement import Node, Seat


@dataclass(eq=False)
class Member:
    id: str
    seat: Seat
    actor: Any = None
    state: Literal["starting", "ready", "stopped"] = "starting"
    pid: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # they add up over its restarts
    counts_at_launch: Counter[str] = field(default_factory=Counter)

    def take_counts(self, since_launch: Counter[str]) -> None:
        self.counts |= self.counts_at_launch + since_launch  # the larger, since replies can overtake each other


class Listener(Protocol):
    def worker_ready(self, member: Member) -> None: ...

    def worker_reported(self, member: Member, report: Report) -> None: ...

    def worker_lost(self, member: Member) -> None: ...

    def fleet_failed(self, error: SetupError) -> None: ...


def on_node(node_id: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def _look_around() -> tuple[list[int], Any]:
    return usable_cpus(), native_precisions()


async def survey() -> list[Node]:
    """Every node that offers cores. Ray counts cores but cannot name them, nor Intel's devices."""
    # A process that has used OpenVINO cannot be pinned any more, so it must not live on to become a worker.
    look_around = ray.remote(max_calls=1)(_look_around)
    offers = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    here = ray.get_runtime_context().get_node_id()
    findings = await asyncio.gather(
        *(
            asyncio.to_thread(_look_around)
            if node["NodeID"] == here
            else look_around.options(**on_node(node["NodeID"])).remote()
            for node in offers
        )
    )
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            tuple(cpus[: int(node["Resources"]["CPU"])]),
            devices,
            node["Resources"].get("memory", 0),
        )
        for node, (cpus, devices) in zip(offers, findings, strict=True)
    ]


class Fleet:
    def __init__(self, blueprint: Blueprint, listener: Listener) -> None:
        self.blueprint, self._listener = blueprint, listener
        self.members: dict[str, Member] = {}
        self._numbers = itertools.count()
        self._tending: set[asyncio.Task[None]] = set()

    async def start(self, seats: list[Seat]) -> None:
        """Returns once all are warmed up."""
        members = [Member(f"worker-{next(self._numbers)}", seat) for seat in seats]
        self.members |= {member.id: member for member in members}
        await asyncio.gather(*map(self._launch, members))
        for member in members:
            self._tending.add(asyncio.create_task(self._tend(member)))

    async def stop(self) -> None:
        members, self.members = self.members, {}
        for member in members.values():
            member.state = "stopped"
            ray.kill(member.actor)
        await asyncio.gather(*self._tending)
        self._tending.clear()

    async def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""
        ready = [member for member in self.members.values() if member.state == "ready"]
        replies = await asyncio.gather(*(member.actor.flush.remote() for member in ready), return_exceptions=True)
        for member, counts in zip(ready, replies, strict=True):
            if isinstance(counts, Counter):
                member.take_counts(counts)

    async def _launch(self, member: Member) -> None:
        member.counts_at_launch = member.counts.copy()
        member.actor = ray.remote(Worker).options(max_concurrency=4, **on_node(member.seat.node_id)).remote()
        try:
            member.pid = await member.actor.start.remote(member.id, member.seat, self.blueprint)
        except ray.exceptions.RayError as error:
            ray.kill(member.actor)
            raise SetupError(
                f"no worker could start on node {member.seat.node}: {getattr(error, 'cause', error)}"
            ) from None

    async def _tend(self, member: Member) -> None:
        while member.id in self.members:
            member.state = "ready"
            self._listener.worker_ready(member)
            await self._relay_reports(member)
            self._listener.worker_lost(member)
            if member.id in self.members:
                member.state = "starting"
                try:
                    await self._launch(member)
                except SetupError as error:
                    self.members.pop(member.id, None)
                    if not self.members:
                        self._listener.fleet_failed(error)

    async def _relay_reports(self, member: Member) -> None:
        """Until the worker dies."""
        while True:
            try:
                report: Report = await member.actor.report.remote()
            except ray.exceptions.RayError:
                ray.kill(member.actor)
                return
            member.take_counts(report.counts)
            self._listener.worker_reported(member, report)
