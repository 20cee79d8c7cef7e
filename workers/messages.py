"""What a pool's actor and its clients say to each other."""

from collections import Counter
from dataclasses import dataclass, field

from ..engine.events import Finished, TextDelta
from ..engine.tasks import Task
from .cluster.runtime import Media
from .protocol import PoolConfig
from .stats import Histogram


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
