"""What a session needs of a pool, on Ray or in this process, and what its actor and clients tell each other."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..configs.errors import SetupError
from ..configs.settings import Precisions, Settings
from ..engine.tasks import Executor, Finished, Task, TextDelta
from ..models.registry import ModelId
from .stats import Histogram, Snapshot

Media = Any  # references to a task's items, which a pool passes on unopened


@dataclass(frozen=True)
class PoolConfig:
    """What all workers of a pool have in common."""

    settings: Settings
    model: ModelId
    template: str
    precisions: Precisions
    offers_int8: bool = False  # whether its encoders would be faster in int8


class PoolClient(Executor, Protocol):
    """Safe across threads. Every method may raise `SetupError`."""

    config: PoolConfig

    @property
    def failure(self) -> SetupError | None:
        """Why the pool will never work again, once that is so."""

    def snapshot(self) -> Snapshot: ...

    def has_ready_worker(self) -> bool: ...

    def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""

    def scale(self, workers: int, wait: bool) -> None: ...

    def restart_workers(self) -> None: ...


class NotJoined(Exception):
    """The pool does not know a client, because it has been started again or the client was silent for too long."""


@dataclass
class Ledger:
    """All that outlives a pool's actor. Its owner keeps a recent copy, and hands that to the actor's next life."""

    config: PoolConfig
    ready_at_s: float  # since the epoch
    startup_s: float
    client_counts: dict[str, Counter[str]] = field(default_factory=dict)  # of each client that may still add to them
    other_counts: Counter[str] = field(default_factory=Counter)
    queue_time: Histogram = field(default_factory=Histogram)
    time_to_first_token: Histogram = field(default_factory=Histogram)
    scaled_to: int | None = None
    next_worker_number: int = 0


@dataclass
class ClientMessage:
    """All that a client has to say, in one call. To say any of it twice does no harm."""

    tasks: list[tuple[Task, Media]] = field(default_factory=list)
    cancelled: list[str] = field(default_factory=list)
    counts: Counter[str] | None = None  # since the client's start


@dataclass
class PoolMessage:
    """All that a pool has to say to one client, in one reply."""

    events: list[TextDelta | Finished] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    workers: int = 0
    ledger: Ledger | None = None
