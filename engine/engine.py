"""Runs tasks on one device, a short step at a time. Knows nothing of Ray."""

import os
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from ..cache.redis_tier import RedisTier
from ..cache.schema.keys import price_key
from ..configs.errors import RequestError, as_request_error
from ..configs.settings import Settings
from ..models.registry import Model
from .attention import Floats
from .devices import Devices
from .embedder import CANCELLED, Embedder
from .encode_queue import EncodeQueue
from .grammars import Grammars
from .items import PromptTiles, ReadMedia
from .kv_cache import KvCache
from .language_model import LanguageModel
from .prices import Price
from .samplers import TokenSampler, sampler_for
from .scheduler import Demand, plan_step
from .sequence import Sequence
from .states import StateCache
from .task_state import Prefill, TaskState
from .tasks import Encode, Event, Finished, Outcome, Prefilled, Task, TextDelta, TilesMissing
from .tiles import CLAIM_POLL_S, TileSupply


class Work(NamedTuple):
    state: TaskState
    sequence: Sequence
    start: int
    end: int

    @property
    def output_rows(self) -> int:
        return max(0, self.end - max(self.start, self.sequence.first_output))


class Engine:
    """Only one thread may call an engine, though any may set `wake`."""

    def __init__(
        self, name: str, model: Model, devices: Devices, settings: Settings, redis: RedisTier, kv_redis: RedisTier
    ) -> None:
        self._name, self._model, self._settings, self._redis = name, model, settings, redis
        self._embedder = Embedder(name, devices, settings, redis)
        self.wake, self._events = self._embedder.wake, self._embedder.events
        self.tiles = TileSupply(model, devices, settings, redis, self.wake.set)
        with model.weights.shedding(), ThreadPoolExecutor(1) as beside:  # compiling a graph uses one core
            # A named pool has clients that should not wait, and another device may be unable to run the encoder.
            is_eager = settings.pool or devices.encoder.name != "CPU"
            warm_up = beside.submit(self.tiles.encoder.warm_up) if is_eager else None
            self.language_model = LanguageModel(model, devices.decoder, settings)
        if warm_up:
            warm_up.result()
        parts = self.language_model.backend, self.tiles.producer, settings, kv_redis, self.wake.set
        self.kv = StateCache(*parts, floats) if (floats := model.family.decoder.state_floats) else KvCache(*parts)
        key = price_key(self.tiles.producer.language_model, devices.decoder.name)
        self._prefill_price = Price("prefill", key, self.tiles.record_tiers)
        self._grammars = Grammars(model)
        self._waiting: deque[TaskState] = deque()
        self._running: list[TaskState] = []
        self._helping: dict[str, PromptTiles] = {}  # of other workers' tasks, by id
        self._encodes = EncodeQueue(name, self.tiles, self._events.append)

    @property
    def queued(self) -> int:
        return len(self._waiting) + self._encodes.queued + self._embedder.queued

    @property
    def supplies(self) -> list[TileSupply]:
        return [self.tiles, *self._embedder.supplies]

    def step(self) -> bool:
        """Returns whether it did anything."""
        self._admit()
        encoded = self._encodes.step(urgent=True, may_encode=True)
        encoded |= self._gather(may_encode=not encoded)
        encoded |= self._encodes.step(urgent=False, may_encode=not encoded and not self._has_urgent_work())
        encoded |= self._embedder.step(may_encode=not self._has_urgent_work())
        encoded = encoded or self._help()
        self._grow()
        if plan := self._plan():
            try:
                outputs = self._run(plan)
            except RequestError as error:  # The engine is sound, so it lives on to tell each task why.
                for state in dict.fromkeys(work.state for work in plan):
                    self._finish(state, as_request_error(error))
            else:
                self._record(plan, outputs)
        return bool(encoded or plan or self._events)

    def rest(self) -> None:
        """Waits until a step may have something to do."""
        is_running = self._running or self._encodes.is_running or self._embedder.is_running
        self.wake.wait(CLAIM_POLL_S if is_running else None)
        self.wake.clear()

    def add(self, task: Task, read_media: ReadMedia) -> None:
        if isinstance(task.goal, Encode):
            (self._embedder if task.embedding_model else self._encodes).add(task, read_media)
            return
        rotary = self._model.family.decoder.config.rope_scaling
        sampler = sampler_for(task, self._model, self._grammars, self.kv.capacity_tokens)
        state = TaskState(task, read_media, sampler, rotary)
        if fault := self._too_long(state):
            self._events.append(Finished(task.id, fault))
        else:
            self._enqueue(state, in_front=False)

    def help_with(self, task: Task, read_media: ReadMedia, first_token: int) -> None:
        """In spare time, encodes tiles of a task that runs elsewhere."""
        tiles = self._helping[task.id] = PromptTiles(task.id, task.prompt, read_media)
        tiles.slots = tiles.between(first_token, task.prompt.spans[-1].end)[::-1]  # its worker starts in front

    def cancel(self, task_id: str) -> None:
        self._helping.pop(task_id, None)
        self._encodes.cancel(task_id, CANCELLED)
        self._embedder.cancel(task_id)
        for state in [*self._waiting, *self._running]:
            if state.task.id == task_id:
                self._finish(state, CANCELLED)

    def take_events(self) -> list[Event]:
        return self._embedder.take_events()

    def flush(self) -> None:
        self.kv.flush()

    def counts(self) -> Counter[str]:
        """What the engine has counted since its start, by the stats' dotted names. Any thread may ask."""
        counts = self._embedder.counts(self.tiles)
        counts.update(self.kv.counts())
        return counts

    def describe(self) -> dict[str, Any]:
        """The engine's part of a worker's entry in the stats."""
        return {"pid": os.getpid(), "attention": self.language_model.attention}

    def _enqueue(self, state: TaskState, in_front: bool) -> None:
        """Queues a task in front of those that are as urgent, or behind them."""
        urgent = sum(other.task.urgent for other in self._waiting) if in_front or state.task.urgent else 0
        first, last = (0, urgent) if state.task.urgent else (urgent, len(self._waiting))
        self._waiting.insert(first if in_front else last, state)

    def _admit(self) -> None:
        while self._waiting and (self._waiting[0].task.urgent or len(self._running) < self._settings.max_running):
            # A spare block for each running task, so that a newcomer is not preempted at once.
            if not self.kv.admit(self._waiting[0], spare_blocks=len(self._running)):
                return
            self._running.append(self._waiting.popleft())

    def _too_long(self, state: TaskState) -> RequestError | None:
        tokens, capacity = max(sequence.length for sequence in state.sequences), self.kv.capacity_tokens
        if tokens <= capacity:
            return None
        message = f"it needs KV for at least {tokens} tokens, but kv_cache_bytes leaves room for {capacity}"
        return RequestError(message, code="context_length_exceeded")

    def _grow(self) -> None:
        """Gives sequences the blocks for their new tokens, at the cost of the last in line if none are free.

        The first sequence of the first task can take all blocks, so it always gets on.
        """
        for state in self._by_urgency():
            for sequence in state.sequences.copy():
                while sequence.blocks and not self.kv.grow(sequence):
                    if (last := self._by_urgency()[-1]) is not state:
                        self._preempt(last)
                    elif state.sequences[-1] is not sequence:
                        self.kv.unseat(state, state.sequences[-1])
                    else:
                        return  # It is the last in line, and waits.

    def _by_urgency(self) -> list[TaskState]:
        return sorted(self._running, key=lambda state: not state.task.urgent)

    def _is_ready(self, state: TaskState) -> bool:
        """A task runs once it has all tiles of its next chunk, since few large chunks beat many small ones."""
        has_inputs = not state.restoring and not state.missing_slots(self._settings.chunk_tokens)
        return has_inputs and state.sampler.is_ready

    def _has_urgent_work(self) -> bool:
        """Whether an urgent task could run now, which a tile or a chunk of a batch would hold up."""
        return any(it.task.urgent and self._is_ready(it) and not self.kv.awaited(it) for it in self._running)

    def _gather(self, may_encode: bool) -> bool:
        """Fetches each task's prefix, then the tiles of its next chunk. Returns whether it encoded one."""
        encoded = False
        for state in self._by_urgency():
            try:
                if not self.kv.restore(state):
                    self._preempt(state)
                    return True
                if state.restoring or not (slots := state.missing_slots(self._settings.chunk_tokens)):
                    continue
                has_turn = may_encode and not encoded and (state.task.urgent or not self._has_urgent_work())
                gathered = self.tiles.gather(state.tiles, slots, has_turn)
            except Exception as error:
                self._finish(state, as_request_error(error))
                return True  # that may have sent others back to wait
            encoded |= gathered == "encoded"
            if gathered != "complete" and not state.called_for_help:
                state.called_for_help = True
                ahead = state.tiles.between(state.trunk.computed, state.prompt_length)
                missing = sum(slot.embedding is None for slot in ahead)
                self._events.append(TilesMissing(state.task.id, state.trunk.computed, missing))
        return encoded

    def _help(self) -> bool:
        """Encodes for the newest helped task, which its own worker will come to last. Returns whether it got on."""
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
        ready = [state for state in self._by_urgency() if self._is_ready(state)]
        if self._has_urgent_work():
            ready = [state for state in ready if state.task.urgent or state.prefilled]
        pairs = [(state, sequence) for state in ready for sequence in state.sequences]
        demands = [
            Demand(s.computed, min(s.length, len(s.blocks) * self.kv.block_size), s.blocks, self.kv.awaited(state))
            for state, s in pairs
        ]
        chunks = plan_step(demands, self._settings.chunk_tokens, self.kv.block_size)
        return [Work(*pairs[chunk.demand], chunk.start, chunk.end) for chunk in chunks]

    def _run(self, plan: list[Work]) -> list[Floats]:
        """One packed forward pass. Returns the rows that each piece of work reads."""
        self._model.weights.check_unchanged()  # Reading past the end of a file that was cut would end the process.
        windows = [self.kv.window(*work) for work in plan]
        ends = np.cumsum([work.end - work.start for work in plan])
        rows = [row for work, end in zip(plan, ends, strict=True) for row in range(end - work.output_rows, end)]
        embeddings = np.concatenate([self._embed(work) for work in plan])
        positions = np.concatenate([work.state.positions(work.start, work.end) for work in plan])
        began_s = time.perf_counter()
        hidden = self.language_model.forward(embeddings, positions, windows, rows)
        if any(work.end - work.start >= self.kv.block_size for work in plan):  # Less is mostly the step's overhead.
            self._prefill_price.observe(len(embeddings), time.perf_counter() - began_s)
        needs_logits = [work.state.sampler.needs_logits for work in plan]
        logits = self.language_model.logits(hidden) if rows and any(needs_logits) else hidden
        output_ends = np.cumsum([work.output_rows for work in plan])
        return [
            (logits if needs else hidden)[end - work.output_rows : end]
            for work, needs, end in zip(plan, needs_logits, output_ends, strict=True)
        ]

    def _embed(self, work: Work) -> Floats:
        embeddings = self.language_model.embed(work.sequence.token_ids(work.start, work.end))
        for slot in work.state.tiles.between(work.start, work.end):
            assert slot.embedding is not None
            start, end = max(slot.start, work.start), min(slot.end, work.end)
            embeddings[start - work.start : end - work.start] = slot.embedding[start - slot.start : end - slot.start]
        return embeddings

    def _record(self, plan: list[Work], outputs: list[Floats]) -> None:
        faults: dict[TaskState, RequestError] = {}
        for (state, sequence, start, end), rows in zip(plan, outputs, strict=True):
            sequence.computed, sequence.first_output = end, max(sequence.first_output, end)
            if start < state.prompt_length:
                self._record_prefill(state, start, end)
            try:
                if len(rows) and state not in faults:
                    state.parked += state.sampler.consume(sequence, rows)
            except Exception as error:  # A grammar can prove too complex halfway, which harms no other task.
                faults[state] = as_request_error(error)
        for state in dict.fromkeys(work.state for work in plan):
            if state.prefilled:
                self.kv.seat(state)
            if (fault := faults.get(state) or self._too_long(state)) or state.done:
                self._finish(state, fault or state.outcome(self._name))
            elif state.task.streams and state.prefilled and isinstance(state.sampler, TokenSampler):
                self._events.append(TextDelta(state.task.id, state.sampler.settled_texts()))

    def _record_prefill(self, state: TaskState, start: int, end: int) -> None:
        self.kv.record(state, start, end)
        state.chunks += 1
        state.tokens["computed"] += end - start
        if state.prefilled and state.first_prefill:
            state.tiles.release()
        elif state.prefilled:
            length, computed = state.prompt_length, state.tokens["computed"]
            counts = self.tiles.release(state.tiles) + self._prefill_price.counts(length, length - computed)
            counts["prompt_tokens.text_before_picture"] = self.kv.unshared_by_text(state)
            state.first_prefill = Prefill(state.chunks, state.tiles.sources, state.tokens, counts)
            self._events.append(Prefilled(state.task.id, state.tiles.encoded, computed))

    def _finish(self, state: TaskState, result: Outcome | RequestError) -> None:
        self._events.append(Finished(state.task.id, result))
        if state in self._running:
            self._stop(state)
        else:
            self._waiting.remove(state)

    def _preempt(self, state: TaskState) -> None:
        self._stop(state)
        self._requeue(state)

    def _stop(self, state: TaskState) -> None:
        """Takes a running task's blocks. All tasks that waited for blocks which it was to fill go back to the queue."""
        self._running.remove(state)
        stranded, abandoned = [], self.kv.release(state)
        for other in self._running if abandoned else ():
            if other.borrowed & abandoned:
                abandoned |= self.kv.release(other)
                stranded.append(other)
        for other in reversed(stranded):
            self._running.remove(other)
            self._requeue(other)

    def _requeue(self, state: TaskState) -> None:
        state.start_over()
        self._enqueue(state, in_front=True)
