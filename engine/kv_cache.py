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

    def admit(self, request: Request) -> bool:
        """A request gets all the blocks that it can need at once, or waits: none runs out halfway."""
        if self._reuse and not request.block_keys:
            prompt = request.task.prompt
            items = [(span.digest, span.tile_starts[0], span.end) for span in prompt.spans]
            request.block_keys = self._producer.block_keys(prompt.cache_salt, prompt.token_ids, items, self.block_size)
        # The last token is always computed, since its output is not kept.
        reusable = request.block_keys[: (request.prompt_length - 1) // self.block_size]
        shared = self.blocks.find(reusable)
        blocks = self._take(shared, self.blocks_for(request.kv_tokens), request.block_keys)
        if blocks is None:
            return False
        request.trunk.blocks, request.borrowed = blocks, frozenset(shared)
        request.tokens.clear()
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

    def fork(self, request: Request, sequence: Sequence) -> Sequence | None:
        full = sequence.computed // self.block_size
        if self._tensor is None or not (blocks := self._take(sequence.blocks[:full], len(sequence.blocks), [])):
            return None
        self._tensor[:, blocks[full]] = self._tensor[:, sequence.blocks[full]]  # the block that the prompt ends in
        request.sequences.append(replace(sequence, token_ids=sequence.token_ids.copy(), blocks=blocks))
        return request.sequences[-1]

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

    def _take(self, shared: list[int], total: int, keys: list[Key]) -> list[int] | None:
        """The only way to a block that may be written to, since what it holds may still be on its way to Redis."""
        blocks = self.blocks.take(shared, total, keys)
        if blocks and self._store:
            self._store.vacate(blocks[len(shared) :])
        return blocks
