"""Says why a tile had to be encoded."""

import json
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ..cache.record import Record, Variant
from ..cache.redis_tier import RedisTier
from ..cache.schema.keys import Producer, canonical, digest, file_id
from ..configs.settings import Detail, Precision, Settings
from ..models.layout import Kind, Tiling
from ..models.registry import Model
from .tasks import MissKind, Span

CUSTOM_DETAIL = "custom"  # of a tiling that a request's own options made
_MAX_NAME_LENGTH = 100
_ROUND_SIZES = [int(step * 10**power) for power in range(3, 18) for step in (1, 1.5, 2, 3, 4, 5, 6, 8)]

RoomSetting = Literal["disk_cache_bytes", "maxmemory", "private_redis_bytes", "memory_cache_bytes", "redis_lifetime_s"]


class Miss(NamedTuple):
    """Why a tile was missing. The particulars become part of a count's name, so they come from a small set."""

    kind: MissKind
    room: tuple[int, RoomSetting] | None = None  # if lost: the further bytes that would have kept it, and where
    differences: tuple[tuple[str, str, str], ...] = ()  # if under other settings: a name, its value then, and now

    @property
    def text(self) -> str:
        return canonical(self)

    @classmethod
    def parse(cls, text: str) -> "Miss":
        kind, room, differences = json.loads(text)
        return cls(kind, room and tuple(room), tuple(map(tuple, differences)))

    def counts(self) -> Counter[str]:
        """What one tile adds to the stats."""
        return Counter([f"misses.{self.kind}", f"causes.{self.text}"])


class MissExplainer:
    def __init__(
        self,
        model: Model,
        producer: Producer,
        precision: Precision,
        settings: Settings,
        record: Record,
        redis: RedisTier,
    ) -> None:
        self._family, self._record, self._redis = model.family, record, redis
        name = (model.id.source if model.id.commit else Path(model.id.source).name)[-_MAX_NAME_LENGTH:]
        self._own = Variant(producer.encoder[:8], "", name, model.weights.format, precision, "")
        self._lenders = {lender[:8] for lender in producer.lenders}
        self._room: RoomSetting = "memory_cache_bytes"
        if settings.cache_dir:
            self._room = "disk_cache_bytes"
        elif redis.exists:
            self._room = "maxmemory" if settings.redis else "private_redis_bytes"

    def explain(self, salt: str, span: Span) -> Miss:
        """Why the cache lacks a tile of this item."""
        now, history = self._variant(span.tiling), self._record.history(file_id(salt, span.checksum))
        if self._redis.exists and not self._redis.up:
            return Miss("cache_down")
        oldest_first = sorted(history.bytes_since.items(), key=lambda pair: -pair[1])
        earlier = {self._as_own(then): size for then, size in oldest_first}
        if same := [size for then, size in earlier.items() if (then.encoder, then.tiling) == (now.encoder, now.tiling)]:
            # Whatever pushed it out was either in the cache already, or has been stored since.
            room = "redis_lifetime_s" if self._room == "maxmemory" and self._redis.is_kvrocks else self._room
            return Miss("lost", room=(next(size for size in _ROUND_SIZES if size >= min(same)), room))
        if earlier:
            nearest = min(earlier, key=lambda then: (len(_differences(then, now)), earlier[then]))
            return Miss("other_settings", differences=_differences(nearest, now))
        return Miss("unknown" if history.has_gaps else "new")

    def note_stored(self, salt: str, span: Span, size_bytes: int) -> None:
        """Records an item. It must be whole, or a worker that is still encoding a part would take that for lost."""
        self._record.add(file_id(salt, span.checksum), self._variant(span.tiling), size_bytes)

    def _as_own(self, then: Variant) -> Variant:
        """A lender's tile would have been a hit, so its precision explains no miss."""
        return self._own._replace(tiling=then.tiling, detail=then.detail) if then.encoder in self._lenders else then

    def _variant(self, tiling: Tiling) -> Variant:
        kind: Kind = "video" if tiling.fps else "image"
        details = (name for name in get_args(Detail)[::-1] if self._family.tiling(kind, Tiling(), name) == tiling)
        return self._own._replace(tiling=digest(canonical(tiling.options))[:8], detail=next(details, CUSTOM_DETAIL))


def _differences(then: Variant, now: Variant) -> tuple[tuple[str, str, str], ...]:
    found: list[tuple[str, str, str]] = []
    if then.encoder != now.encoder:
        values = ((name, getattr(then, name), getattr(now, name)) for name in ("model", "weights", "precision"))
        # Another revision has the same name, and only its digest tells it apart.
        revisions = ("model", f"{then.model} ({then.encoder})", f"{now.model} ({now.encoder})")
        found = [(name, old, new) for name, old, new in values if old != new] or [revisions]
    # Another model cuts a file in its own way at the same detail.
    if then.tiling != now.tiling and (then.detail != now.detail or not found):
        found.append(("detail", then.detail, now.detail))
    return tuple(found)
