"""Runs tasks on one device, a short step at a time. Knows nothing of Ray."""

import os
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..cache.keys import price_key
from ..cache.redis_tier import RedisTier
from ..configs.errors import RequestError, as_request_error
from ..configs.settings import Settings
from ..models.attention import Window
from ..models.registry import Model
from .attention import Floats
from .devices import Devices
from .encode_queue import EncodeQueue
from .events import Cold, Event, Finished, Prefilled, Wrote
from .grammars import Grammars
from .items import PromptTiles, ReadMedia
from .kv_cache import KvCache
from .language_model import LanguageModel
from .prices import Price
from .request import Prefill, Request
from .samplers import TokenSampler, sampler_for
from .scheduler import Demand, plan_step
from .sequence import Sequence
from .tasks import Encode, Outcome, Task
from .tiles import CLAIM_POLL_S, TileSupply


class Work(NamedTuple):
    request: Request
    sequence: Sequence
    start: int
    end: int

    @property
    def output_rows(self) -> int:
        return max(0, self.end - max(self.start, self.sequence.first_output))


class Engine:
    """For one thread, though any may set `wake`."""

    def __init__(
        self, name: str, model: Model, devices: Devices, settings: Settings, redis: RedisTier, kv_redis: RedisTier
    ) -> None:
        self._name, self._model, self._settings, self._redis = name, model, settings, redis
        self.wake = threading.Event()
        self.tiles = TileSupply(model, devices, settings, redis, self.wake.set)
        with model.weights.shedding(), ThreadPoolExecutor(1) as beside:  # compiling a graph uses one core
            # A named pool has clients that should not wait, and another device may be unable to run the encoder.
            is_eager = settings.pool or devices.encoder.name != "CPU"
            warm_up = beside.submit(self.tiles.encoder.warm_up) if is_eager else None
            self.language_model = LanguageModel(model, devices.decoder, settings)
        if warm_up:
            warm_up.result()
        self.kv = KvCache(self.language_model.backend, self.tiles.producer, settings, kv_redis, self.wake.set)
        key = price_key(self.tiles.producer.language_model, devices.decoder.name)
        self._prefill_price = Price("prefill", key, self.tiles.record_tiers)
        self._grammars = Grammars(model)
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._helping: dict[str, PromptTiles] = {}  # of other workers' tasks, by id
        self._events: list[Event] = []
        self._encodes = EncodeQueue(name, self.tiles, self._events.append)

    @property
    def queued(self) -> int:
        return len(self._waiting) + self._encodes.queued

    def step(self) -> bool:
        """Returns whether it did anything."""
        self._admit()
        encoded = self._encodes.step(urgent=True, may_encode=True)
        encoded |= self._gather(may_encode=not encoded)
        encoded |= self._encodes.step(urgent=False, may_encode=not encoded and not self._has_urgent_work())
        encoded = encoded or self._help()
        self._grow()
        if plan := self._plan():
            try:
                outputs = self._run(plan)
            except RequestError as error:  # The engine is sound, so it lives on to tell each request why.
                for request in dict.fromkeys(work.request for work in plan):
                    self._finish(request, as_request_error(error))
            else:
                self._record(plan, outputs)
        return bool(encoded or plan or self._events)

    def rest(self) -> None:
        """Waits until a step may have something to do."""
        self.wake.wait(CLAIM_POLL_S if self._running or self._encodes.is_running else None)
        self.wake.clear()

    def add(self, task: Task, read_media: ReadMedia) -> None:
        if isinstance(task.goal, Encode):
            self._encodes.add(task, read_media)
            return
        rotary = self._model.family.decoder.config.rope_scaling
        sampler = sampler_for(task, self._model, self._grammars, self.kv.capacity_tokens)
        request = Request(task, read_media, sampler, rotary)
        if fault := self._too_long(request):
            self._events.append(Finished(task.id, fault))
        else:
            self._enqueue(request, in_front=False)

    def help_with(self, task: Task, read_media: ReadMedia, first_token: int) -> None:
        """In spare time, encodes tiles of a task that runs elsewhere."""
        tiles = self._helping[task.id] = PromptTiles(task.id, task.prompt, read_media)
        tiles.slots = tiles.between(first_token, task.prompt.spans[-1].end)[::-1]  # its worker starts in front

    def cancel(self, task_id: str) -> None:
        cancelled = RequestError("cancelled", 499, "cancelled")
        self._helping.pop(task_id, None)
        self._encodes.cancel(task_id, cancelled)
        for request in [*self._waiting, *self._running]:
            if request.task.id == task_id:
                self._finish(request, cancelled)

    def take_events(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def counts(self) -> Counter[str]:
        """Since its start, by the stats' dotted names. For any thread."""
        counts = Counter({f"redis.{kind}": count for kind, count in self._redis.faults.items()})
        counts["redis.errors"], counts["disk.errors"] = self._redis.errors, self.tiles.store.disk_errors
        counts["tiles_encoded"] = self.tiles.encoded
        counts.update(self.kv.counts())
        return counts

    def describe(self) -> dict[str, Any]:
        """Its part of a worker's entry in the stats."""
        return {"pid": os.getpid(), "attention": self.language_model.attention}

    def _enqueue(self, request: Request, in_front: bool) -> None:
        """In front of those that are as urgent, or behind them."""
        urgent = sum(other.task.urgent for other in self._waiting) if in_front or request.task.urgent else 0
        first, last = (0, urgent) if request.task.urgent else (urgent, len(self._waiting))
        self._waiting.insert(first if in_front else last, request)

    def _admit(self) -> None:
        while self._waiting and (self._waiting[0].task.urgent or len(self._running) < self._settings.max_running):
            # A spare block for each running request, so that a newcomer is not preempted at once.
            if not self.kv.admit(self._waiting[0], spare_blocks=len(self._running)):
                return
            self._running.append(self._waiting.popleft())

    def _too_long(self, request: Request) -> RequestError | None:
        tokens, capacity = max(sequence.length for sequence in request.sequences), self.kv.capacity_tokens
        if tokens <= capacity:
            return None
        message = f"it needs KV for at least {tokens} tokens, but kv_cache_bytes leaves room for {capacity}"
        return RequestError(message, code="context_length_exceeded")

    def _grow(self) -> None:
        """Gives sequences the blocks for their new tokens, at the cost of the last in line if none are free.

        The first sequence of the first request can take all blocks, so it always gets on.
        """
        for request in self._by_urgency():
            for sequence in request.sequences.copy():
                while sequence.blocks and not self.kv.grow(sequence):
                    if (last := self._by_urgency()[-1]) is not request:
                        self._preempt(last)
                    elif request.sequences[-1] is not sequence:
                        self.kv.unseat(request, request.sequences[-1])
                    else:
                        return  # It is the last in line, and waits.

    def _by_urgency(self) -> list[Request]:
        return sorted(self._running, key=lambda request: not request.task.urgent)

    def _is_ready(self, request: Request) -> bool:
        """A request runs once it has all tiles of its next chunk, since few large chunks beat many small ones."""
        has_inputs = not request.restoring and not request.missing_slots(self._settings.chunk_tokens)
        return has_inputs and request.sampler.is_ready

    def _has_urgent_work(self) -> bool:
        """Work that would be held up by a tile or a chunk of a batch, and can do without."""
        return any(r.task.urgent and self._is_ready(r) and not self.kv.awaited(r) for r in self._running)

    def _gather(self, may_encode: bool) -> bool:
        """Fetches each request's prefix, then the tiles of its next chunk. Returns whether it encoded one."""
        encoded = False
        for request in self._by_urgency():
            try:
                self.kv.restore(request)
                if request.restoring or not (slots := request.missing_slots(self._settings.chunk_tokens)):
                    continue
                has_turn = may_encode and not encoded and (request.task.urgent or not self._has_urgent_work())
                gathered = self.tiles.gather(request.tiles, slots, has_turn)
            except Exception as error:
                self._finish(request, as_request_error(error))
                return True  # that may have sent others back to wait
            encoded |= gathered == "encoded"
            if gathered != "complete" and not request.called_for_help:
                request.called_for_help = True
                ahead = request.tiles.between(request.trunk.computed, request.prompt_length)
                missing = sum(slot.embedding is None for slot in ahead)
                self._events.append(Cold(request.task.id, request.trunk.computed, missing))
        return encoded

    def _help(self) -> bool:
        """The newest task first, since its own worker will come to it last. Returns whether it got further."""
        if not self._helping or self._has_urgent_work():
            return False
        tiles = next(reversed(self._helping.values()))
        slots = [slot for slot in tiles.slots if slot.embedding is None and slot.item is tiles.slots[0].item]
        try:
            gathered = self.tiles.gather(tiles, slots, may_encode=True) if self._redis.up else "complete"
        except Exception:  # its own worker will meet the same fault, and report it
            gathered = "complete"
        if gathered in ("complete", "claimed"):
            tiles.slots = [slot for slot in tiles.slots if slot.item is not tiles.slots[0].item]
        if not tiles.slots:
            del self._helping[tiles.task_id]
        return gathered != "pending"

    def _plan(self) -> list[Work]:
        ready = [request for request in self._by_urgency() if self._is_ready(request)]
        if self._has_urgent_work():
            ready = [request for request in ready if request.task.urgent or request.prefilled]
        pairs = [(request, sequence) for request in ready for sequence in request.sequences]
        demands = [
            Demand(s.computed, min(s.length, len(s.blocks) * self.kv.block_size), s.blocks, self.kv.awaited(request))
            for request, s in pairs
        ]
        chunks = plan_step(demands, self._settings.chunk_tokens, self.kv.block_size)
        return [Work(*pairs[chunk.demand], chunk.start, chunk.end) for chunk in chunks]

    def _run(self, plan: list[Work]) -> list[Floats]:
        """One packed forward pass. Returns the rows that each piece of work reads."""
        self._model.weights.check_unchanged()  # Reading past the end of a file that was cut would end the process.
        windows = [Window(work.start, work.end, work.sequence.blocks[: self.kv.blocks_for(work.end)]) for work in plan]
        ends = np.cumsum([work.end - work.start for work in plan])
        rows = [row for work, end in zip(plan, ends, strict=True) for row in range(end - work.output_rows, end)]
        embeddings = np.concatenate([self._embed(work) for work in plan])
        positions = np.concatenate([work.request.positions(work.start, work.end) for work in plan])
        began_s = time.perf_counter()
        hidden = self.language_model.forward(embeddings, positions, windows, rows)
        if any(work.end - work.start >= self.kv.block_size for work in plan):  # Less is mostly the step's overhead.
            self._prefill_price.observe(len(embeddings), time.perf_counter() - began_s)
        needs_logits = [work.request.sampler.needs_logits for work in plan]
        logits = self.language_model.logits(hidden) if rows and any(needs_logits) else hidden
        output_ends = np.cumsum([work.output_rows for work in plan])
        return [
            (logits if needs else hidden)[end - work.output_rows : end]
            for work, needs, end in zip(plan, needs_logits, output_ends, strict=True)
        ]

    def _embed(self, work: Work) -> Floats:
        embeddings = self.language_model.embed(work.sequence.token_ids(work.start, work.end))
        for slot in work.request.tiles.between(work.start, work.end):
            assert slot.embedding is not None
            start, end = max(slot.start, work.start), min(slot.end, work.end)
            embeddings[start - work.start : end - work.start] = slot.embedding[start - slot.start : end - slot.start]
        return embeddings

    def _record(self, plan: list[Work], outputs: list[Floats]) -> None:
        faults: dict[Request, RequestError] = {}
        for (request, sequence, start, end), rows in zip(plan, outputs, strict=True):
            sequence.computed, sequence.first_output = end, max(sequence.first_output, end)
            if start < request.prompt_length:
                self._record_prefill(request, start, end)
            try:
                if len(rows) and request not in faults:
                    request.parked += request.sampler.consume(sequence, rows)
            except Exception as error:  # A grammar can prove too complex halfway, which harms no other request.
                faults[request] = as_request_error(error)
        for request in dict.fromkeys(work.request for work in plan):
            if request.prefilled:
                self.kv.seat(request)
            if (fault := faults.get(request) or self._too_long(request)) or request.done:
                self._finish(request, fault or request.outcome(self._name))
            elif request.task.streams and request.prefilled and isinstance(request.sampler, TokenSampler):
                self._events.append(Wrote(request.task.id, request.sampler.settled_texts()))

    def _record_prefill(self, request: Request, start: int, end: int) -> None:
        self.kv.record(request, start, end)
        request.chunks += 1
        request.tokens["computed"] += end - start
        if request.prefilled and request.first_prefill:
            request.tiles.release()
        elif request.prefilled:
            length, computed = request.prompt_length, request.tokens["computed"]
            counts = self.tiles.release(request.tiles) + self._prefill_price.counts(length, length - computed)
            counts["prompt_tokens.text_before_picture"] = self.kv.unshared_by_text(request)
            request.first_prefill = Prefill(request.chunks, request.tiles.sources, request.tokens, counts)
            self._events.append(Prefilled(request.task.id, request.tiles.encoded, computed))

    def _finish(self, request: Request, result: Outcome | RequestError) -> None:
        self._events.append(Finished(request.task.id, result))
        if request in self._running:
            self._preempt(request)
        self._waiting.remove(request)

    def _preempt(self, request: Request) -> None:
        """Takes its blocks and sends it back to wait, with all that waited for blocks which it was to fill."""
        stopped, abandoned = [request], self.kv.release(request)
        for other in self._running if abandoned else ():
            if other is not request and other.borrowed & abandoned:
                abandoned |= self.kv.release(other)
                stopped.append(other)
        for other in reversed(stopped):
            self._running.remove(other)
            other.start_over()
            self._enqueue(other, in_front=True)
