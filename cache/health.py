"""What users should know about the caches' troubles. Pure: it is told the time."""

from collections import Counter

_DOWN = "Redis is down or too slow. Work goes on without it, and uses it again when it returns."
_TROUBLES = {  # by the workers' count that shows each
    "redis.unreachable": _DOWN,
    "redis.refused": "Redis refuses commands, as it does when full and unable to evict. Work goes on without them.",
    "redis.damaged": "Redis holds damaged values. They are computed again.",
    "redis.kv_blocks_late": "Redis takes KV more slowly than it is made. Other workers will prefill some of it again.",
    "disk.errors": "The cache folder is full, failing or holds damaged files. Work goes on without them.",
}
_SHOWN_FOR_S = 10.0  # after the last sign of a trouble


class CacheHealth:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._seen_at_s: dict[str, float] = {}

    def observe(self, counts: Counter[str], redis_is_up: bool, now_s: float) -> None:
        self._seen_at_s |= {text: now_s for name, text in _TROUBLES.items() if counts[name] > self._counts[name]}
        self._counts = counts
        if not redis_is_up:
            self._seen_at_s[_DOWN] = now_s
        self._seen_at_s = {text: at_s for text, at_s in self._seen_at_s.items() if now_s - at_s < _SHOWN_FOR_S}

    @property
    def notices(self) -> list[str]:
        return list(self._seen_at_s)
