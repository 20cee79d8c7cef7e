"""A prompt's items inside an engine, and the slots that their tiles fill."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from ..cache.schema.keys import Key
from ..models.layout import Pixels
from .misses import Miss
from .tasks import Prompt, Span, TileSource

ReadMedia = Callable[[str], bytes]  # from an item's digest; may block


class Stage(Enum):
    """An item goes through these in order. One whose tiles are all cached skips the two about decoding."""

    NEW = auto()
    LOOKED_UP = auto()  # it has the tile keys that the cache lists for it, if the cache knows it
    DECODING = auto()  # a tile was missing, so its pixels are on their way
    DECODED = auto()  # it has pixels, and their keys
    RELEASED = auto()  # its prompt is prefilled


@dataclass(frozen=True)
class DecodedItem:
    """An item's tiles, in order."""

    keys: list[Key]
    pixels: list[Pixels]


@dataclass(eq=False)
class ItemState:
    """One distinct item of a prompt."""

    span: Span
    stage: Stage = Stage.NEW
    tile_keys: list[Key] = field(default_factory=list)
    lent: dict[Key, list[Key]] | None = None  # once a tile was missing: the lenders' tile keys, by their item keys
    decoding: Future[DecodedItem] | None = None  # while it is DECODING or DECODED
    miss: Miss | None = None  # once this engine has had to encode a tile of it

    @property
    def decoded(self) -> DecodedItem:
        assert self.decoding
        return self.decoding.result()


@dataclass(eq=False)
class TileSlot:
    """The positions that one tile fills."""

    start: int
    end: int
    item: ItemState
    tile: int
    embedding: NDArray[Any] | None = None  # held here, so that no eviction can come between lookup and use
    source: TileSource = "prefix_hits"
    miss: str = ""  # as its entry has them
    marks: str = ""
    lent_key: Key | None = None  # if it holds a lender's tile, in the lender's dtype

    @property
    def key(self) -> Key | None:
        return self.lent_key or (self.item.tile_keys[self.tile] if self.item.tile_keys else None)


class PromptTiles:
    """The tiles that one prompt needs. Those encoded for it are credited to `task_id`, on whichever worker."""

    def __init__(self, task_id: str, prompt: Prompt, read_media: ReadMedia) -> None:
        self.task_id, self.prompt, self.cache_salt, self.read_media = task_id, prompt, prompt.cache_salt, read_media
        self.met: dict[Key, NDArray[Any]] = {}  # for a tile that the prompt repeats
        items = {span.digest: ItemState(span) for span in prompt.spans}
        self.slots = [
            TileSlot(start, start + span.layout.tile_tokens, items[span.digest], tile)
            for span in prompt.spans
            for tile, start in enumerate(span.tile_starts)
        ]

    @property
    def missing(self) -> list[TileSlot]:
        return [slot for slot in self.slots if slot.embedding is None]

    @property
    def encoded(self) -> int:
        return sum(slot.source == "encoded" for slot in self.slots)

    @property
    def sources(self) -> tuple[tuple[TileSource, ...], ...]:
        """Where each tile of each span came from."""
        sources = (slot.source for slot in self.slots)
        return tuple(tuple(next(sources) for _ in span.tile_starts) for span in self.prompt.spans)

    def between(self, start: int, end: int) -> list[TileSlot]:
        return [slot for slot in self.slots if slot.start < end and slot.end > start]

    def release(self) -> None:
        """Lets go of embeddings and pixels, and keeps where each tile came from."""
        self.met.clear()
        for slot in self.slots:
            slot.embedding = slot.item.decoding = None
            slot.item.stage = Stage.RELEASED
