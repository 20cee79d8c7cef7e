"""The disk cache that `ask` keeps unless it is given another."""

import contextlib
import logging
import os
from pathlib import Path

from pydantic import ByteSize

from ..configs.errors import RequestError
from ..configs.settings import Settings
from ..pipeline.answering import Pipeline
from ..pipeline.bodies import CHAT_URL
from ..pipeline.media import MediaReader
from .survey import Survey

log = logging.getLogger(__name__)

_DEFAULT_BYTES = ByteSize(10 * 10**9)
_SAMPLED_FILES = 32


def with_user_cache(settings: Settings) -> Settings:
    if settings.cache_dir:
        return settings
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "prefill-pool"
    cap = settings.disk_cache_bytes if "disk_cache_bytes" in settings.model_fields_set else _DEFAULT_BYTES
    return settings.model_copy(update={"cache_dir": folder, "disk_cache_bytes": cap})


def warn_if_outgrown(survey: Survey, pipeline: Pipeline, reader: MediaReader, cap_bytes: int) -> None:
    """Past the cap, a pass over the folder drops each entry before the next pass comes to it."""
    sample, sampled_bytes = survey.files[:: -(-len(survey.files) // _SAMPLED_FILES)], 0
    for file in sample:
        with contextlib.suppress(RequestError):  # its row will say so
            prepared = pipeline.prepare(CHAT_URL, survey.questions[0].body(file.url, file.kind), reader)
            sampled_bytes += pipeline.embedding_bytes(prepared)
    if (needed := ByteSize(sampled_bytes * len(survey.files) // len(sample))) > cap_bytes:
        log.warning(
            "These files need about %s of cache, but its cap is %s, so a later question will encode them again. "
            "Raise PREFILL_POOL_DISK_CACHE_BYTES, use --detail low, or ask all questions in one run.",
            *(ByteSize(size).human_readable(decimal=True, separator=" ") for size in (needed, cap_bytes)),
        )
