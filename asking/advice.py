"""Warns, from a sample of the files, of what would waste hours."""

import contextlib
import logging
from itertools import islice

from pydantic import ByteSize

from ..configs.errors import RequestError
from ..media.pictures import Picture
from ..media.reader import MediaReader, is_local
from ..pipeline.answering import Pipeline
from ..pipeline.bodies import CHAT_URL
from .survey import Survey

log = logging.getLogger(__name__)

_SAMPLED_FILES = 32
_SMALL_PIXELS = 512  # along the longer edge: one tile holds all of such a picture


def advise(survey: Survey, pipeline: Pipeline, reader: MediaReader, cache_bytes: int | None) -> None:
    count, sampled, sampled_bytes, enlarged = len(survey.sources), 0, 0, 0
    reader = reader.for_job()  # The pages of one document share one read.
    for file in islice(survey.sources, 0, None, -(-count // _SAMPLED_FILES)):
        sampled += 1
        if not (is_local(file.url) or file.url.startswith("data:")):  # A download is too slow for a hint.
            continue
        with contextlib.suppress(RequestError):  # its row will say so
            prepared = pipeline.prepare(CHAT_URL, survey.questions[0].body(file.url, file.kind), reader)
            sampled_bytes += pipeline.embedding_bytes(prepared)
            [span] = prepared.tasks[0].prompt.spans
            if file.kind == "image" and span.layout.tiles > 1:
                enlarged += max(Picture(prepared.media[span.digest], file.name).size) <= _SMALL_PIXELS
    if enlarged > sampled / 2:
        log.warning("Most of these pictures would fit one tile, but are enlarged to many: --detail low is far quicker.")
    if cache_bytes and (needed := sampled_bytes * count // sampled) > cache_bytes:
        log.warning(
            "These files need about %s of cache, but its cap is %s. It keeps the first that fit; as for the rest, "
            "a later question will encode them again. Raise PREFILL_POOL_DISK_CACHE_BYTES, or use --detail low.",
            *(ByteSize(size).human_readable(decimal=True, separator=" ") for size in (needed, cache_bytes)),
        )
