"""The tasks of an engine that want only tiles. They need neither KV nor the language model."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..configs.errors import RequestError, as_request_error
from .items import PromptTiles, ReadMedia
from .tasks import Encode, Encoded, Event, Finished, Outcome, Prefilled, Task, TilesMissing
from .tiles import TileSupply

# Only a running task holds pixels and embeddings. A few are enough to have the next file decoded in time.
_MAX_RUNNING = 4
_MAX_RUNNING_TOKENS = 16384  # A longer task runs alone.


@dataclass(eq=False)
class _RunningTask:
    task: Task
    tiles: PromptTiles
    called_for_help: bool = False


class EncodeQueue:
    """Only the engine's thread may call it. Urgent tasks go first, and the others take no room from them."""

    def __init__(self, worker: str, supply: TileSupply, tell: Callable[[Event], object]) -> None:
        self._worker, self._supply, self._tell = worker, supply, tell
        self._waiting: dict[bool, deque[tuple[Task, ReadMedia]]] = {True: deque(), False: deque()}  # by urgency
        self._running: dict[bool, list[_RunningTask]] = {True: [], False: []}

    @property
    def queued(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def is_running(self) -> bool:
        return any(self._running.values())

    def add(self, task: Task, read_media: ReadMedia) -> None:
        self._waiting[task.urgent].append((task, read_media))

    def cancel(self, task_id: str, error: RequestError) -> None:
        for urgent in (True, False):
            for entry in [entry for entry in self._waiting[urgent] if entry[0].id == task_id]:
                self._waiting[urgent].remove(entry)
                self._tell(Finished(task_id, error))
            for state in [state for state in self._running[urgent] if state.task.id == task_id]:
                self._finish(state, error)

    def step(self, urgent: bool, may_encode: bool) -> bool:
        """Fetches what is cached for the tasks of that urgency. Returns whether it encoded a tile: one at most."""
        waiting, running, encoded = self._waiting[urgent], self._running[urgent], False
        while waiting and _has_room(running, waiting[0][0]):
            task, read_media = waiting.popleft()
            running.append(_RunningTask(task, PromptTiles(task.id, task.prompt, read_media)))
        for state in running.copy():
            try:
                encoded |= self._advance(state, may_encode and not encoded)
            except Exception as error:
                self._finish(state, as_request_error(error))
        return encoded

    def _advance(self, state: _RunningTask, may_encode: bool) -> bool:
        gathered = self._supply.gather(state.tiles, state.tiles.missing, may_encode)
        if not (missing := state.tiles.missing):
            self._finish(state, self._outcome(state))
        elif not state.called_for_help:
            state.called_for_help = True
            self._tell(TilesMissing(state.task.id, missing[0].start, len(missing)))
        return gathered == "encoded"

    def _outcome(self, state: _RunningTask) -> Outcome:
        tiles, goal = state.tiles, state.task.goal
        assert isinstance(goal, Encode)
        if goal.returns_embedding:
            # A lender's tile can have another dtype.
            output = Encoded(np.concatenate([np.asarray(slot.embedding, self._supply.dtype) for slot in tiles.slots]))
        else:
            self._supply.keep(tiles)
            output = Encoded(None)
        self._tell(Prefilled(state.task.id, tiles.encoded, tokens_computed=0))
        return Outcome(output, self._worker, 0, tiles.sources, counts=self._supply.release(tiles))

    def _finish(self, state: _RunningTask, result: Outcome | RequestError) -> None:
        self._running[state.task.urgent].remove(state)
        self._tell(Finished(state.task.id, result))


def _has_room(running: list[_RunningTask], task: Task) -> bool:
    tokens = task.prompt.tile_tokens + sum(state.task.prompt.tile_tokens for state in running)
    return not running or (len(running) < _MAX_RUNNING and tokens <= _MAX_RUNNING_TOKENS)
