"""`cache warm`: encodes every row, and then finds out whether the caches really hold them."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

from rich.filesize import decimal

from ..cache.inventory import Presence
from ..cache.schema.keys import Producer
from ..configs.borrowing import borrowable_encoders
from ..configs.errors import RequestError
from ..data.row_requests import job_reader
from ..data.rows import Row
from ..data.sources.find import SourceOptions, Sources
from ..pipeline.backends.protocol import Backend
from ..pipeline.bodies import ENCODE_URL
from ..pipeline.progress import Meter, OnProgress, Result
from ..workers.protocol import PoolConfig
from ..workers.redis_access import RedisAccess
from .backends import OpenBackend
from .encode import encode, encode_body, for_one_pass

log = logging.getLogger(__name__)

_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Verdict:
    is_warm: bool
    text: str


def warm(
    given: Sequence[str], options: SourceOptions, open_backend: OpenBackend, on_progress: OnProgress | None = None
) -> tuple[Result, list[Verdict]]:
    sources = Sources(given, options, is_one_pass=True)
    backend = open_backend(sources.is_small_job, for_one_pass)
    sources.check_taken(backend.model.kinds)
    meter, stride = Meter(backend, on_progress, len(sources)), -(-len(sources) // _SAMPLED_ROWS)
    first, spread, count = list[Row](), list[Row](), 0
    with tempfile.TemporaryFile("w+") as warmed, contextlib.closing(encode(sources, backend, meter)) as responses:
        for count, (row, response) in enumerate(((row, it) for row, it in responses if it), 1):
            [item] = response["prefill_pool"]["items"]
            print(item["hash"], item["tiles"], file=warmed)
            spread += [row] * ((count - 1) % stride == 0)
            first += [row] * (count <= _SAMPLED_ROWS)
            if count == _SAMPLED_ROWS:
                _warn_of_small_caches(first, len(sources), backend)
        result = meter.result(answered=count, failed=len(sources) - count)
        config = backend.session and backend.session.client.config
        # A cluster has a cache folder on each node, and a named pool may have a Redis that only it knows.
        if count and config and not (config.settings.pool or (config.settings.cache_dir and config.settings.address)):
            return result, list(_look_into_caches(config, warmed, count))
        return result, [_ask_again(backend, spread)] if count else []


def _warn_of_small_caches(sample: list[Row], rows: int, backend: Backend) -> None:
    """Early, since the rest of the job may take days."""
    if not backend.session:
        return
    pipeline, client, reader = backend.session.pipeline, backend.session.client, job_reader()
    prepared = (pipeline.prepare(ENCODE_URL, encode_body(row, backend), row.reader(reader)) for row in sample)
    with contextlib.suppress(RequestError):  # A file has gone meanwhile.
        needed_bytes = sum(map(pipeline.embedding_bytes, prepared)) * rows // len(sample)
        settings = client.config.settings
        caps = {"the cache folder": settings.disk_cache_bytes if settings.cache_dir else 0}
        caps["Redis"] = (client.snapshot().redis or {}).get("maxmemory", 0) if settings.redis else 0
        for place, cap in caps.items():
            if 0 < cap < needed_bytes:
                log.warning("These items need about %s, but %s holds %s.", decimal(needed_bytes), place, decimal(cap))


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


def _ask_again(backend: Backend, sample: list[Row]) -> Verdict:
    """For caches that only their pool can see. A small Redis loses the first items, and a small folder later ones."""
    responses = (response for row in sample for _, response in encode([row], backend))
    held = sum(not response["prefill_pool"]["items"][0]["encoded"] for response in responses if response)
    if held < len(sample):
        return Verdict(False, f"Not warm: the pool holds {held} of {len(sample)} sampled items. Give it larger caches.")
    return Verdict(True, f"The pool holds {held} of {len(sample)} sampled items.")
