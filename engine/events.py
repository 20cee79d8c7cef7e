"""What an engine tells its pool."""

from dataclasses import dataclass

from ..configs.errors import RequestError, SetupError
from .tasks import Outcome


@dataclass(frozen=True)
class TilesMissing:
    """A task has tiles to encode, which idle workers could help with."""

    task_id: str
    first_token: int  # tiles before it are not needed
    missing_tiles: int


@dataclass(frozen=True)
class Prefilled:
    """The dear part of a task is over, so its worker has room for another."""

    task_id: str
    tiles_encoded: int
    tokens_computed: int


@dataclass(frozen=True)
class TextDelta:
    """A task that streams has more text. The event repeats what came before, and the receiver takes the new part."""

    task_id: str
    texts: tuple[str, ...]  # of each answer, and all of it so far, so that a rerun elsewhere can be told from new text


@dataclass(frozen=True)
class Finished:
    task_id: str
    result: Outcome | RequestError | SetupError  # the last is a pool's, while it has no worker


Event = TilesMissing | Prefilled | TextDelta | Finished
