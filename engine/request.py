"""A task's state inside an engine."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import InitVar, dataclass, field
from typing import Any

from numpy.typing import NDArray

from ..cache.keys import Key
from ..models.layout import Pixels
from ..models.rotary import Rotary
from .samplers import Sampler
from .sequence import Sequence
from .tasks import Outcome, Span, Task, TileSource, TokenSource

ReadMedia = Callable[[str], bytes]  # from an item's digest; may block


@dataclass(frozen=True)
class DecodedItem:
    """A decoded item, tile by tile."""

    keys: list[Key]
    pixels: list[Pixels]


@dataclass(eq=False)
class ItemState:
    """One distinct item of a request."""

    span: Span
    tile_keys: list[Key] = field(default_factory=list)  # from the cache, or else from decoding
    decoded: Future[DecodedItem] | None = None  # only after a miss
    pixels: list[Pixels] = field(default_factory=list)  # once `tile_keys` are those of `decoded`


@dataclass(eq=False)
class TileSlot:
    """The positions that one tile fills."""

    start: int
    end: int
    item: ItemState
    tile: int
    embedding: NDArray[Any] | None = None  # held here, so that no eviction can come between lookup and use
    source: TileSource = "prefix_hits"

    @property
    def key(self) -> Key | None:
        return self.item.tile_keys[self.tile] if self.item.tile_keys else None


@dataclass(eq=False)
class Request:
    task: Task
    read_media: ReadMedia
    sampler: Sampler
    rotary: InitVar[Rotary]
    chunks: int = 0
    tokens: Counter[TokenSource] = field(default_factory=Counter)
    tiles: dict[Key, NDArray[Any]] = field(default_factory=dict)  # those it has met, for repeats
    block_keys: list[Key] = field(default_factory=list)
    borrowed: frozenset[int] = frozenset()  # blocks of its prefix that other requests filled, or are to
    restoring: Future[list[NDArray[Any]]] | None = None  # more of its prefix, on the way from Redis
    called_for_help: bool = False

    def __post_init__(self, rotary: Rotary) -> None:
        prompt = self.task.prompt
        self.prompt_length = len(prompt.token_ids)
        self.trunk = Sequence(list(prompt.token_ids), first_output=self.prompt_length - 1)
        self.sequences = [self.trunk]  # more only for choices
        items = {span.digest: ItemState(span) for span in prompt.spans}
        self.slots = [
            TileSlot(start, start + span.layout.tile_tokens, items[span.digest], tile)
            for span in prompt.spans
            for tile, start in enumerate(span.tile_starts)
        ]
        self.positions = rotary.positions(self.kv_tokens, ((slot.start, slot.item.span.layout) for slot in self.slots))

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

    def slots_between(self, start: int, end: int) -> list[TileSlot]:
        return [slot for slot in self.slots if slot.start < end and slot.end > start]

    def missing_slots(self, next_tokens: int) -> list[TileSlot]:
        start = self.trunk.computed
        return [slot for slot in self.slots_between(start, start + next_tokens) if slot.embedding is None]

    def drop_tiles(self) -> None:
        self.tiles.clear()
        for slot in self.slots:
            slot.embedding = slot.item.decoded = None
            slot.item.pixels = []

    def outcome(self, worker: str) -> Outcome:
        sources = (slot.source for slot in self.slots)
        tiles = tuple(tuple(next(sources) for _ in span.tile_starts) for span in self.task.prompt.spans)
        return Outcome(self.sampler.output(), worker, self.chunks, tiles, self.tokens)
