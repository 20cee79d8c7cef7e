"""Gives each task its KV blocks, with as much of its prefix already in them as this worker or Redis has."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from numpy.typing import NDArray

from ..cache.kv_store import DEFAULT_BUDGET_BYTES, KvStore
from ..cache.redis_tier import RedisTier
from ..cache.schema.keys import Key, Producer
from ..configs.settings import Settings
from ..models.attention import Window
from .attention import AttentionBackend
from .leads import Leads
from .sequence import Sequence
from .task_state import TaskState

_MAX_SEATED = 32  # sequences of one task that run side by side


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

    def admit(self, state: TaskState, spare_blocks: int) -> bool:
        """Gives a task blocks for its tokens so far, if `spare_blocks` are then left for others to grow."""
        shared = self.blocks.find(reusable := self._reusable_keys(state))
        if not self._give_blocks(state, shared, spare_blocks):
            return False
        state.trunk.computed = state.tokens["local_hits"] = len(shared) * self.block_size
        if self._store and len(shared) < len(reusable):
            state.restoring = self._store.fetch(reusable[len(shared) :])
            state.restoring.add_done_callback(lambda _: self._wake())
        return True

    def restore(self, state: TaskState) -> bool:
        """Moves in the blocks from Redis, if they have come. Returns False if the task must be admitted anew."""
        if state.restoring and state.restoring.done():
            tensors, state.restoring = state.restoring.result(), None
            self._move_in(state.trunk.blocks[state.trunk.computed // self.block_size :], tensors)
            state.trunk.computed += len(tensors) * self.block_size
            state.tokens["redis_hits"] += len(tensors) * self.block_size
        return True

    def window(self, state: TaskState, sequence: Sequence, start: int, end: int) -> Window:
        """For the step that is about to run these tokens."""
        return Window(start, end, sequence.blocks[: self.blocks_for(end)])

    def awaited(self, state: TaskState) -> frozenset[int]:
        """The blocks that another task has yet to fill for this one."""
        return state.borrowed & self.blocks.unfilled

    def record(self, state: TaskState, start: int, end: int) -> None:
        """Shares the blocks that a chunk of the prompt has completed."""
        completed = slice(start // self.block_size, end // self.block_size)
        keyed = list(zip(state.block_keys[completed], state.trunk.blocks[completed], strict=False))
        if self._store:
            self._store.publish([(key, block) for key, block in keyed if block in self.blocks.unfilled])
        self.blocks.unfilled.difference_update(block for _, block in keyed)

    def unshared_by_text(self, state: TaskState) -> int:
        """How many tokens of its pictures a task has just prefilled only because other text came before them."""
        first_computed = state.prompt_length - state.tokens["computed"]
        return self._leads.unshared_tokens(state.tiles, first_computed) if self._reuse else 0

    def grow(self, sequence: Sequence) -> bool:
        """Gives a sequence blocks for all its tokens. Returns False, and gives none, if there are too few."""
        if (needed := self.blocks_for(sequence.length) - len(sequence.blocks)) > 0:
            if not (blocks := self._take([], needed, [])):
                return False
            sequence.blocks += blocks
        return True

    def seat(self, state: TaskState) -> None:
        """Lets parked sequences go on from the prompt's KV: in place of one that has ended, or else beside it."""
        while state.parked:
            computed, origin = state.prompt_length, state.trunk
            if ended := next((sequence for sequence in state.sequences if sequence.caught_up), None):
                state.sequences.remove(origin := ended)
                blocks, ended.blocks, computed = ended.blocks, [], ended.shared_length(state.parked[0])
            elif len(state.sequences) >= _MAX_SEATED or not (blocks := self._fork(state)):
                break
            state.sequences.append(sequence := state.parked.popleft())
            sequence.blocks, sequence.computed = blocks, min(computed, sequence.first_output)
            sequence.states = origin.states_up_to(sequence.computed)
            if ended:
                ended.states = {}
        for sequence in state.sequences.copy():
            if sequence.caught_up and len(state.sequences) > 1:
                self.unseat(state, sequence)

    def unseat(self, state: TaskState, sequence: Sequence) -> None:
        """Takes the blocks of one of a task's several sequences. If it has more to do, it is parked."""
        state.sequences.remove(sequence)
        self.blocks.release(sequence.blocks)
        sequence.blocks, sequence.states = [], {}
        if not sequence.caught_up:
            state.parked.appendleft(sequence)

    def release(self, state: TaskState) -> frozenset[int]:
        """Frees a task's blocks, and returns those that it was to fill and has not."""
        abandoned = frozenset(self.blocks.unfilled.intersection(state.trunk.blocks) - state.borrowed)
        for sequence in state.sequences:
            self.blocks.release(sequence.blocks)
            sequence.blocks, sequence.states = [], {}
        state.restoring = None
        return abandoned

    def flush(self) -> None:
        if self._store:
            self._store.flush()

    def _reusable_keys(self, state: TaskState) -> list[Key]:
        if self._reuse and not state.block_keys:
            prompt = state.task.prompt
            keys = self._producer.block_keys(prompt.cache_salt, prompt.token_ids, prompt.items, self.block_size)
            state.block_keys = keys
        # The last token is always computed, since its output is not kept.
        return state.block_keys[: (state.prompt_length - 1) // self.block_size]

    def _give_blocks(self, state: TaskState, shared: list[int], spare_blocks: int) -> bool:
        blocks = self._take(shared, self.blocks_for(state.trunk.length), state.block_keys, spare_blocks)
        if blocks is not None:
            state.trunk.blocks, state.borrowed, state.tokens = blocks, frozenset(shared), Counter()
        return blocks is not None

    def _move_in(self, blocks: list[int], tensors: list[NDArray[Any]]) -> None:
        for block, tensor in zip(blocks, tensors, strict=False):
            assert self._tensor is not None
            self._tensor[:, block] = tensor
            self.blocks.unfilled.discard(block)

    def _fork(self, state: TaskState) -> list[int]:
        """The prompt's full blocks, and a copy of the one that it ends in. Empty where that cannot be had."""
        blocks, (full, rest) = state.trunk.blocks, divmod(state.prompt_length, self.block_size)
        total = self.blocks_for(state.parked[0].length)
        if self._tensor is None or not (forked := self._take(blocks[:full], total, [], len(state.sequences))):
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


class BlockPool:
    """A block gets its key when it is handed out, so that later tasks share it even before it is filled."""

    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))
        self._unused: OrderedDict[int, None] = OrderedDict()  # filled and keyed; the least recently used first
        self._users: Counter[int] = Counter()
        self._block_of: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self.unfilled: set[int] = set()  # keyed, and still to be written by the task that got them first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._unused)

    def find(self, keys: list[Key]) -> list[int]:
        """The blocks of a chain, as far as it is here."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def take(self, shared: list[int], total: int, keys: list[Key] | tuple[()] = (), spare: int = 0) -> list[int] | None:
        """`shared`, then new blocks up to `total`; or None unless `spare` remain. `keys` are the whole chain's."""
        if total - len(shared) + spare > self.available - sum(block in self._unused for block in shared):
            return None
        for block in shared:
            self._unused.pop(block, None)
        new = [self._free.pop() if self._free else self._evict() for _ in range(total - len(shared))]
        for block, key in zip(new, keys[len(shared) :], strict=False):
            if key not in self._block_of:
                self._block_of[key], self._key_of[block] = block, key
                self.unfilled.add(block)
        self._users.update(shared + new)
        return shared + new

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a chain is evicted from its end
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._key_of and block not in self.unfilled:
                self._unused[block] = None
            else:
                self._free.append(self._forget(block))

    def _evict(self) -> int:
        return self._forget(self._unused.popitem(last=False)[0])

    def _forget(self, block: int) -> int:
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        self.unfilled.discard(block)
        return block
