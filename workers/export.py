"""Files' embeddings for other programs: from the caches where they are there, and else encoded in this process."""

import threading

import numpy as np
from numpy.typing import NDArray

from ..configs.settings import Settings
from ..engine.items import PromptTiles
from ..engine.tasks import Prompt, Span
from ..engine.tiles import CLAIM_POLL_S, TileSupply
from ..media.content import content_of, digest_of
from ..media.items import open_item
from ..models.layout import Kind, Tiling
from ..models.registry import load_model
from ..pipeline.responses import new_id
from .local import place_here
from .redis_access import RedisAccess


class Exporter:
    def __init__(self, settings: Settings) -> None:
        redis = RedisAccess.checked(settings.redis)
        self._model, self._detail = load_model(settings.model, settings.weights, settings.revision), settings.detail
        devices, self._wake = place_here(settings).devices, threading.Event()
        self._supply = TileSupply(self._model, devices, settings, redis.tier, self._wake.set)
        self.kinds = tuple(self._model.family.placeholders)
        self.metadata = {"model": self._model.id.name, "precision": devices.encoder.precision, "detail": self._detail}
        self.tiles = 0

    @property
    def tiles_encoded(self) -> int:
        return self._supply.encoded

    def tensors(self, name: str, kind: Kind, data: bytes) -> dict[str, NDArray[np.float32]]:
        """[tokens, hidden] in the prompt's order, and Qwen3-VL's [layers, tokens, hidden] for its first layers."""
        embeddings = self._embeddings(name, kind, data)
        inputs, *deep = np.split(embeddings, 1 + self._model.family.decoder.deep_features, axis=1)
        return {name: np.ascontiguousarray(inputs)} | ({f"{name}:deepstack": np.stack(deep)} if deep else {})

    def _embeddings(self, name: str, kind: Kind, data: bytes) -> NDArray[np.float32]:
        tiles = PromptTiles(new_id(), Prompt([], (self._span(name, kind, data),)), lambda _: data)
        while missing := [slot for slot in tiles.slots if slot.embedding is None]:
            if self._supply.gather(tiles, missing, may_encode=True) in ("pending", "claimed"):
                self._wake.wait(CLAIM_POLL_S)
                self._wake.clear()
        self.tiles += len(tiles.slots)
        embeddings = np.concatenate([slot.embedding for slot in tiles.slots]).astype(np.float32)
        self._supply.release(tiles)
        return embeddings

    def _span(self, name: str, kind: Kind, data: bytes) -> Span:
        """As if the item's tiles were a whole prompt."""
        tiling = self._model.family.tiling(kind, Tiling(), self._detail)
        layout = self._model.family.layout(open_item(data, name, tiling), tiling)
        starts = tuple(tile * layout.tile_tokens for tile in range(layout.tiles))
        return Span(digest_of(data, tiling.options), name, tiling, layout, starts, checksum=content_of(data).checksum)
