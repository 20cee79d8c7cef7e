"""What a session needs of a pool, whether that is Ray actors or one engine in this process."""

from collections import Counter
from dataclasses import dataclass
from typing import Protocol

from ..configs.errors import SetupError
from ..configs.settings import Precisions, Settings
from ..engine.tasks import Executor
from ..models.registry import ModelId
from .stats import Snapshot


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
    own_counts: Counter[str]  # of this client's requests alone

    @property
    def failure(self) -> SetupError | None:
        """Why the pool will never work again, once that is so."""

    def snapshot(self) -> Snapshot: ...

    def has_ready_worker(self) -> bool: ...

    def flush(self) -> None:
        """Returns once workers have written all their KV to Redis, and their counts are up to date."""

    def scale(self, workers: int, wait: bool) -> None: ...

    def restart_workers(self) -> None: ...
