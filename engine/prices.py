"""What a token has cost to encode or to prefill, so that stats can say what a hit saved."""

import json
import math
import threading
import time
from collections import Counter
from typing import Literal, NamedTuple

from ..cache.record import RecordTiers
from ..cache.schema.keys import Key

_LOOKUP_INTERVAL_S = 5.0
_WORTH_STORING = 0.9  # of the price that is stored already

PricedWork = Literal["encoding", "prefill"]


class _Timing(NamedTuple):
    token_s: float
    tokens: int


class Price:
    """The fastest that this engine has done the work, since warm-ups and busy neighbours only ever add time.

    It is kept with the record, for an engine whose caches are so warm that it has nothing to measure.
    """

    def __init__(self, work: PricedWork, key: Key, tiers: RecordTiers) -> None:
        self._work, self._key, self._tiers = work, key, tiers
        self._own: _Timing | None = None
        self._stored: _Timing | None = None
        self._next_lookup_s = 0.0
        self._look_up()

    def observe(self, tokens: int, seconds: float) -> None:
        if not self._own and self._stored and tokens < self._stored.tokens / 2:
            return  # A small piece of work is mostly overhead, and would overstate the price.
        stored_s = self._stored.token_s if self._own and self._stored else math.inf
        timing = _Timing(seconds / tokens, tokens)
        self._own = min(timing, self._own or timing)
        if self._own.token_s < stored_s * _WORTH_STORING:
            self._stored = self._own
            self._tiers.put({self._key: self._own})

    def counts(self, tokens: int, saved_tokens: int) -> Counter[str]:
        """What a prompt adds to the stats. Those average the prices, which covers an engine that knows none."""
        counts = Counter({f"saved.{self._work}_tokens": saved_tokens})
        if timing := self._own or self._stored:
            counts[f"priced.{self._work}_tokens"] = tokens
            counts[f"priced.{self._work}_ns"] = round(tokens * timing.token_s * 1e9)
        elif saved_tokens and time.monotonic() > self._next_lookup_s:  # Another engine may have stored one by now.
            self._next_lookup_s = time.monotonic() + _LOOKUP_INTERVAL_S
            threading.Thread(target=self._look_up, daemon=True).start()
        return counts

    def _look_up(self) -> None:
        if texts := self._tiers.get(self._key)[0]:
            self._stored = _Timing(*json.loads(texts[0]))
