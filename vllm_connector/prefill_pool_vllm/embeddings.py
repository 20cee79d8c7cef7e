"""Whole items' embeddings from the pool's Redis, of those producers only that are vLLM's own encoder."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from .redis_reader import FAULTS, RedisReader
from .schema.description import Description, Traits
from .schema.entry import Entry
from .schema.keys import LATEST_DESCRIPTION, Key, Producer, description_key

log = logging.getLogger("vllm.prefill_pool")  # vLLM shows only the loggers under its own

Embedding = NDArray[np.float32]  # [tokens, width]: an item's tiles, one after another

PATIENCE_S = 1.0  # for one item, during which vLLM's scheduler stands still
REST_S = 10.0  # without lookups, after one that took longer
PROBE_INTERVAL_S = 1.0  # while Redis is down
SEARCH_INTERVAL_S = 5.0  # for the producers that have not been found yet


class Embeddings:
    """Raises a `ValueError` if Redis knows of a pool, but of none that fits."""

    def __init__(self, redis: RedisReader, acceptable: Sequence[Traits]) -> None:
        self._redis = redis
        self._acceptable = {description_key(traits): traits for traits in acceptable}
        self._producers: dict[str, Producer] = {}  # by their descriptions' keys, and kept when those are evicted
        self._thread = ThreadPoolExecutor(1, "prefill-pool")
        self._fetching: Future[Embedding | None] | None = None
        self._rest_until_s = self._next_probe_s = self._next_search_s = 0.0
        self._misfit, self._is_up = "", False
        self._search()
        if self._misfit:
            raise ValueError(self._misfit)
        if not self._producers:
            state = "holds no pool's embeddings yet" if self._is_up else "is down"
            log.warning("prefill-pool: Redis %s, so vLLM encodes by itself for now", state)

    def get(self, salt: str, item_digest: str, tokens: int) -> Embedding | None:
        """None unless every tile is there and sound, and they have `tokens` rows in all."""
        if time.monotonic() < self._rest_until_s or (self._fetching and not self._fetching.done()):
            return None
        if not self._is_up:  # Nobody waits for this, so a lost Redis holds the scheduler up only once.
            if time.monotonic() >= self._next_probe_s:
                self._fetching = self._thread.submit(self._search)
            return None
        self._fetching = self._thread.submit(self._fetch, salt, item_digest, tokens)
        try:
            return self._fetching.result(PATIENCE_S)
        except Exception as error:  # Whatever escaped from here would end vLLM's engine.
            log.warning("prefill-pool: a lookup ended in %r, so vLLM encodes by itself for %.0f s", error, REST_S)
            self._rest_until_s = time.monotonic() + REST_S
            return None

    def _fetch(self, salt: str, item_digest: str, tokens: int) -> Embedding | None:
        if len(self._producers) < len(self._acceptable) and time.monotonic() >= self._next_search_s:
            self._search()
        item_keys = [
            self._producers[key].item_key(salt, item_digest) for key in self._acceptable if key in self._producers
        ]
        for item in self._read(item_keys).values() if self._is_up else ():
            tile_keys = item.text.split()
            tiles = self._read(list(dict.fromkeys(tile_keys)))
            if tiles.keys() == set(tile_keys) and sum(len(tiles[key].tensor) for key in tile_keys) == tokens:
                return np.concatenate([tiles[key].tensor.astype(np.float32) for key in tile_keys])
        return None

    def _search(self) -> None:
        self._next_search_s = time.monotonic() + SEARCH_INTERVAL_S
        entries = self._read([*self._acceptable, LATEST_DESCRIPTION])
        descriptions = list(filter(None, map(Description.read, entries.values())))
        for key, traits in self._acceptable.items():
            for description in descriptions:
                if key not in self._producers and not description.differences(traits):
                    self._producers[key] = Producer(description.producer, language_model="")
                    log.info("prefill-pool: using the embeddings of %s (%s)", description.model, traits["precision"])
        if descriptions and not self._producers:
            differences = min(map(descriptions[-1].differences, self._acceptable.values()), key=len)
            misfit = f"the pool's {descriptions[-1].model} is not what vLLM serves: {'; '.join(differences)}"
            if misfit != self._misfit:
                log.warning("prefill-pool: %s", misfit)
            self._misfit = misfit

    def _read(self, keys: Sequence[Key]) -> dict[Key, Entry]:
        try:
            entries, self._is_up = self._redis.get(keys), True
        except FAULTS:
            entries, self._is_up, self._next_probe_s = {}, False, time.monotonic() + PROBE_INTERVAL_S
        return entries
