"""All that a pool needs of the world outside it. Ray provides it in `ray_runtime.py`, and a simulation in the tests.

Nothing that stands on this starts a thread or reads a clock but its event loop's, so a run of it can be replayed.
"""

import asyncio
from collections import Counter
from dataclasses import dataclass
from typing import Any, Protocol

from ...configs.settings import Settings
from ...engine.tasks import Event, Task
from ..protocol import Media, PoolConfig
from .placement import Node, Placement

_MAX_BACKOFF_S = 60.0


def now_s() -> float:
    return asyncio.get_running_loop().time()


def backoff_s(failures: int) -> float:
    """How long to wait before trying again, after this many failures in a row."""
    return min(_MAX_BACKOFF_S, 2.0 ** min(failures, 10))


@dataclass(frozen=True)
class NodeOffer:
    """What the cluster says of a live node, before the pool has looked at it."""

    id: str
    address: str
    cores: int
    memory_bytes: float


@dataclass(frozen=True)
class Report:
    events: list[Event]
    counts: Counter[str]  # since the worker's start
    stuck_for_s: float  # how long the present step, or the decoding of a file, has lasted


class WorkerActor(Protocol):
    """A call that is awaited may raise anything or never return. The others are sent and forgotten."""

    async def start(self, name: str, config: PoolConfig, redis_address: Any) -> dict[str, Any]:
        """Returns what only the worker knows of itself, once it is warmed up."""

    async def report(self, wait_s: float) -> Report:
        """Waits for an event, but no longer than `wait_s`."""

    async def flush(self) -> Counter[str]:
        """Returns its counts, once it has written all its KV to Redis."""

    def add(self, tasks: list[tuple[Task, Media]]) -> None: ...

    def help_with(self, task: Task, media: Media, first_token: int) -> None: ...

    def cancel(self, task_id: str) -> None: ...

    def kill(self) -> None: ...


@dataclass(frozen=True)
class SharedRedis:
    address: Any  # in the form that workers connect by
    kv_budget_bytes: int
    notice: str | None = None


class Runtime(Protocol):
    def address(self) -> str:
        """The address of the node that the pool itself is on."""

    async def node_offers(self) -> list[NodeOffer]: ...

    async def look_at(self, offer: NodeOffer) -> Node: ...

    def spawn(self, placement: Placement) -> WorkerActor: ...

    async def request_cores(self, cores: int) -> None:
        """Tells the cluster's autoscaler, if it has one. That holds for half a minute."""

    async def open_redis(self, settings: Settings) -> SharedRedis: ...

    async def check_redis(self) -> dict[str, Any] | None:
        """Redis's memory figures, or None while it is down. One that the pool started is then started again."""

    def close(self) -> None: ...
