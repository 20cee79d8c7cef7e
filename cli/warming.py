"""`cache warm`: encodes every item, and then finds out whether the caches really hold them."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from rich.filesize import decimal

from ..asking.encodings import EncodingRun
from ..asking.items import Item
from ..asking.sources import Sources
from ..cache.keys import Producer
from ..cache.presence import Presence
from ..configs.borrowing import borrowable_encoders
from ..configs.errors import RequestError
from ..pipeline.runner import OnProgress, Result
from ..workers.protocol import PoolConfig
from ..workers.redis_access import RedisAccess
from .encoders import PoolEncoder, ServerEncoder

log = logging.getLogger(__name__)

_SAMPLED_ITEMS = 16


@dataclass(frozen=True)
class Verdict:
    is_warm: bool
    text: str


def warm(sources: Sources, encoder: PoolEncoder | ServerEncoder, show: OnProgress) -> tuple[Result, list[Verdict]]:
    sources = sources.for_model(encoder.kinds)
    run, first, first_bytes = EncodingRun(encoder, encoder.warm, len(sources), show), list[Item](), 0
    spread, stride = list[Item](), -(-len(sources) // _SAMPLED_ITEMS)
    with tempfile.TemporaryFile("w+") as warmed:
        for place, (item, encoding) in enumerate(run.over(sources)):
            if place % stride == 0:
                spread.append(item)
            print(encoding.hash, encoding.tiles, file=warmed)
            if len(first) < _SAMPLED_ITEMS:
                first.append(item)
                first_bytes += encoding.cache_bytes
                if len(first) == _SAMPLED_ITEMS and isinstance(encoder, PoolEncoder):
                    _warn_of_small_caches(first_bytes * len(sources) // len(first), encoder)
        result = Result(run.progress, encoder.run_stats(run.progress.seconds))
        if not first:
            return result, []
        if isinstance(encoder, PoolEncoder) and encoder.has_caches_in_reach:
            return result, list(_look_into_caches(encoder.config, warmed, result.progress.answered))
        return result, [_ask_again(encoder, spread)]


def _warn_of_small_caches(needed_bytes: int, encoder: PoolEncoder) -> None:
    """Early, since the rest of the run may take days."""
    settings = encoder.config.settings
    caps = {"the cache folder": settings.disk_cache_bytes if settings.cache_dir else 0}
    caps["Redis"] = (encoder.start.redis or {}).get("maxmemory", 0) if settings.redis else 0
    for place, cap_bytes in caps.items():
        if 0 < cap_bytes < needed_bytes:
            log.warning("These items need about %s, but %s holds %s.", decimal(needed_bytes), place, decimal(cap_bytes))


def _look_into_caches(config: PoolConfig, warmed: IO[str], total: int) -> Iterator[Verdict]:
    """Each cache by itself, for every tile of every item."""
    settings, lent = config.settings, borrowable_encoders(config.settings, config.precisions)
    producer = Producer.of(config.model.vision_digest, config.model.language_digest, *config.precisions, *lent)

    def verdict(place: str, presence: Presence, cause: str) -> Verdict:
        warmed.seek(0)
        held = sum(
            presence.cached_tiles(producer.item_key("", item), *producer.lent_item_keys("", item)) == int(tiles)
            for item, tiles in map(str.split, warmed)
        )
        if held == total:
            return Verdict(True, f"{place} holds {held} of {total} items.")
        return Verdict(False, f"Not warm: {place} holds {held} of {total} items. {cause}.")

    if settings.redis:
        cause = "It has gone down, or evicted the rest: give it more room or use --detail low"
        yield verdict("Redis", Presence(RedisAccess(settings.redis).tier, None, 0), cause)
    if folder := settings.cache_dir:
        cause = f"Its cap is {decimal(settings.disk_cache_bytes)}: raise PREFILL_POOL_DISK_CACHE_BYTES"
        yield verdict(str(folder), Presence(RedisAccess(None).tier, folder, settings.disk_cache_bytes), cause)


def _ask_again(encoder: PoolEncoder | ServerEncoder, sample: list[Item]) -> Verdict:
    """For caches that only their pool can see. A small Redis loses the first items, and a small folder later ones."""
    held = 0
    for item in sample:
        with contextlib.suppress(RequestError):
            held += not encoder.warm(item).encoded
    if held < len(sample):
        return Verdict(False, f"Not warm: the pool holds {held} of {len(sample)} sampled items. Give it larger caches.")
    return Verdict(True, f"The pool holds {held} of {len(sample)} sampled items.")
