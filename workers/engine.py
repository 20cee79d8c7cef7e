"""Runs tasks on one device, a short step at a time. Knows nothing of Ray."""

import logging
import math
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..cache.keys import Producer
from ..cache.memory import MemoryTier
from ..cache.redis_tier import RedisTier
from ..cache.store import EmbeddingStore
from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..models.paged_attention import Window
from ..models.registry import Model
from ..pipeline.tasks import Outcome, Task
from .blocks import BlockPool
from .devices import Device
from .encoder import Encoder
from .events import Event, Finished, Prefilled
from .language_model import Floats, LanguageModel
from .readers import reader_for
from .request import ReadMedia, Request
from .scheduler import Demand, plan_step
from .sequence import Sequence
from .tiles import TileSupply

log = logging.getLogger(__name__)


class Work(NamedTuple):
    request: Request
    sequence: Sequence
    start: int
    end: int

    @property
    def rows_read(self) -> int:
        return max(0, self.end - max(self.start, self.sequence.first_read))


class Engine:
    """For one thread. When a step finds nothing to do, `wake` is set as soon as the next one might."""

    def __init__(self, name: str, model: Model, device: Device, settings: Settings, redis: RedisTier) -> None:
        self._name, self._model, self._settings = name, model, settings
        self.wake = threading.Event()
        producer = Producer.of(model.id.vision_digest, model.id.language_digest, device.precision)
        store = EmbeddingStore(MemoryTier(settings.memory_cache_bytes), redis)
        with ThreadPoolExecutor(1) as beside:  # compiling a graph uses one core
            encoder = beside.submit(Encoder, model.family, device)
            self._language_model = LanguageModel(model.family, device, settings.kv_cache_bytes)
        self.tiles = TileSupply(model.family, encoder.result(), store, producer, self.wake.set)
        self._block_size = self._language_model.block_size
        self._blocks = BlockPool(self._language_model.block_count)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._events: list[Event] = []

    def add(self, task: Task, read_media: ReadMedia) -> None:
        request = Request(task, read_media, reader_for(task.goal, self._model))
        if request.kv_tokens > (capacity := self._language_model.block_count * self._block_size):
            message = f"it needs KV for {request.kv_tokens} tokens, but kv_cache_bytes leaves room for {capacity}"
            self._events.append(Finished(task.id, RequestError(message, code="context_length_exceeded")))
        else:
            self._waiting.append(request)

    def cancel(self, task_id: str) -> None:
        for request in [*self._waiting, *self._running]:
            if request.task.id == task_id:
                self._finish(request, RequestError("cancelled", 499, "cancelled"))

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def step(self) -> bool:
        """Returns whether it did anything."""
        self._admit()
        encoded = self._gather()
        if plan := self._plan():
            self._record(plan, self._run(plan))
        return bool(encoded or plan or self._events)

    def _admit(self) -> None:
        """A request gets all the blocks that it can need at once, or waits: none runs out halfway."""
        while self._waiting and len(self._running) < self._settings.max_running:
            needed = self._blocks_for(self._waiting[0].kv_tokens)
            if needed > self._blocks.available:
                return
            self._running.append(self._waiting.popleft())
            self._running[-1].trunk.blocks = self._blocks.allocate(needed)

    def _gather(self) -> bool:
        """Fetches the tiles of each request's next chunk. Encodes one at most, and returns whether it did."""
        encoded = False
        for request in self._running.copy():
            try:
                if slots := request.missing_slots(self._settings.chunk_tokens):
                    encoded |= self.tiles.gather(request, slots, may_encode=not encoded)
            except Exception as error:
                self._finish(request, _as_request_error(error))
        return encoded

    def _plan(self) -> list[Work]:
        """A request runs once it has all tiles of its next chunk, since few large chunks beat many small ones."""
        budget = self._settings.chunk_tokens
        ready = [(r, sequence) for r in self._running if not r.missing_slots(budget) for sequence in r.sequences]
        chunks = plan_step([Demand(sequence.computed, len(sequence.token_ids)) for _, sequence in ready], budget)
        return [Work(*ready[chunk.demand], chunk.start, chunk.end) for chunk in chunks]

    def _run(self, plan: list[Work]) -> list[Floats]:
        """One packed forward pass. Returns the rows that each piece of work reads."""
        windows = [Window(work.start, work.end, work.sequence.blocks[: self._blocks_for(work.end)]) for work in plan]
        ends = np.cumsum([work.end - work.start for work in plan])
        rows = [row for work, end in zip(plan, ends, strict=True) for row in range(end - work.rows_read, end)]
        hidden = self._language_model.forward(np.concatenate([self._embed(work) for work in plan]), windows, rows)
        needs_logits = [work.request.reader.needs_logits for work in plan]
        logits = self._language_model.logits(hidden) if rows and any(needs_logits) else hidden
        read_ends = np.cumsum([work.rows_read for work in plan])
        return [
            (logits if needs else hidden)[end - work.rows_read : end]
            for work, needs, end in zip(plan, needs_logits, read_ends, strict=True)
        ]

    def _embed(self, work: Work) -> Floats:
        embeddings = self._language_model.embed(work.sequence.token_ids[work.start : work.end])
        for slot in work.request.slots_between(work.start, work.end):
            assert slot.embedding is not None
            start, end = max(slot.start, work.start), min(slot.end, work.end)
            embeddings[start - work.start : end - work.start] = slot.embedding[start - slot.start : end - slot.start]
        return embeddings

    def _record(self, plan: list[Work], outputs: list[Floats]) -> None:
        failures = {}
        for (request, sequence, start, end), rows in zip(plan, outputs, strict=True):
            sequence.computed = end
            if start < request.prompt_length:
                self._record_prefill(request, start, end)
            if not np.isfinite(rows).all():
                failures[request] = RequestError(
                    "the language model returned values that are not finite", 500, "device_error"
                )
            elif len(rows):
                request.reader.read(sequence, rows, partial(self._fork, request))
        for request in dict.fromkeys(work.request for work in plan):
            if request in failures or request.done:
                self._finish(request, failures.get(request) or request.outcome(self._name))

    def _record_prefill(self, request: Request, start: int, end: int) -> None:
        request.chunks += 1
        request.tokens["computed"] += end - start
        if request.prefilled:
            request.drop_tiles()
            self._events.append(Prefilled(request.task.id))

    def _fork(self, request: Request, sequence: Sequence) -> Sequence | None:
        full, kv = sequence.computed // self._block_size, self._language_model.kv
        needed = len(sequence.blocks) - full
        if kv is None or needed > self._blocks.available:
            return None
        blocks = self._blocks.retain(sequence.blocks[:full]) + self._blocks.allocate(needed)
        kv[:, blocks[full]] = kv[:, sequence.blocks[full]]  # the block that the prompt ends in
        request.sequences.append(replace(sequence, token_ids=sequence.token_ids.copy(), blocks=blocks))
        return request.sequences[-1]

    def _finish(self, request: Request, result: Outcome | RequestError) -> None:
        (self._running if request in self._running else self._waiting).remove(request)
        for sequence in request.sequences:
            self._blocks.release(sequence.blocks)
        self._events.append(Finished(request.task.id, result))

    def _blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self._block_size)


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return RequestError(*error.args)  # without the traceback, which holds pixels
    log.error("a request met a fault in prefill-pool", exc_info=error)
    return RequestError(f"internal error: {error!r}", 500, "internal_error")
