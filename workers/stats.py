"""The stats document."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, get_args

from ..engine.tasks import MissKind, TileSource, TokenSource
from .advice import advice

_TROUBLES = "redis.errors", "redis.kv_blocks_dropped", "disk.errors"  # of the whole pool, whoever met them
_BOUNDS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS_S) + 1)
        self.sum_s = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(_BOUNDS_S, seconds)] += 1
        self.sum_s += seconds

    def buckets(self) -> list[tuple[str, float]]:
        """The cumulative count under each upper bound."""
        return list(zip([*map(str, _BOUNDS_S), "+Inf"], accumulate(self._counts), strict=True))


@dataclass(frozen=True)
class Snapshot:
    counts: Counter[str]  # by dotted name
    running: int
    queued: int
    redis: dict[str, Any] | None  # its INFO, or None while it is down
    startup_s: float
    serving_s: float
    workers: list[dict[str, Any]]
    notices: list[str]
    queue_time: Histogram
    time_to_first_token: Histogram
    uses_redis: bool = True

    @classmethod
    def of_document(cls, stats: dict[str, Any]) -> "Snapshot":
        """A snapshot from a server's stats document. It holds only what `since` needs."""
        redis = stats["redis"]
        info = {"used_memory": redis["bytes"], "maxmemory": redis["max_bytes"], "evicted_keys": redis["evictions"]}
        counts = Counter({name: stats[name.split(".")[0]][name.split(".")[1]] for name in _TROUBLES})
        up, seconds, workers = info if redis["up"] else None, stats["seconds"], stats["workers"]
        startup_s, serving_s = seconds["startup"], seconds["serving"]
        times = Histogram(), Histogram()
        return cls(counts, 0, 0, up, startup_s, serving_s, workers, stats["notices"], *times, redis["in_use"])

    def since(self, start: "Snapshot", own_counts: Counter[str], serving_s: float) -> "Snapshot":
        """One run's share, from the counts of its own requests and a snapshot at its start."""
        encoded_before = {worker["id"]: worker["tiles_encoded"] for worker in start.workers}
        workers = [w | {"tiles_encoded": w["tiles_encoded"] - encoded_before.get(w["id"], 0)} for w in self.workers]
        errors = Counter({name: self.counts[name] - start.counts[name] for name in _TROUBLES})
        return replace(self, counts=own_counts + errors, running=0, queued=0, serving_s=serving_s, workers=workers)

    def document(self) -> dict[str, Any]:
        items = self._group("items", "total", "hits")
        tiles = self._sources("tiles", get_args(TileSource), miss="encoded")
        tokens = self._sources("prompt_tokens", get_args(TokenSource), miss="computed")
        misses = self._group("misses", *get_args(MissKind))
        return {
            "requests": self._group("requests", "completed", "failed")
            | {"running": self.running, "queued": self.queued},
            "items": items | {"hit_rate": _share(items["hits"], items["total"])},
            "tiles": tiles,
            "prompt_tokens": tokens | self._group("prompt_tokens", "text_before_picture"),
            "misses": misses,
            "other_precisions": self._group("other_precisions", "tiles", "answers"),
            "saved": {
                "encoding_s": self._saved_s("encoding", has_hits=tiles["hit_rate"] > 0),
                "prefill_s": self._saved_s("prefill", has_hits=tokens["hit_rate"] > 0),
            },
            "advice": advice(self.counts),
            "templates": self._group("templates", "hits", "misses"),
            "redis": {
                "in_use": self.uses_redis,
                "up": self.redis is not None,
                "errors": self.counts["redis.errors"],
                "kv_blocks_dropped": self.counts["redis.kv_blocks_dropped"],
                "bytes": (self.redis or {}).get("used_memory", 0),
                "max_bytes": (self.redis or {}).get("maxmemory", 0),
                "evictions": (self.redis or {}).get("evicted_keys", 0),
            },
            "disk": self._group("disk", "errors"),
            "seconds": {"startup": round(self.startup_s, 3), "serving": round(self.serving_s, 3)},
            "workers": self.workers,
            "notices": self.notices,
        }

    def _saved_s(self, work: str, has_hits: bool) -> float | None:
        """The compute time that hits saved, or None if nobody has measured what they would have cost."""
        if not (priced_tokens := self.counts[f"priced.{work}_tokens"]):
            return None if has_hits else 0.0
        token_s = self.counts[f"priced.{work}_ns"] / priced_tokens / 1e9
        return round(self.counts[f"saved.{work}_tokens"] * token_s, 6)

    def _group(self, group: str, *names: str) -> dict[str, int]:
        return {name: self.counts[f"{group}.{name}"] for name in names}

    def _sources(self, group: str, sources: tuple[str, ...], miss: str) -> dict[str, float]:
        parts = self._group(group, *sources)
        total = sum(parts.values())
        return {"total": total, **parts, "hit_rate": _share(total - parts[miss], total)}


def _share(part: int, total: int) -> float:
    return part / total if total else 0.0
