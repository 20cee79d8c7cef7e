"""The disk cache that `ask` keeps unless it is given another."""

import contextlib

from pydantic import ByteSize

from ..configs.files import private_folder
from ..configs.settings import Settings
from ..configs.user_cache import user_cache_folder

_DEFAULT_BYTES = ByteSize(10 * 10**9)


def with_user_cache(settings: Settings) -> Settings:
    if settings.cache_dir:
        return settings
    with contextlib.suppress(OSError):  # The cache says what is wrong with its folder when it opens.
        private_folder(user_cache_folder())
    cap = settings.disk_cache_bytes if "disk_cache_bytes" in settings.model_fields_set else _DEFAULT_BYTES
    return settings.model_copy(update={"cache_dir": user_cache_folder(), "disk_cache_bytes": cap})
