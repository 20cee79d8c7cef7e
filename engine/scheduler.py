"""Decides which tokens run in a step. Pure: counts in, a plan out."""

from collections.abc import Sequence
from typing import NamedTuple

MAX_DECODE_TOKENS = 12  # an answer's last token, and a draft of those that follow it


class Demand(NamedTuple):
    """One sequence. Prefill, a chunk of it and a decode are all the same case."""

    computed: int  # tokens whose KV exists, or will once `awaited` are filled
    length: int
    blocks: Sequence[int] = ()
    awaited: frozenset[int] = frozenset()  # blocks of its prefix that another sequence is to fill


class Chunk(NamedTuple):
    demand: int  # its index
    start: int
    end: int


def plan_step(demands: Sequence[Demand], token_budget: int, block_size: int) -> list[Chunk]:
    """Decodes go first, so that a long prompt never stalls them; then first come, first served.

    Each layer writes all of a step's KV before it attends, so a sequence may rest on blocks filled in the same step.
    """
    chunks: list[Chunk] = []
    filled: set[int] = set()
    for index, demand in sorted(enumerate(demands), key=lambda pair: not _is_decode(pair[1])):
        end = min(demand.length, demand.computed + token_budget)
        if end > demand.computed and demand.awaited <= filled:
            chunks.append(Chunk(index, demand.computed, end))
            filled.update(demand.blocks[demand.computed // block_size : end // block_size])
            token_budget -= end - demand.computed
    return chunks


def _is_decode(demand: Demand) -> bool:
    return demand.length - demand.computed <= MAX_DECODE_TOKENS and not demand.awaited
