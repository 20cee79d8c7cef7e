"""A task's state inside an engine."""

from collections import Counter, deque
from concurrent.futures import Future
from dataclasses import InitVar, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..cache.schema.keys import Key
from ..models.rotary import Positions, Rotary
from .items import PromptTiles, ReadMedia, TileSlot
from .samplers import Sampler
from .sequence import Sequence
from .tasks import Outcome, Task, TileSource, TokenSource


class Prefill(NamedTuple):
    """How a prompt was first prefilled, in the terms of `Outcome`. A repeat after preemption does not count."""

    chunks: int
    tiles: tuple[tuple[TileSource, ...], ...]
    tokens: Counter[TokenSource]
    counts: Counter[str]


@dataclass(eq=False)
class TaskState:
    task: Task
    read_media: ReadMedia
    sampler: Sampler
    rotary: InitVar[Rotary]
    chunks: int = 0
    tokens: Counter[TokenSource] = field(default_factory=Counter)
    first_prefill: Prefill | None = None
    block_keys: list[Key] = field(default_factory=list)
    borrowed: frozenset[int] = frozenset()  # blocks of its prefix that other tasks filled, or are to
    restoring: Future[Any] | None = None  # more of its prefix, on the way from Redis
    called_for_help: bool = False
    parked: deque[Sequence] = field(default_factory=deque)  # sequences that wait for blocks of their own

    def __post_init__(self, rotary: Rotary) -> None:
        prompt = self.task.prompt
        self.prompt_length = len(prompt.token_ids)
        # The sequences that have blocks. There are several only for choices and for several answers.
        self.sequences = [Sequence(prompt.token_ids, [], first_output=self.prompt_length - 1)]
        self.tiles = PromptTiles(self.task.id, prompt, self.read_media)
        layouts = ((slot.start, slot.item.span.layout) for slot in self.tiles.slots)
        self._positions = rotary.positions(self.prompt_length + 1, layouts)

    @property
    def trunk(self) -> Sequence:
        """The sequence that computes the prompt's KV, if that is still to do."""
        return self.sequences[0]

    @property
    def prefilled(self) -> bool:
        return self.trunk.computed >= self.prompt_length

    @property
    def done(self) -> bool:
        return not self.parked and all(sequence.caught_up for sequence in self.sequences)

    def positions(self, start: int, end: int) -> Positions:
        """Past the prompt there is only text, so every axis counts on by one."""
        places = np.arange(start, end, dtype=np.int32)
        known = np.minimum(places, self.prompt_length)
        positions: Positions = self._positions[known] + (places - known)[:, None]
        return positions

    def missing_slots(self, next_tokens: int) -> list[TileSlot]:
        start = self.trunk.computed
        return [slot for slot in self.tiles.between(start, start + next_tokens) if slot.embedding is None]

    def start_over(self) -> None:
        """Resets a task that has lost its KV. It keeps its tokens, and will compute their KV again."""
        if self.prefilled:  # It has let go of its tiles.
            self.tiles = PromptTiles(self.task.id, self.task.prompt, self.read_media)
        self.parked.extendleft(reversed(self.sequences[1:]))
        del self.sequences[1:]
        self.trunk.computed = 0

    def outcome(self, worker: str) -> Outcome:
        assert self.first_prefill
        return Outcome(self.sampler.output(), worker, *self.first_prefill)
