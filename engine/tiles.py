"""Finds each tile's embedding the cheapest way: from the request itself, a cache tier, or the encoder."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal
from weakref import WeakValueDictionary

from ..cache.disk import DiskTier
from ..cache.record import Record, RecordTiers
from ..cache.redis_tier import RedisTier
from ..cache.schema.description import ENCODER_TENSORS, Description, encoder_traits
from ..cache.schema.entry import Entry
from ..cache.schema.keys import Key, Producer, price_key
from ..cache.store import EmbeddingStore, Hit, MemoryTier, Tier
from ..configs.borrowing import borrowable_encoders
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..media.items import digest_of, open_item
from ..models.layout import Tiling
from ..models.registry import EmbeddingModel, Model
from .devices import DTYPES, Devices
from .encoder import Encoder
from .items import DecodedItem, ItemState, PromptTiles, ReadMedia, Stage, TileSlot
from .leads import marks_of
from .misses import Miss, MissExplainer
from .prices import Price
from .tasks import Prompt, Span, TileSource

# "claimed": other workers are encoding all that is missing. "pending": it waits for pixels, or for its turn.
Gathered = Literal["complete", "encoded", "claimed", "pending"]

CLAIM_POLL_S = 0.01  # nobody tells us when another worker publishes a tile
_ENTRY_OVERHEAD_BYTES = 1024  # about what a tile's header, its key and a tier's bookkeeping take
_SOURCES: dict[Tier, TileSource] = {"local": "local_hits", "redis": "redis_hits", "disk": "disk_hits"}


class TileSupply:
    """`wake` is called, from another thread, when an item's pixels have come."""

    def __init__(
        self,
        model: Model | EmbeddingModel,
        devices: Devices,
        settings: Settings,
        redis: RedisTier,
        wake: Callable[[], None],
    ) -> None:
        self._family, self.encoder, self._wake = model.family, Encoder(model, devices.encoder), wake
        lent, self.dtype = borrowable_encoders(settings, devices.precisions), DTYPES[devices.encoder.precision]
        self.producer = Producer.of(model.id.vision_digest, model.id.language_digest, *devices.precisions, *lent)
        redis.probe_soon()  # so that no request has to find out that it is down
        disk = DiskTier(settings.cache_dir, settings.disk_cache_bytes) if settings.cache_dir else None
        self.store = EmbeddingStore(MemoryTier(settings.memory_cache_bytes), redis, disk, settings.redis_lifetime_s)
        self.store.label(self.producer, model.id.name, devices.precisions)
        self.record_tiers, precision = RecordTiers(redis, disk), devices.encoder.precision
        # A vector is too cheap to be worth a row of the record, and would distort the price of a decoder's tiles.
        self._misses: MissExplainer | None = None
        self._price: Price | None = None
        if isinstance(model, Model):
            self._misses = MissExplainer(model, self.producer, precision, settings, Record(self.record_tiers), redis)
            self._price = Price("encoding", price_key(self.producer.encoder, devices.encoder.name), self.record_tiers)
        if isinstance(model, Model) and redis.exists:
            tiling = model.family.tiling("image", Tiling(), settings.detail)
            encoder_digest = model.weights.digest(ENCODER_TENSORS, None)
            traits = encoder_traits(model.checkpoint, model.weights.format, encoder_digest, tiling.options, precision)
            self.store.publish(Description(model.id.name, self.producer.encoder, traits))
        self._decoding = ThreadPoolExecutor(1, "decode")  # beside inference, and one huge picture at a time
        self._in_use: WeakValueDictionary[tuple[Key, str], Future[DecodedItem]] = WeakValueDictionary()
        self.encoded = self.decoded = 0  # tiles, and items
        self.decoding_began_s: float | None = None
        self._redis, self._disk = redis, disk

    def gather(self, tiles: PromptTiles, slots: list[TileSlot], may_encode: bool) -> Gathered:
        """Fills what it can of `slots` without waiting, and encodes one tile at most."""
        for item in dict.fromkeys(slot.item for slot in slots):
            self._advance(tiles, item)
        self._fill(tiles, slots, self.store.get(slot.key for slot in slots if slot.key and slot.key not in tiles.met))
        for item in dict.fromkeys(slot.item for slot in slots if slot.embedding is None):
            self._borrow(tiles, item, slots)
        if not (missing := [slot for slot in slots if slot.embedding is None]):
            return "complete"
        for slot in missing:
            if slot.item.stage is Stage.LOOKED_UP:
                self._start_decoding(tiles, slot.item)
        encodable = [slot for slot in missing if may_encode and slot.item.stage is Stage.DECODED]
        for slot in encodable:
            if hits := self._encode(tiles, slot):
                self._fill(tiles, missing, hits)
                return "encoded"
        return "claimed" if encodable == missing else "pending"

    def keep(self, tiles: PromptTiles) -> None:
        """Makes sure that Redis and the disk hold a prompt's tiles, of which this worker may have the only copy."""
        entries: dict[Key, Entry] = {}
        for slot in tiles.slots:
            assert slot.key and slot.embedding is not None
            entries[slot.key] = Entry(slot.embedding, miss=slot.miss, marks=slot.marks)
        for item in dict.fromkeys(slot.item for slot in tiles.slots):
            listings = {self._item_key(tiles, item): item.tile_keys} | (item.lent or {})
            entries |= {key: Entry.of_text(" ".join(keys)) for key, keys in listings.items() if keys}
        if not (lacking := self._lacking(list(entries))):
            return
        for key in lacking:
            self.store.put(key, entries[key])
        if lacking := self._lacking(list(entries)):
            fault = f"{' and '.join(sorted(set(lacking.values())))} did not keep the tiles of"
            message = f"{fault} {tiles.prompt.spans[0].name}. Check that it can be reached and has room"
            raise RequestError(message, 503, "cache_unavailable")

    def release(self, tiles: PromptTiles) -> Counter[str]:
        """Lets go of a prompt's tiles once it has had them all. Returns why they missed and what hits saved."""
        counts, stored_bytes, saved_tokens = Counter[str](), Counter[ItemState](), 0
        for slot in tiles.slots:
            if slot.source == "encoded" and slot.embedding is not None:
                counts.update(Miss.parse(slot.miss).counts())
                stored_bytes[slot.item] += slot.embedding.nbytes + _ENTRY_OVERHEAD_BYTES
            else:
                saved_tokens += slot.end - slot.start
                counts["other_precisions.tiles"] += bool(slot.lent_key)
        tiles.release()
        if not (self._misses and self._price):
            return counts
        for item, size_bytes in stored_bytes.items():
            self._misses.note_stored(tiles.cache_salt, item.span, size_bytes)
        return counts + self._price.counts(sum(slot.end - slot.start for slot in tiles.slots), saved_tokens)

    def _lacking(self, keys: list[Key]) -> dict[Key, str]:
        """The keys that some tier has no sound entry for, each with that tier's name."""
        lacking = {key: "the cache folder" for key in keys if self._disk and not self._disk.get(key)}
        found = self._redis.get(keys)
        return lacking | {key: "Redis" for key in keys if self._redis.exists and key not in found}

    def _advance(self, tiles: PromptTiles, item: ItemState) -> None:
        """Takes the steps that need no decision. Only a missing tile starts a decoding."""
        if item.stage is Stage.NEW:
            item.tile_keys, item.stage = self.store.get_tile_keys(self._item_key(tiles, item)), Stage.LOOKED_UP
        elif item.stage is Stage.DECODING and item.decoding and item.decoding.done():
            # The pixels have the last word: another build of a decoder may have listed other tiles.
            item.tile_keys, item.stage = item.decoded.keys, Stage.DECODED
            self.store.put_tile_keys(self._item_key(tiles, item), item.tile_keys)

    def _borrow(self, tiles: PromptTiles, item: ItemState, slots: list[TileSlot]) -> None:
        """Fills the item's empty slots with the tiles that other precisions have stored of it."""
        if item.lent is None:
            item_keys = self.producer.lent_item_keys(tiles.cache_salt, item.span.digest)
            listings = self.store.get(item_keys)
            item.lent = {key: listings[key].entry.text.split() for key in item_keys if key in listings}
        for keys in item.lent.values():
            empty = [slot for slot in slots if slot.item is item and slot.embedding is None]
            hits = self.store.get(keys[slot.tile] for slot in empty)
            for slot in empty:
                slot.lent_key = keys[slot.tile] if keys[slot.tile] in hits else None
            self._fill(tiles, empty, hits)

    def _start_decoding(self, tiles: PromptTiles, item: ItemState) -> None:
        identity = self._item_key(tiles, item), item.span.name  # an error would name the file
        decoding = self._in_use.get(identity) or self._decoding.submit(
            self._timed_decode, item.span, tiles.cache_salt, tiles.read_media
        )
        self._in_use[identity], item.decoding, item.stage = decoding, decoding, Stage.DECODING
        decoding.add_done_callback(lambda _: self._wake())

    def _encode(self, tiles: PromptTiles, slot: TileSlot) -> dict[Key, Hit]:
        """Encodes and stores a slot's tile. Returns nothing if another worker has claimed it."""
        assert slot.key
        with self.store.claim(slot.key) as won:
            if not won:
                return {}
            if hits := self.store.get([slot.key]):  # the last holder finished between our lookup and our claim
                return hits
            item = slot.item
            if not item.miss:
                item.miss = self._misses.explain(tiles.cache_salt, item.span) if self._misses else Miss("unknown")
            embedding = self.encoder.encode(item.decoded.pixels[slot.tile])
            if self._price:
                self._price.observe(len(embedding), self.encoder.last_tile_s)
            entry = Entry(embedding, tiles.task_id, item.miss.text, self._marks(tiles.prompt, slot))
            self.encoded += 1
            self.store.put(slot.key, entry)
            return {slot.key: Hit(entry, "local")}

    def _marks(self, prompt: Prompt, slot: TileSlot) -> str:
        """The marks that `Leads` reads. An item's last tile has them, unless it is for no prompt and leaves no KV."""
        if slot.end != slot.item.span.end or not prompt.token_ids:
            return ""
        return "".join(marks_of(self.producer, prompt)[prompt.spans.index(slot.item.span)])

    def _fill(self, tiles: PromptTiles, slots: list[TileSlot], hits: dict[Key, Hit]) -> None:
        for slot in slots:
            if slot.key in tiles.met:
                slot.embedding, slot.source = tiles.met[slot.key], "local_hits"
            elif slot.key and (hit := hits.get(slot.key)):
                slot.embedding = tiles.met[slot.key] = hit.entry.tensor
                slot.source = "encoded" if hit.entry.cause == tiles.task_id else _SOURCES[hit.tier]
                slot.miss, slot.marks = hit.entry.miss, hit.entry.marks

    def _item_key(self, tiles: PromptTiles, item: ItemState) -> Key:
        return self.producer.item_key(tiles.cache_salt, item.span.digest)

    def _timed_decode(self, span: Span, salt: str, read_media: ReadMedia) -> DecodedItem:
        self.decoding_began_s = time.monotonic()
        self.decoded += 1
        try:
            return self._decode(span, salt, read_media)
        finally:
            self.decoding_began_s = None

    def _decode(self, span: Span, salt: str, read_media: ReadMedia) -> DecodedItem:
        data = read_media(span.digest)
        if digest_of(data, span.tiling.options) != span.digest:
            raise RequestError(f"the bytes of {span.name} are not those that were hashed", 500, "internal_error")
        item = open_item(data, span.name, span.tiling)
        if self._family.layout(item, span.tiling) != span.layout:
            raise RequestError(f"the driver and a worker read different headers in {span.name}", code="media_error")
        pixels = list(self._family.tiles(item, span.tiling))
        return DecodedItem([self.producer.tile_key(salt, tile) for tile in pixels], pixels)
