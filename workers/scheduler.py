"""Decides which tokens run in a step. Pure: counts in, a plan out."""

from collections.abc import Sequence
from typing import NamedTuple


class Demand(NamedTuple):
    """One sequence. Prefill, a chunk of it and a decode are all the same case."""

    computed: int  # tokens whose KV exists
    ready: int  # tokens whose input embeddings exist


class Chunk(NamedTuple):
    demand: int  # its index
    start: int
    end: int


def plan_step(demands: Sequence[Demand], token_budget: int) -> list[Chunk]:
    """Single tokens go first, so that a long prompt never stalls decodes; then first come, first served."""
    chunks = []
    for index, demand in sorted(enumerate(demands), key=lambda pair: pair[1].ready - pair[1].computed > 1):
        tokens = min(demand.ready - demand.computed, token_budget)
        if tokens > 0:
            chunks.append(Chunk(index, demand.computed, demand.computed + tokens))
            token_budget -= tokens
    return chunks
