"""Which blocks of the KV cache are in use, and which prefix each holds."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from ..cache.schema.keys import Key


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

    def find(self, keys: Sequence[Key]) -> list[int]:
        """The blocks of a chain, as far as it is here."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def take(self, shared: list[int], total: int, keys: Sequence[Key] = (), spare: int = 0) -> list[int] | None:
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

    def release(self, blocks: Sequence[int]) -> None:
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
