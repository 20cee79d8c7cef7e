"""Counts the work that a batch has left, by preparing its lines as a run would. It answers none."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from cachetools import LRUCache

from ..cache.keys import Key, Producer
from ..configs.errors import RequestError, SetupError, as_request_error
from ..engine.tasks import Classify, Generate, Prompt, Score, Span, Task
from ..media.reader import MediaReader, Unreadable
from .answering import Pipeline, Prepared
from .batch import Batch, IndexedLine

_READERS = 8
_REMEMBERED_KEYS = 100_000  # The planner puts kin side by side, so few repeats lie further apart.
_BLOCK_TOKENS = 32
_SAMPLED_STRETCHES, _STRETCH_LINES = 16, 32
_SPECIMENS = 3  # more than one, since a file with a sound header may yet fail to decode

CachedTiles = Callable[[*tuple[Key, ...]], int]  # from an item's keys, how many of its tiles the caches hold


class Specimen(NamedTuple):
    """An item that is not cached, to measure the encoder on."""

    span: Span
    data: bytes


@dataclass
class Workload:
    """Of the lines that need an answer. An item that several of them name counts once. A sample gives fractions."""

    requests: float = 0
    kept: float = 0
    failing: float = 0
    first_error: str | None = None
    items: float = 0
    tiles: float = 0
    tiles_cached: float = 0
    tile_tokens: float = 0
    items_to_decode: float = 0
    tile_tokens_to_encode: float = 0
    prefill_tokens: float = 0
    free_answers: dict[int, float] = field(default_factory=dict)  # how many there are with each token limit
    # For each token limit, the answers that earlier runs gave under it, and their tokens.
    earlier_answers: Counter[int] = field(default_factory=Counter)
    earlier_tokens: Counter[int] = field(default_factory=Counter)
    reading_s: float = 0  # to read, hash and tokenise all lines, the kept ones too
    specimens: list[Specimen] = field(default_factory=list)
    is_sampled: bool = False


class WorkCounter:
    def __init__(
        self, pipeline: Pipeline, reader: MediaReader, producer: Producer, cached_tiles: CachedTiles, reuses_kv: bool
    ) -> None:
        self._pipeline, self._reader, self._producer = pipeline, reader.for_job(), producer
        self._cached_tiles, self._reuses_kv = cached_tiles, reuses_kv
        self._met: LRUCache[Key, bool] = LRUCache(_REMEMBERED_KEYS)  # items and KV blocks

    def count(self, batch: Batch, limit: int | None = None, sample: bool = False) -> Workload:
        """Up to `limit` lines that need a new row. With `sample`, it reads only some lines of a long batch."""
        work = Workload()
        lines = _sampled(batch) if sample else ((indexed, 1.0) for indexed in batch.indexed_lines())
        last_s = time.monotonic()
        for indexed, weight, found in self._prepared(batch, lines):
            work.reading_s += weight * (time.monotonic() - last_s)
            work.is_sampled |= weight != 1
            if isinstance(found, Prepared) and not self._is_answered(batch, indexed, found):
                self._add_request(work, found, weight)
            elif isinstance(found, RequestError):
                work.failing += weight
                work.first_error = work.first_error or f"line {indexed.number}: {found.message}"
            else:
                work.kept += weight
                if found and isinstance(found.tasks[0].goal, Generate):
                    _note_length(work, found.tasks[0], batch, indexed)
            if limit and work.requests + work.failing >= limit:
                break
            last_s = time.monotonic()
        return work

    def _prepared(
        self, batch: Batch, lines: Iterable[tuple[IndexedLine, float]]
    ) -> Iterator[tuple[IndexedLine, float, Prepared | RequestError | None]]:
        """In their order, and with no more media in memory than there are readers."""
        ahead: deque[tuple[IndexedLine, float, Future[Prepared | RequestError | None]]] = deque()
        readers, unread = ThreadPoolExecutor(_READERS, "reader"), iter(lines)
        try:
            while True:
                while len(ahead) < _READERS and (line := next(unread, None)):
                    ahead.append((*line, readers.submit(self._prepare, batch, line[0])))
                if not ahead:
                    return
                indexed, weight, found = ahead.popleft()
                yield indexed, weight, found.result()
        finally:
            readers.shutdown(wait=False, cancel_futures=True)

    def _prepare(self, batch: Batch, indexed: IndexedLine) -> Prepared | RequestError | None:
        """None for an earlier answer whose media cannot be read, which a run would as a rule keep unverified."""
        line = batch.read(indexed)
        try:
            return line.fault or self._pipeline.prepare(line.url, line.body, self._reader)
        except SetupError:
            raise
        except Exception as error:
            return None if isinstance(error, Unreadable) and indexed.answered_as else as_request_error(error)

    def _is_answered(self, batch: Batch, indexed: IndexedLine, prepared: Prepared) -> bool:
        if not indexed.answered_as:
            return False
        return bool(self._pipeline.answered_at(batch.read(indexed), prepared, batch.earlier_row(indexed)))

    def _add_request(self, work: Workload, prepared: Prepared, weight: float) -> None:
        work.requests += weight
        for task in prepared.tasks:
            for span in task.prompt.spans:
                if self._is_new(key := self._producer.item_key(task.prompt.cache_salt, span.digest)):
                    lent_keys = self._producer.lent_item_keys(task.prompt.cache_salt, span.digest)
                    cached = self._cached_tiles(key, *lent_keys)
                    self._add_item(work, Specimen(span, prepared.media[span.digest]), cached, weight)
            work.prefill_tokens += weight * self._unshared_tokens(task.prompt)
            if isinstance(task.goal, Score):  # Choices go in as chunks, and their last tokens not at all.
                work.prefill_tokens += weight * sum(len(choice) - 1 for choice in task.goal.choices)
            elif isinstance(task.goal, Classify):  # about a sentence, and one question on it
                work.prefill_tokens += weight * task.extra_tokens
            elif isinstance(task.goal, Generate) and (limit := _limit_of(task)):
                work.free_answers[limit] = work.free_answers.get(limit, 0) + weight * task.goal.n

    def _add_item(self, work: Workload, item: Specimen, cached: int, weight: float) -> None:
        layout = item.span.layout
        work.items += weight
        work.tiles += weight * layout.tiles
        work.tiles_cached += weight * cached
        work.tile_tokens += weight * layout.tiles * layout.tile_tokens
        if cached < layout.tiles:
            work.items_to_decode += weight
            work.tile_tokens_to_encode += weight * (layout.tiles - cached) * layout.tile_tokens
            if len(work.specimens) < _SPECIMENS:
                work.specimens.append(item)

    def _unshared_tokens(self, prompt: Prompt) -> int:
        if not self._reuses_kv or not prompt.token_ids:
            return len(prompt.token_ids)
        items = [(span.digest, span.tile_starts[0], span.end) for span in prompt.spans]
        blocks = self._producer.block_keys(prompt.cache_salt, prompt.token_ids, items, _BLOCK_TOKENS)
        return max(1, len(prompt.token_ids) - _BLOCK_TOKENS * sum(not self._is_new(key) for key in blocks))

    def _is_new(self, key: Key) -> bool:
        is_new, self._met[key] = key not in self._met, True
        return is_new


def _limit_of(task: Task) -> int:
    """Answers without a limit all count under the model's context, so that earlier ones tell how long they are."""
    is_open_ended = isinstance(task.goal, Generate) and task.goal.open_ended
    return task.extra_tokens + len(task.prompt.token_ids) * is_open_ended


def _note_length(work: Workload, task: Task, batch: Batch, indexed: IndexedLine) -> None:
    response = batch.earlier_row(indexed)["response"]["body"]
    work.earlier_answers[_limit_of(task)] += len(response["choices"])
    work.earlier_tokens[_limit_of(task)] += response["usage"]["completion_tokens"]


def _sampled(batch: Batch) -> Iterator[tuple[IndexedLine, float]]:
    """Lines, each with the number that it stands for.

    Those with an earlier answer are sampled apart from the others, so that the few which a resume has left are seen.
    """
    totals = Counter(bool(indexed.answered_as) for indexed in batch.indexed_lines())
    weights = {kind: _weights(total) for kind, total in totals.items()}
    places = Counter[bool]()
    for indexed in batch.indexed_lines():
        kind = bool(indexed.answered_as)
        if (weight := weights[kind].get(places[kind])) is not None:
            yield indexed, weight
        places[kind] += 1


def _weights(lines: int) -> dict[int, float]:
    """By place: a stretch from each part. The line before a stretch counts for nothing, but shows what is shared."""
    if lines <= _SAMPLED_STRETCHES * (_STRETCH_LINES + 1):
        return dict.fromkeys(range(lines), 1.0)
    weights, chance = dict[int, float](), random.Random(0)
    for part in range(_SAMPLED_STRETCHES):
        start, end = (lines * edge // _SAMPLED_STRETCHES for edge in (part, part + 1))
        first = chance.randint(start + 1, end - _STRETCH_LINES)
        weights[first - 1] = 0
        weights |= dict.fromkeys(range(first, first + _STRETCH_LINES), (end - start) / _STRETCH_LINES)
    return weights
