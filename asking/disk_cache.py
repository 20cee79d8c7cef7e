"""The disk cache that `ask` keeps unless it is given another."""

import os
from pathlib import Path

from pydantic import ByteSize

from ..configs.settings import Settings

_DEFAULT_BYTES = ByteSize(10 * 10**9)


def with_user_cache(settings: Settings) -> Settings:
    if settings.cache_dir:
        return settings
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "prefill-pool"
    cap = settings.disk_cache_bytes if "disk_cache_bytes" in settings.model_fields_set else _DEFAULT_BYTES
    return settings.model_copy(update={"cache_dir": folder, "disk_cache_bytes": cap})
