"""Gives each request its KV blocks, with as much of its prefix already in them as this worker or Redis has."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ..cache.keys import Key, Producer
from ..cache.kv_store import DEFAULT_BUDGET_BYTES, KvStore
from ..cache.redis_tier import RedisTier
from ..configs.settings import Settings
from .attention import AttentionBackend
from .blocks import BlockPool
from .leads import Leads
from .request import Request
from .sequence import Sequence

_MAX_SEATED = 32  # sequences of one request that run side by side


class KvCache:
    def __init__(
        self,
        backend: AttentionBackend,
        producer: Producer,
        settings: Settings,
        redis: RedisTier,
        wake: Callable[[], None],
    ) -> None:
        self._tensor, self._reuse, self._wake = backend.kv, settings.prefix_cache, wake
        self._producer = replace(producer, kv_layout=backend.layout)
        self.block_size, self.capacity_tokens = backend.block_size, backend.block_count * backend.block_size
        self.blocks = BlockPool(backend.block_count)
        budget_bytes = DEFAULT_BUDGET_BYTES if settings.redis_kv_bytes is None else settings.redis_kv_bytes
        self._store = None
        if budget_bytes and backend.kv is not None:
            self._store = KvStore(redis, budget_bytes, backend.kv)
        self._leads = Leads(self._producer, shares_kv=bool(self._store) and redis.exists)

    def counts(self) -> Counter[str]:
        return self._store.counts() if self._store else Counter()

    def blocks_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_size)

    def admit(self, request: Request, spare_blocks: int) -> bool:
        """Gives it blocks for the tokens that it has so far, if `spare_blocks` are then left for others to grow."""
        if self._reuse and not request.block_keys:
            prompt = request.task.prompt
            items = [(span.digest, span.tile_starts[0], span.end) for span in prompt.spans]
            request.block_keys = self._producer.block_keys(prompt.cache_salt, prompt.token_ids, items, self.block_size)
        # The last token is always computed, since its output is not kept.
        reusable = request.block_keys[: (request.prompt_length - 1) // self.block_size]
        shared = self.blocks.find(reusable)
        blocks = self._take(shared, self.blocks_for(request.trunk.length), request.block_keys, spare_blocks)
        if blocks is None:
            return False
        request.trunk.blocks, request.borrowed = blocks, frozenset(shared)
        request.tokens = Counter()
        request.trunk.computed = request.tokens["local_hits"] = len(shared) * self.block_size
        if self._store and len(shared) < len(reusable):
            request.restoring = self._store.fetch(reusable[len(shared) :])
            request.restoring.add_done_callback(lambda _: self._wake())
        return True

    def restore(self, request: Request) -> None:
        """Moves in the blocks from Redis, if they have come."""
        if request.restoring and request.restoring.done():
            assert self._tensor is not None
            for tensor in request.restoring.result():
                block = request.trunk.blocks[request.trunk.computed // self.block_size]
                self._tensor[:, block] = tensor
                self.blocks.unfilled.discard(block)
                request.trunk.computed += self.block_size
                request.tokens["redis_hits"] += self.block_size
            request.restoring = None

    def awaited(self, request: Request) -> frozenset[int]:
        """The blocks that another request has yet to fill for this one."""
        return request.borrowed & self.blocks.unfilled

    def record(self, request: Request, start: int, end: int) -> None:
        """Shares the blocks that a chunk of the prompt has completed."""
        completed = slice(start // self.block_size, end // self.block_size)
        keyed = list(zip(request.block_keys[completed], request.trunk.blocks[completed], strict=False))
        if self._store:
            self._store.publish([(key, block) for key, block in keyed if block in self.blocks.unfilled])
        self.blocks.unfilled.difference_update(block for _, block in keyed)

    def unshared_by_text(self, request: Request) -> int:
        """The tokens of its pictures that it has just prefilled only because other text came before them."""
        first_computed = request.prompt_length - request.tokens["computed"]
        return self._leads.unshared_tokens(request.tiles, first_computed) if self._reuse else 0

    def grow(self, sequence: Sequence) -> bool:
        """Gives it blocks for all its tokens. Returns False, and gives none, if there are too few."""
        if (needed := self.blocks_for(sequence.length) - len(sequence.blocks)) > 0:
            if not (blocks := self._take([], needed, [])):
                return False
            sequence.blocks += blocks
        return True

    def seat(self, request: Request) -> None:
        """Lets parked sequences go on from the prompt's KV: in place of one that has ended, or else beside it."""
        while request.parked:
            computed = request.prompt_length
            if ended := next((sequence for sequence in request.sequences if sequence.caught_up), None):
                request.sequences.remove(ended)
                blocks, ended.blocks, computed = ended.blocks, [], ended.shared_length(request.parked[0])
            elif len(request.sequences) >= _MAX_SEATED or not (blocks := self._fork(request)):
                break
            request.sequences.append(sequence := request.parked.popleft())
            sequence.blocks, sequence.computed = blocks, min(computed, sequence.first_output)
        for sequence in request.sequences.copy():
            if sequence.caught_up and len(request.sequences) > 1:
                self.unseat(request, sequence)

    def unseat(self, request: Request, sequence: Sequence) -> None:
        """Takes the blocks of one of a request's several sequences. If it has more to do, it is parked."""
        request.sequences.remove(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks = []
        if not sequence.caught_up:
            request.parked.appendleft(sequence)

    def release(self, request: Request) -> frozenset[int]:
        """Returns the blocks that it was to fill and has not."""
        abandoned = frozenset(self.blocks.unfilled.intersection(request.trunk.blocks) - request.borrowed)
        for sequence in request.sequences:
            self.blocks.release(sequence.blocks)
            sequence.blocks = []
        request.restoring = None
        return abandoned

    def flush(self) -> None:
        if self._store:
            self._store.flush()

    def _fork(self, request: Request) -> list[int]:
        """The prompt's full blocks, and a copy of the one that it ends in. Empty where that cannot be had."""
        blocks, (full, rest) = request.trunk.blocks, divmod(request.prompt_length, self.block_size)
        total = self.blocks_for(request.parked[0].length)
        if self._tensor is None or not (forked := self._take(blocks[:full], total, [], len(request.sequences))):
            return []
        if rest:
            self._tensor[:, forked[full]] = self._tensor[:, blocks[full]]
        return forked

    def _take(self, shared: list[int], total: int, keys: list[Key], spare: int = 0) -> list[int] | None:
        """The only way to a block that may be written to, since what it holds may still be on its way to Redis."""
        blocks = self.blocks.take(shared, total, keys, spare)
        if blocks and self._store:
            self._store.vacate(blocks[len(shared) :])
        return blocks
