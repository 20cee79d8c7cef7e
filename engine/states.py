"""The KV cache of a decoder that also has recurrent layers.

Their state stands for all tokens so far, and cannot be cut back as KV can. So a prompt can go on only from a place
where a state was kept: a checkpoint. A prompt gets one after its last picture, and one where it parts from an earlier
prompt. Within a task, a sequence that goes back takes the last state before that place, and computes the rest again.
"""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..cache.kv_store import StoredState
from ..cache.redis_tier import RedisTier
from ..cache.schema.keys import Key, Producer
from ..configs.settings import Settings
from ..kernels.calls import Floats, Segment, zeros
from ..models.attention import Window
from .attention import DEFAULT_KV_BYTES, AttentionBackend
from .kv_cache import KvCache
from .sequence import Sequence
from .task_state import TaskState

_FEWEST_STATES = 4
_SPARE_STATES = 8  # whose memory is kept for the next, since fresh pages take longer than a step does
_UNFILLED = frozenset({-1})  # stands for a checkpoint among awaited blocks, and no step fills it on the way


class StateMemory:
    """A state's floats come back here once nothing refers to the array that was lent."""

    def __init__(self, floats: int) -> None:
        self.size_bytes, self._spare = 4 * floats, deque[Floats](maxlen=_SPARE_STATES)

    def lend(self) -> Floats:
        floats = self._spare.pop() if self._spare else zeros(self.size_bytes).view(np.float32)
        weakref.finalize(lent := floats[:], self._spare.append, floats)
        return lent


@dataclass(eq=False)
class State:
    """The recurrent layers' state after `position` tokens."""

    memory: StateMemory
    position: int
    is_kept: bool = False  # Someone may come back to it, so it is never written again.

    @cached_property
    def floats(self) -> Floats:
        return self.memory.lend()


@dataclass(eq=False)
class Checkpoint(State):
    """Like a block, it has its key before it is filled, so that the next questions wait for it."""

    key: Key = ""
    tail: NDArray[Any] | None = None  # once it is filled: the KV block that it ends in, which has no key of its own
    is_abandoned: bool = False  # The task that was to fill it will not.


@dataclass
class _Run:
    """What a running task has."""

    source: Checkpoint | None  # that it starts from, until it has
    promised: dict[int, Checkpoint]  # that it is to fill, by position
    places: dict[Key, int]  # past its source, where Redis may have a checkpoint


class StateCache(KvCache):
    def __init__(
        self,
        backend: AttentionBackend,
        producer: Producer,
        settings: Settings,
        redis: RedisTier,
        wake: Callable[[], None],
        state_floats: int,
    ) -> None:
        super().__init__(backend, producer, settings, redis, wake)
        assert backend.kv is not None
        self._kv, self._memory, self._runs = backend.kv, StateMemory(state_floats), dict[TaskState, _Run]()
        # Running tasks may have so many states, and half as many checkpoints are kept besides.
        self._capacity = max(_FEWEST_STATES, (settings.kv_cache_bytes or DEFAULT_KV_BYTES) // self._memory.size_bytes)
        self._checkpoints: OrderedDict[Key, Checkpoint] = OrderedDict()  # the least recently used first

    def admit(self, state: TaskState, spare_blocks: int) -> bool:
        if not self._has_room(2, state.task.urgent):
            return False
        places, found = self._places(state), self.blocks.find(self._reusable_keys(state))
        reached = [place for place in places if place // self.block_size <= len(found)]
        source = next(filter(None, (self._checkpoints.get(places[place]) for place in reversed(reached))), None)
        start = source.position if source else 0
        if not self._give_blocks(state, found[: start // self.block_size], spare_blocks):
            return False
        state.trunk.computed = state.tokens["local_hits"] = start
        partings = self._partings(state, start, len(found) * self.block_size)
        new = (place for place in partings if place in places and places[place] not in self._checkpoints)
        promised = {place: Checkpoint(self._memory, place, True, places[place]) for place in new}
        run = self._runs[state] = _Run(source, promised, {key: at for at, key in places.items() if at > start})
        for checkpoint in filter(None, [source, *promised.values()]):
            self._remember(checkpoint)
        if self._store and run.places:
            first = start // self.block_size
            wanted = {key: place // self.block_size - first for key, place in reversed(run.places.items())}
            state.restoring = self._store.fetch_state(wanted, state.block_keys[first:], self._memory.size_bytes)
            state.restoring.add_done_callback(lambda _: self._wake())
        return True

    def restore(self, state: TaskState) -> bool:
        run = self._runs[state]
        if state.restoring and state.restoring.done():
            stored, state.restoring = state.restoring.result(), None
            if stored:
                self._take_stored(state, run, stored)
        if (source := run.source) and source.tail is not None:
            self._kv[:, self._tail_blocks(state, source)] = source.tail
            state.trunk.states, run.source = {source.position: source}, None
        return not (run.source and run.source.is_abandoned)

    def awaited(self, state: TaskState) -> frozenset[int]:
        return super().awaited(state) | (_UNFILLED if self._runs[state].source else frozenset())

    def window(self, state: TaskState, sequence: Sequence, start: int, end: int) -> Window:
        """A segment ends wherever a state is to be kept: for other tasks, for branches, or in case a draft fails."""
        promised, segments = self._runs[state].promised, []
        own = {state.prompt_length, *[sequence.length - sequence.drafted] * bool(sequence.drafted)}
        current = sequence.states[start] if start else None
        sequence.states = {place: it for place, it in sequence.states.items() if place in own}
        for place in sorted({end, *(place for place in [*own, *promised] if start < place < end)}):
            overwritten = None if current is None or current.is_kept else current
            target = promised.get(place) or overwritten or State(self._memory, place)
            target.position, target.is_kept = place, place in own or place in promised
            segments.append(Segment(place, current.floats if current else None, target.floats))
            sequence.states |= {place: target} if place in own or place == end else {}
            current = target
        return super().window(state, sequence, start, end)._replace(segments=segments)

    def record(self, state: TaskState, start: int, end: int) -> None:
        super().record(state, start, end)
        promised = self._runs[state].promised
        for checkpoint in [promised.pop(place) for place in list(promised) if place <= end]:
            checkpoint.tail = self._kv[:, self._tail_blocks(state, checkpoint)]
            if self._store:
                self._store.publish_state(checkpoint.key, checkpoint.tail, checkpoint.floats)

    def seat(self, state: TaskState) -> None:
        super().seat(state)
        for sequence in (sequence for sequence in state.sequences if not sequence.caught_up):
            sequence.states = sequence.states_up_to(sequence.computed)
            sequence.computed = max(sequence.states)

    def release(self, state: TaskState) -> frozenset[int]:
        for checkpoint in self._runs.pop(state).promised.values():
            self._abandon(checkpoint)
        return super().release(state)

    def _fork(self, state: TaskState) -> list[int]:
        return super()._fork(state) if self._has_room(1, state.task.urgent) else []

    def _has_room(self, states: int, is_urgent: bool) -> bool:
        """A task has a state at its prompt's end, and one for each sequence. Batches take no room from urgent tasks."""
        running = (state for state in self._runs if state.task.urgent or not is_urgent)
        return sum(1 + len(state.sequences) for state in running) + states <= self._capacity

    def _places(self, state: TaskState) -> dict[int, Key]:
        """Where the prompt could have a checkpoint, in ascending order. Its last token is always computed."""
        prompt = state.task.prompt
        places = {*range(self.block_size, state.prompt_length, self.block_size), *(it.end for it in prompt.spans)}
        places = {place for place in places if place < state.prompt_length and self._reuse}
        return self._producer.state_keys(prompt.cache_salt, prompt.token_ids, prompt.items, self.block_size, places)

    def _partings(self, state: TaskState, start: int, shared: int) -> list[int]:
        """Where other prompts are likely to part from this one, of which `shared` tokens are in the cache as KV."""
        picture_ends = [span.end for span in state.task.prompt.spans[-1:] if span.end > start]
        is_news = all(abs(shared - place) >= self.block_size for place in [start, *picture_ends])
        return picture_ends + [shared] * is_news

    def _take_stored(self, state: TaskState, run: _Run, stored: StoredState) -> None:
        place = run.places[stored.key]
        self._move_in(state.trunk.blocks[state.trunk.computed // self.block_size :], stored.blocks)
        state.tokens["redis_hits"], state.trunk.computed = place - state.trunk.computed, place
        source = run.source = run.promised.pop(place, None) or Checkpoint(self._memory, place, True, stored.key)
        np.concatenate(stored.pieces, out=source.floats)
        source.tail = stored.tail
        self._remember(source)
        for passed in [at for at in run.promised if at < place]:
            self._abandon(run.promised.pop(passed))

    def _tail_blocks(self, state: TaskState, checkpoint: Checkpoint) -> list[int]:
        """The task's block that the checkpoint ends in, unless it ends between two."""
        block, rest = divmod(checkpoint.position, self.block_size)
        return state.trunk.blocks[block : block + bool(rest)]

    def _remember(self, checkpoint: Checkpoint) -> None:
        self._checkpoints[checkpoint.key] = checkpoint
        self._checkpoints.move_to_end(checkpoint.key)
        while len(self._checkpoints) > self._capacity // 2:
            self._checkpoints.popitem(last=False)

    def _abandon(self, checkpoint: Checkpoint) -> None:
        checkpoint.is_abandoned = True
        if self._checkpoints.get(checkpoint.key) is checkpoint:
            del self._checkpoints[checkpoint.key]
