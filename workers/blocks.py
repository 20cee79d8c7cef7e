"""Which blocks of the KV cache are in use."""

from collections import Counter
from collections.abc import Iterable


class BlockPool:
    def __init__(self, count: int) -> None:
        self._free = list(reversed(range(count)))  # a stack, so that few of the cache's pages are ever touched
        self._users: Counter[int] = Counter()

    @property
    def available(self) -> int:
        return len(self._free)

    def allocate(self, count: int) -> list[int]:
        return self.retain([self._free.pop() for _ in range(count)])

    def retain(self, blocks: list[int]) -> list[int]:
        self._users.update(blocks)
        return blocks

    def release(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._users[block] -= 1
            if not self._users[block]:
                self._free.append(block)
