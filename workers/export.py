"""Files' embeddings for other programs: from the caches where they are there, and else encoded in this process."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..cache.disk import DiskTier
from ..cache.entry import Entry
from ..cache.keys import Producer, item_digest
from ..cache.memory import MemoryTier
from ..cache.redis_link import Link, check_url
from ..cache.redis_tier import RedisTier
from ..cache.store import EmbeddingStore
from ..configs.errors import SetupError
from ..configs.settings import Settings
from ..engine.encoder import Encoder
from ..media.items import open_item
from ..models.layout import Kind, Tiling
from ..models.registry import load_model
from .cluster.placement import device_fault, place, resolve_precisions
from .local import this_machine

_NO_SALT = ""


class Exporter:
    def __init__(self, settings: Settings) -> None:
        if settings.redis:
            check_url(settings.redis)
        self._model, self._detail, here = load_model(settings.model, settings.weights), settings.detail, this_machine()
        precisions = resolve_precisions([here], settings)
        if fault := device_fault(here, settings, precisions):
            raise SetupError(fault)
        self._devices = place([here], settings, 1, precisions)[0].devices
        self._producer = Producer.of(
            self._model.id.vision_digest, self._model.id.language_digest, *self._devices.precisions
        )
        redis = RedisTier(Link(settings.redis).send if settings.redis else lambda commands: [None] * len(commands))
        disk = DiskTier(settings.cache_dir, settings.disk_cache_bytes) if settings.cache_dir else None
        self._store = EmbeddingStore(MemoryTier(settings.memory_cache_bytes), redis, disk)
        self._store.label(self._producer, self._model.id.name, self._devices.precisions)
        self.kinds = tuple(self._model.family.placeholders)
        self.metadata = {
            "model": self._model.id.name,
            "precision": self._devices.encoder.precision,
            "detail": self._detail,
        }
        self.tiles = self.tiles_encoded = 0

    def tensors(self, name: str, kind: Kind, data: bytes) -> dict[str, NDArray[np.float32]]:
        """[tokens, hidden] in the prompt's order, and Qwen3-VL's [layers, tokens, hidden] for its first layers."""
        embeddings = self._embeddings(name, kind, data)
        inputs, *deep = np.split(embeddings, 1 + self._model.family.decoder.deep_features, axis=1)
        return {name: np.ascontiguousarray(inputs)} | ({f"{name}:deepstack": np.stack(deep)} if deep else {})

    def _embeddings(self, name: str, kind: Kind, data: bytes) -> NDArray[np.float32]:
        family, keys, found = self._model.family, [], []
        tiling = family.tiling(kind, Tiling(), self._detail == "low")
        for pixels in family.tiles(open_item(data, name, tiling), tiling):
            keys.append(key := self._producer.tile_key(_NO_SALT, pixels))
            if hit := self._store.get([key]).get(key):
                found.append(hit.entry.tensor)
            else:
                found.append(self._encoder.encode(pixels))
                self._store.put(key, Entry(found[-1]))
                self.tiles_encoded += 1
        self.tiles += len(keys)
        self._store.put_tile_keys(self._producer.item_key(_NO_SALT, item_digest(data, tiling.options)), keys)
        return np.concatenate(found).astype(np.float32)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._model, self._devices.encoder)
