"""Finds each tile's embedding the cheapest way: from the request itself, a cache tier, or the encoder."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from ..cache.entry import Entry
from ..cache.keys import Key, Producer, item_digest
from ..cache.store import EmbeddingStore, Hit, Tier
from ..configs.errors import RequestError
from ..models.registry import Family
from ..pipeline.pictures import decode
from ..pipeline.tasks import Span, TileSource
from .encoder import Encoder
from .request import Cut, Picture, ReadMedia, Request, Slot

_SOURCES: dict[Tier, TileSource] = {"local": "local_hits", "redis": "redis_hits"}


class TileSupply:
    def __init__(
        self, family: Family, encoder: Encoder, store: EmbeddingStore, producer: Producer, wake: Callable[[], None]
    ) -> None:
        self._family, self._encoder, self._store, self._producer, self._wake = family, encoder, store, producer, wake
        self._decoding = ThreadPoolExecutor(1, "decode")  # beside inference, and one huge picture at a time
        self.encoded = 0

    def gather(self, request: Request, slots: list[Slot], may_encode: bool) -> bool:
        """Fills what it can of `slots` without waiting, and encodes one tile at most. Returns whether it did."""
        for picture in dict.fromkeys(slot.picture for slot in slots):
            self._learn_keys(request, picture)
        keyed = [(slot, slot.picture.tile_keys[slot.tile]) for slot in slots if slot.picture.tile_keys]
        missing = self._fill(request, keyed, self._store.get(key for _, key in keyed if key not in request.tiles))
        for slot, _ in missing:
            self._start_decoding(request, slot.picture)
        for slot, key in missing if may_encode else []:
            if (
                slot.picture.cut
                and slot.picture.cut.done()
                and (cut := slot.picture.cut.result()).keys[slot.tile] == key
            ):
                entry = Entry(self._encoder.encode(cut.pixels[slot.tile]), cause=request.task.id)
                self.encoded += 1
                self._store.put(key, entry)
                self._fill(request, missing, {key: Hit(entry, "local")})
                return True
        return False

    def _fill(self, request: Request, keyed: list[tuple[Slot, Key]], hits: dict[Key, Hit]) -> list[tuple[Slot, Key]]:
        """Returns those still missing."""
        for slot, key in keyed:
            if key in request.tiles:
                slot.embedding, slot.source = request.tiles[key], "local_hits"
            elif hit := hits.get(key):
                slot.embedding = request.tiles[key] = hit.entry.tensor
                slot.source = "encoded" if hit.entry.cause == request.task.id else _SOURCES[hit.tier]
        return [(slot, key) for slot, key in keyed if slot.embedding is None]

    def _learn_keys(self, request: Request, picture: Picture) -> None:
        item_key = self._producer.item_key(request.task.prompt.cache_salt, picture.span.digest)
        if picture.cut and picture.cut.done():
            # The pixels have the last word: another build of a decoder may have listed other tiles.
            if picture.tile_keys != (keys := picture.cut.result().keys):
                picture.tile_keys = keys
                self._store.put_tile_keys(item_key, keys)
        elif picture.tile_keys is None and picture.cut is None:
            picture.tile_keys = self._store.get_tile_keys(item_key)
            if picture.tile_keys is None:
                self._start_decoding(request, picture)

    def _start_decoding(self, request: Request, picture: Picture) -> None:
        if picture.cut is None:
            picture.cut = self._decoding.submit(
                self._cut, picture.span, request.task.prompt.cache_salt, request.read_media
            )
            picture.cut.add_done_callback(lambda _: self._wake())

    def _cut(self, span: Span, salt: str, read_media: ReadMedia) -> Cut:
        data = read_media(span.digest)
        if item_digest(data, asdict(span.tiling)) != span.digest:
            raise RequestError(f"the bytes of {span.name} are not those that were hashed", 500, "internal_error")
        picture = decode(data, span.name)
        if (grid := self._family.grid(picture.size, span.tiling)) != span.grid:
            raise RequestError(
                f"the header of {span.name} gives {span.grid}, but its pixels {grid}", code="media_error"
            )
        pixels = self._family.cut(picture, span.tiling)
        return Cut([self._producer.tile_key(salt, tile) for tile in pixels], pixels)
