"""Runs the tasks of embedding models: beside an engine's own, or as all that a worker does."""

import os
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from ..cache.redis_tier import RedisTier
from ..configs.errors import RequestError, SetupError, as_request_error
from ..configs.settings import Precision, Settings
from ..models.registry import ModelId, load_same_embedding_model
from .devices import Devices
from .encode_queue import EncodeQueue
from .encoder import Encoder
from .items import ReadMedia
from .tasks import Encoded, Event, Finished, Outcome, Task, TilesMissing
from .tiles import CLAIM_POLL_S, TileSupply

CANCELLED = RequestError("cancelled", 499, "cancelled")


class _Towers(NamedTuple):
    tiles: TileSupply
    pictures: EncodeQueue
    texts: Encoder


class Embedder:
    """A model loads for its first task, on a thread of its own, since it may have to be downloaded.

    Only one thread may call it, though any may set `wake`.
    """

    def __init__(self, name: str, devices: Devices, settings: Settings, redis: RedisTier) -> None:
        self._name, self._devices, self._settings, self._redis = name, devices, settings, redis
        self.wake, self.events = threading.Event(), list[Event]()
        self._loader = ThreadPoolExecutor(1, "load")
        self._loading: dict[ModelId, Future[_Towers]] = {}
        self._loaded: dict[ModelId, _Towers] = {}
        self._waiting: dict[str, tuple[Task, ReadMedia]] = {}  # by id: texts, and pictures whose model is loading

    @property
    def queued(self) -> int:
        return len(self._waiting) + sum(towers.pictures.queued for towers in list(self._loaded.values()))

    @property
    def supplies(self) -> list[TileSupply]:
        return [towers.tiles for towers in list(self._loaded.values())]

    @property
    def is_running(self) -> bool:
        return any(towers.pictures.is_running for towers in self._loaded.values())

    def add(self, task: Task, read_media: ReadMedia) -> None:
        self._waiting[task.id] = task, read_media

    def step(self, may_encode: bool = True) -> bool:
        """Returns whether it did anything. It encodes one tile or text at most. An urgent one needs no leave."""
        encoded = False
        for task, read_media in list(self._waiting.values()):
            try:
                if not (towers := self._towers_for(task)) or (encoded and not task.prompt.spans):
                    continue
                if task.prompt.spans:
                    towers.pictures.add(task, read_media)
                else:
                    encoded = True
                    self._tell(Finished(task.id, self._embed_text(towers.texts, task)))
            except Exception as error:
                self._tell(Finished(task.id, error if isinstance(error, SetupError) else as_request_error(error)))
            del self._waiting[task.id]
        self._loading = {model: loading for model, loading in self._loading.items() if self._waiting}
        for towers in self._loaded.values():
            encoded |= towers.pictures.step(urgent=True, may_encode=not encoded)
            encoded |= towers.pictures.step(urgent=False, may_encode=may_encode and not encoded)
        return encoded or bool(self.events)

    def rest(self) -> None:
        self.wake.wait(CLAIM_POLL_S if self.is_running else None)
        self.wake.clear()

    def help_with(self, task: Task, read_media: ReadMedia, first_token: int) -> None:
        """No embedder asks for help, since its tiles are short."""

    def cancel(self, task_id: str) -> None:
        if self._waiting.pop(task_id, None):
            self._tell(Finished(task_id, CANCELLED))
        for towers in self._loaded.values():
            towers.pictures.cancel(task_id, CANCELLED)

    def take_events(self) -> list[Event]:
        events = self.events.copy()
        self.events.clear()
        return events

    def flush(self) -> None:
        """It has no KV to write."""

    def counts(self, *others: TileSupply) -> Counter[str]:
        """What it and these other supplies have counted, by the stats' dotted names. Any thread may ask."""
        counts = Counter({f"redis.{kind}": count for kind, count in self._redis.faults.items()})
        counts["redis.errors"] = self._redis.errors
        for supply in [*self.supplies, *others]:
            counts.update({"disk.errors": supply.store.disk_errors, "tiles_encoded": supply.encoded})
        return counts

    def describe(self) -> dict[str, Any]:
        return {"pid": os.getpid(), "attention": None}

    def _towers_for(self, task: Task) -> _Towers | None:
        """None while they load. If that has failed, it is tried again once no task waits for it."""
        model = task.embedding_model
        assert model
        if model not in self._loaded and model not in self._loading:
            self._loading[model] = self._loader.submit(self._load, model)
            self._loading[model].add_done_callback(lambda _: self.wake.set())
        if model not in self._loaded and self._loading[model].done():
            self._loaded[model] = self._loading[model].result()
        return self._loaded.get(model)

    def _load(self, wanted: ModelId) -> _Towers:
        model, device = load_same_embedding_model(wanted), self._devices.encoder
        tiles = TileSupply(model, self._devices, self._settings, self._redis, self.wake.set)
        # Texts are few, so int8 would gain nothing there.
        text_device = replace(device, precision=cast(Precision, device.precision.removeprefix("int8-")))
        return _Towers(
            tiles, EncodeQueue(self._name, tiles, self._tell), Encoder(model, text_device, model.family.text)
        )

    def _embed_text(self, encoder: Encoder, task: Task) -> Outcome:
        token_ids = task.prompt.token_ids
        return Outcome(
            Encoded(encoder.encode(np.array(token_ids))), self._name, 1, (), Counter({"computed": len(token_ids)})
        )

    def _tell(self, event: Event) -> None:
        if not isinstance(event, TilesMissing):
            self.events.append(event)
