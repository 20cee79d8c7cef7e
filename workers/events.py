"""What an engine tells its pool."""

from dataclasses import dataclass

from ..configs.errors import RequestError
from ..pipeline.tasks import Outcome


@dataclass(frozen=True)
class Prefilled:
    """The dear part of a task is over, so its worker has room for another."""

    task_id: str


@dataclass(frozen=True)
class Finished:
    task_id: str
    result: Outcome | RequestError


Event = Prefilled | Finished
