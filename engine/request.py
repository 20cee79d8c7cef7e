"""A task's state inside an engine."""

from collections import Counter
from concurrent.futures import Future
from dataclasses import InitVar, dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..cache.keys import Key
from ..models.rotary import Rotary
from .items import PromptTiles, ReadMedia, TileSlot
from .samplers import Sampler
from .sequence import Sequence
from .tasks import Outcome, Task, TokenSource


@dataclass(eq=False)
class Request:
    task: Task
    read_media: InitVar[ReadMedia]
    sampler: Sampler
    rotary: InitVar[Rotary]
    chunks: int = 0
    tokens: Counter[TokenSource] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)  # for its outcome, once it is prefilled
    block_keys: list[Key] = field(default_factory=list)
    borrowed: frozenset[int] = frozenset()  # blocks of its prefix that other requests filled, or are to
    restoring: Future[list[NDArray[Any]]] | None = None  # more of its prefix, on the way from Redis
    called_for_help: bool = False

    def __post_init__(self, read_media: ReadMedia, rotary: Rotary) -> None:
        prompt = self.task.prompt
        self.prompt_length = len(prompt.token_ids)
        self.trunk = Sequence(list(prompt.token_ids), first_output=self.prompt_length - 1)
        self.sequences = [self.trunk]  # more only for choices and for several answers
        self.tiles = PromptTiles(self.task.id, prompt, read_media)
        layouts = ((slot.start, slot.item.span.layout) for slot in self.tiles.slots)
        self.positions = rotary.positions(self.kv_tokens, layouts)

    @property
    def kv_tokens(self) -> int:
        """The most that it can need. An answer's last token is never fed back."""
        return self.prompt_length + max(self.task.extra_tokens - 1, 0)

    @property
    def prefilled(self) -> bool:
        return self.trunk.computed >= self.prompt_length

    @property
    def done(self) -> bool:
        return all(sequence.caught_up for sequence in self.sequences)

    def missing_slots(self, next_tokens: int) -> list[TileSlot]:
        start = self.trunk.computed
        return [slot for slot in self.tiles.between(start, start + next_tokens) if slot.embedding is None]

    def outcome(self, worker: str) -> Outcome:
        return Outcome(self.sampler.output(), worker, self.chunks, self.tiles.sources, self.tokens, self.counts)
