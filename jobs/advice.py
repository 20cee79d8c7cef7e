"""Warns, from a sample of the files, of what would waste hours."""

import contextlib
import logging

from pydantic import ByteSize

from ..configs.errors import RequestError
from ..data.row_requests import RowRequests
from ..media.pictures import Picture
from ..pipeline.backends.protocol import Backend
from ..storage.reader import is_local

log = logging.getLogger(__name__)

_SAMPLED_FILES = 32
_SMALL_PIXELS = 512  # along the longer edge: one tile holds all of such a picture


def advise(requests: RowRequests, backend: Backend) -> None:
    """A server's operator chooses its settings, so its clients get no advice."""
    if not backend.session:
        return
    pipeline, settings, count = backend.session.pipeline, backend.session.client.config.settings, len(requests.rows)
    places, sampled_bytes, enlarged = range(0, count, -(-count // _SAMPLED_FILES)), 0, 0
    for place in places:
        row, request = requests.rows[place], requests[place * len(requests.templates) + 1]
        if not request.fault and (is_local(row.url) or row.url.startswith("data:")):  # A download is too slow for this.
            with contextlib.suppress(RequestError):  # Its row will say so.
                prepared = pipeline.prepare(request.route, request.body, request.reader)
                sampled_bytes += pipeline.embedding_bytes(prepared)
                [span] = prepared.tasks[0].prompt.spans
                if row.kind == "image" and span.layout.tiles > 1:
                    enlarged += max(Picture(prepared.media[span.digest], row.name).size) <= _SMALL_PIXELS
    if enlarged > len(places) / 2:
        log.warning("Most of these pictures would fit one tile, but are enlarged to many: --detail low is far quicker.")
    if settings.cache_dir and (needed := sampled_bytes * count // len(places)) > (cap := settings.disk_cache_bytes):
        log.warning(
            "These files need about %s of cache, but its cap is %s. It keeps the first that fit; as for the rest, "
            "a later question will encode them again. Raise PREFILL_POOL_DISK_CACHE_BYTES, or use --detail low.",
            *(ByteSize(size).human_readable(decimal=True, separator=" ") for size in (needed, cap)),
        )
