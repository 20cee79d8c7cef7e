"""Keeps a live worker on every seat, and lets the others finish what they have."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import ray

from ...configs.errors import SetupError
from ..worker import Blueprint, Report, Worker
from .nodes import actor_name, on_node
from .placement import Seat

_MAX_FAILED_LAUNCHES = 3  # in a row, before a node is refused


@dataclass(eq=False)
class Member:
    id: str
    seat: Seat
    actor: Any = None
    state: Literal["starting", "ready", "draining", "stopping"] = "starting"
    about: dict[str, Any] = field(default_factory=lambda: {"pid": 0, "attention": None})
    counts: Counter[str] = field(default_factory=Counter)  # they add up over its restarts
    counts_at_launch: Counter[str] = field(default_factory=Counter)

    def take_counts(self, since_launch: Counter[str]) -> None:
        self.counts |= self.counts_at_launch + since_launch  # the larger, since replies can overtake each other

    def describe(self) -> dict[str, Any]:
        decoder, encoder = self.seat.devices
        return {
            "id": self.id,
            "node": self.seat.node,
            **self.about,
            "device": decoder.name,
            "cpus": [*self.seat.cpus] if self.seat.pinned else [],
            "precision": decoder.precision,
            "encoder_device": encoder.name,
            "encoder_precision": encoder.precision,
            "state": self.state,
            "tiles_encoded": self.counts["tiles_encoded"],
        }


class Listener(Protocol):
    def worker_ready(self, member: Member) -> None: ...

    def worker_reported(self, member: Member, report: Report) -> None: ...

    def worker_lost(self, member: Member) -> None: ...

    def drain(self, member: Member) -> bool:
        """Gives it no more work, and returns whether it has none left."""


class Fleet:
    def __init__(self, blueprint: Blueprint, listener: Listener) -> None:
        self.blueprint, self._listener = blueprint, listener
        self.members: dict[str, Member] = {}
        self.refusals: dict[str, str] = {}  # by node id
        self._retired_counts: Counter[str] = Counter()
        self._seats: list[Seat] = []
        self._numbers = itertools.count()
        self._tending: set[asyncio.Task[None]] = set()

    @property
    def counts(self) -> Counter[str]:
        return sum((member.counts for member in self.members.values()), self._retired_counts)

    @property
    def is_starting(self) -> bool:
        return any(member.state in ("starting", "stopping") for member in self.members.values())

    def arrange(self, seats: list[Seat]) -> None:
        """Takes a step towards these seats. Old workers serve until the new ones are ready."""
        self._seats = seats
        taken = {member.seat for member in self.members.values() if member.state != "draining"}
        for member in (Member(f"worker-{next(self._numbers)}", seat) for seat in seats if seat not in taken):
            self.members[member.id] = member
            self._tending.add(task := asyncio.create_task(self._tend(member)))
            task.add_done_callback(self._tending.discard)
        for member in self.members.values():
            if member.state == "ready" and member.seat not in seats and not self.is_starting:
                member.state = "draining"
                self._listener.drain(member)

    def restart(self) -> None:
        for member in self.members.values():
            if member.state == "ready":
                member.state = "stopping"
                ray.kill(member.actor)

    async def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""
        await asyncio.gather(*(self._flush(m) for m in self.members.values() if m.state in ("ready", "draining")))

    async def _flush(self, member: Member) -> None:
        [counts] = await asyncio.gather(member.actor.flush.remote(), return_exceptions=True)
        if isinstance(counts, Counter):
            member.take_counts(counts)

    async def _tend(self, member: Member) -> None:
        while member.state != "draining" and await self._launch(member):
            self._listener.worker_ready(member)
            await self._relay_reports(member)
            ray.kill(member.actor)
            self._listener.worker_lost(member)
        self._retired_counts += self.members.pop(member.id).counts

    async def _launch(self, member: Member) -> bool:
        member.state, member.counts_at_launch = "starting", member.counts.copy()
        for _ in range(_MAX_FAILED_LAUNCHES):
            if member.seat not in self._seats:
                return False
            options = on_node(member.seat.node_id) | {"name": actor_name(member.seat), "max_concurrency": 4}
            member.actor = ray.remote(Worker).options(**options).remote()
            try:
                member.about = await member.actor.start.remote(member.id, member.seat, self.blueprint)
                member.state = "ready"
                return True
            except ray.exceptions.RayError as error:
                ray.kill(member.actor)
                cause = getattr(error, "cause", error)
            if isinstance(cause, SetupError):
                break
        self.refusals[member.seat.node_id] = f"no worker could start on node {member.seat.node}: {cause}"
        return False

    async def _relay_reports(self, member: Member) -> None:
        """Until the worker dies, hangs, or is drained."""
        timeout_s = self.blueprint.settings.step_timeout_s
        while not (member.state == "draining" and self._listener.drain(member)):
            try:
                async with asyncio.timeout(timeout_s):
                    report: Report = await member.actor.report.remote()
            except (ray.exceptions.RayError, TimeoutError):
                return
            member.take_counts(report.counts)
            self._listener.worker_reported(member, report)
            if report.stuck_for_s > timeout_s:
                return
        await self._flush(member)
