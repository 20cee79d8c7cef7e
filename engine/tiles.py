"""Finds each tile's embedding the cheapest way: from the request itself, a cache tier, or the encoder."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal
from weakref import WeakValueDictionary

from ..cache.disk import DiskTier
from ..cache.entry import Entry
from ..cache.keys import Key, Producer, item_digest
from ..cache.memory import MemoryTier
from ..cache.redis_tier import RedisTier
from ..cache.store import EmbeddingStore, Hit, Tier
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..media.items import open_item
from ..models.family import Family
from ..models.registry import Model
from .devices import Devices
from .encoder import Encoder
from .request import DecodedItem, ItemState, ReadMedia, Request, TileSlot
from .tasks import Span, TileSource

# "claimed": other workers are encoding all that is missing. "pending": it waits for pixels, or for its turn.
Gathered = Literal["complete", "encoded", "claimed", "pending"]

_SOURCES: dict[Tier, TileSource] = {"local": "local_hits", "redis": "redis_hits", "disk": "disk_hits"}


def open_store(model: Model, devices: Devices, settings: Settings, redis: RedisTier) -> tuple[EmbeddingStore, Producer]:
    """The tiers that the settings name, and the maker of this model's keys on these devices."""
    redis.probe_soon()  # so that no request has to find out that it is down
    producer = Producer.of(model.id.vision_digest, model.id.language_digest, *devices.precisions)
    disk = DiskTier(settings.cache_dir, settings.disk_cache_bytes) if settings.cache_dir else None
    store = EmbeddingStore(MemoryTier(settings.memory_cache_bytes), redis, disk)
    store.label(producer, model.id.name, devices.precisions)
    return store, producer


class TileSupply:
    def __init__(
        self, family: Family, encoder: Encoder, store: EmbeddingStore, producer: Producer, wake: Callable[[], None]
    ) -> None:
        self._family, self._encoder, self._store, self._producer, self._wake = family, encoder, store, producer, wake
        self._decoding = ThreadPoolExecutor(1, "decode")  # beside inference, and one huge picture at a time
        self._in_use: WeakValueDictionary[tuple[Key, str], Future[DecodedItem]] = WeakValueDictionary()
        self.encoded = self.decoded = 0  # tiles, and items
        self.decoding_began_s: float | None = None

    def gather(self, request: Request, slots: list[TileSlot], may_encode: bool) -> Gathered:
        """Fills what it can of `slots` without waiting, and encodes one tile at most."""
        for item in dict.fromkeys(slot.item for slot in slots):
            self._learn_keys(request, item)
        self._fill(
            request, slots, self._store.get(slot.key for slot in slots if slot.key and slot.key not in request.tiles)
        )
        missing = [slot for slot in slots if slot.embedding is None]
        for slot in missing:
            self._start_decoding(request, slot.item)
        for slot in missing if may_encode else []:
            if slot.item.pixels and (hits := self._encode(request, slot)):
                self._fill(request, missing, hits)
                return "encoded"
        if not missing:
            return "complete"
        return "claimed" if may_encode and all(slot.item.pixels for slot in missing) else "pending"

    def _encode(self, request: Request, slot: TileSlot) -> dict[Key, Hit]:
        """Nothing, if another worker is at it."""
        assert slot.key
        with self._store.claim(slot.key) as won:
            if not won:
                return {}
            if hits := self._store.get([slot.key]):  # the last holder finished between our lookup and our claim
                return hits
            entry = Entry(self._encoder.encode(slot.item.pixels[slot.tile]), cause=request.task.id)
            self.encoded += 1
            self._store.put(slot.key, entry)
            return {slot.key: Hit(entry, "local")}

    def _fill(self, request: Request, slots: list[TileSlot], hits: dict[Key, Hit]) -> None:
        for slot in slots:
            if slot.key in request.tiles:
                slot.embedding, slot.source = request.tiles[slot.key], "local_hits"
            elif slot.key and (hit := hits.get(slot.key)):
                slot.embedding = request.tiles[slot.key] = hit.entry.tensor
                slot.source = "encoded" if hit.entry.cause == request.task.id else _SOURCES[hit.tier]

    def _learn_keys(self, request: Request, item: ItemState) -> None:
        if item.decoded is None and not item.tile_keys:
            item.tile_keys = self._store.get_tile_keys(self._item_key(request, item))
        elif item.decoded and item.decoded.done() and not item.pixels:
            decoded = item.decoded.result()
            # The pixels have the last word: another build of a decoder may have listed other tiles.
            item.tile_keys, item.pixels = decoded.keys, decoded.pixels
            self._store.put_tile_keys(self._item_key(request, item), decoded.keys)

    def _start_decoding(self, request: Request, item: ItemState) -> None:
        if item.decoded is None:
            identity = self._item_key(request, item), item.span.name  # an error would name the file
            item.decoded = self._in_use.get(identity) or self._decoding.submit(
                self._timed_decode, item.span, request.task.prompt.cache_salt, request.read_media
            )
            self._in_use[identity] = item.decoded
            item.decoded.add_done_callback(lambda _: self._wake())

    def _item_key(self, request: Request, item: ItemState) -> Key:
        return self._producer.item_key(request.task.prompt.cache_salt, item.span.digest)

    def _timed_decode(self, span: Span, salt: str, read_media: ReadMedia) -> DecodedItem:
        self.decoding_began_s = time.monotonic()
        self.decoded += 1
        try:
            return self._decode(span, salt, read_media)
        finally:
            self.decoding_began_s = None

    def _decode(self, span: Span, salt: str, read_media: ReadMedia) -> DecodedItem:
        data = read_media(span.digest)
        if item_digest(data, span.tiling.options) != span.digest:
            raise RequestError(f"the bytes of {span.name} are not those that were hashed", 500, "internal_error")
        item = open_item(data, span.name, span.tiling)
        if self._family.layout(item, span.tiling) != span.layout:
            raise RequestError(f"the driver and a worker read different headers in {span.name}", code="media_error")
        pixels = list(self._family.tiles(item, span.tiling))
        return DecodedItem([self._producer.tile_key(salt, tile) for tile in pixels], pixels)
