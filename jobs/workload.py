"""Counts the work that a job has left, as the backend of a run that answers nothing."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from cachetools import LRUCache

from ..cache.schema.keys import Key, Producer
from ..engine.tasks import Classify, Generate, Prompt, Score, Span
from ..pipeline.answering import Pipeline
from ..pipeline.backends.pool import PipelineBackend
from ..pipeline.journal import Journal
from ..pipeline.requests import IndexedRequests, Request, SharedPrefix
from ..pipeline.responses import Json
from ..pipeline.run import run
from ..pipeline.submitting import Prepared

_REMEMBERED_KEYS = 100_000  # Requests about one picture run side by side, so few repeats lie further apart.
_BLOCK_TOKENS = 32
_SAMPLED_STRETCHES, _STRETCH_LINES = 16, 32
_SPECIMENS = 3  # more than one, since a file with a sound header may yet fail to decode
_COUNTED: Json = {"prefill_pool": {"items": []}}  # stands for a response

CachedTiles = Callable[[*tuple[Key, ...]], int]  # from an item's keys, how many of its tiles the caches hold


class Specimen(NamedTuple):
    """An item that is not cached, to measure the encoder on."""

    span: Span
    data: bytes


@dataclass
class Workload:
    """What is left to answer. An item that several requests name counts once. A sample gives fractions."""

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
    free_answers: dict[int, float] = field(default_factory=dict)  # their count for each token limit, or 0 for none
    # For each token limit, the answers that earlier runs gave under it, and their tokens.
    earlier_answers: Counter[int] = field(default_factory=Counter)
    earlier_tokens: Counter[int] = field(default_factory=Counter)
    reading_s: float = 0  # to read, hash and tokenise all lines, the kept ones too
    specimens: list[Specimen] = field(default_factory=list)
    is_sampled: bool = False


class WorkCounter:
    """It counts once."""

    def __init__(self, pipeline: Pipeline, producer: Producer, cached_tiles: CachedTiles, reuses_kv: bool) -> None:
        self.backend, self._producer = PipelineBackend(pipeline, self._count), producer
        self._cached_tiles, self._reuses_kv = cached_tiles, reuses_kv
        self._met: LRUCache[Key, bool] = LRUCache(_REMEMBERED_KEYS)  # items and KV blocks
        self._work, self._weights, self._lock = Workload(), dict[int, float](), threading.Lock()

    def count(self, requests: IndexedRequests, journal: Journal, limit: int | None, sample: bool) -> Workload:
        """Up to `limit` requests that need a new reply. With `sample`, it reads only some of a long job's."""
        work = self._work
        if sample:
            journal.plan(requests)
            self._weights = _sampled(journal)
            work.is_sampled = any(weight != 1 for weight in self._weights.values())
            requests = _Subset(requests, self._weights)
        began_s = time.monotonic()
        for reply in run(requests, self.backend, journal, limit=limit, window=1 if sample else None):
            weight, response = self._weights.get(reply["line"], 1), reply["response"]["body"]
            if reply["error"]:
                work.failing += weight
                work.first_error = work.first_error or reply["error"]["message"]
            elif response != _COUNTED:
                work.kept += weight
                if "choices" in response and "choice_logprobs" not in response["choices"][0]:
                    token_limit = _limit_of(requests[reply["line"]])
                    work.earlier_answers[token_limit] += len(response["choices"])
                    work.earlier_tokens[token_limit] += response["usage"]["completion_tokens"]
        work.reading_s = (time.monotonic() - began_s) * (fmean(self._weights.values()) if sample else 1)
        return work

    def _count(self, request: Request, prepared: Prepared) -> Future[Json]:
        with self._lock:
            self._add_request(self._work, prepared, self._weights.get(request.number, 1), _limit_of(request))
        (response := Future[Json]()).set_result(_COUNTED)
        return response

    def _add_request(self, work: Workload, prepared: Prepared, weight: float, token_limit: int) -> None:
        work.requests += weight
        for task in (task for task in prepared.tasks if not task.embedding_model):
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
            elif isinstance(task.goal, Generate) and task.extra_tokens:
                work.free_answers[token_limit] = work.free_answers.get(token_limit, 0) + weight * task.goal.n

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
        blocks = self._producer.block_keys(prompt.cache_salt, prompt.token_ids, prompt.items, _BLOCK_TOKENS)
        return max(1, len(prompt.token_ids) - _BLOCK_TOKENS * sum(not self._is_new(key) for key in blocks))

    def _is_new(self, key: Key) -> bool:
        is_new, self._met[key] = key not in self._met, True
        return is_new


class _Subset(IndexedRequests):
    def __init__(self, whole: IndexedRequests, numbers: Container[int]) -> None:
        self._whole, self._numbers = whole, numbers

    def index(self) -> Iterator[tuple[int, str | None, SharedPrefix]]:
        return (entry for entry in self._whole.index() if entry[0] in self._numbers)

    def __getitem__(self, number: int) -> Request:
        return self._whole[number]


def _limit_of(request: Request) -> int:
    return int(float(request.body.get("max_completion_tokens") or request.body.get("max_tokens") or 0))


def _sampled(journal: Journal) -> dict[int, float]:
    """Some requests' numbers, each with how many it stands for.

    Those with a saved answer are sampled apart from the others, so that the few which a resume has left are seen.
    """
    sample: dict[int, float] = {}
    for is_saved, count in ((False, journal.total - journal.saved_count), (True, journal.saved_count)):
        weights = _weights(count)
        sample |= {number: weights[at] for at, number in enumerate(journal.planned(is_saved)) if at in weights}
    return sample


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
