"""Tells a user when this installation lacks our own kernels."""

import logging
import os
from functools import cache

from ...configs.errors import SetupError
from ...configs.settings import Settings
from ...kernels.library import usable_builds

log = logging.getLogger(__name__)

_CAUSE = "prefill-pool has no build of its own kernels for this CPU"
_REMEDY = "with a C compiler, on x86-64 Linux with AVX2"


def check_kernels(settings: Settings) -> None:
    """For a pool that is about to start. A cluster's nodes have installations of their own, which it leaves alone."""
    is_local = settings.in_process or not (settings.address or os.environ.get("RAY_ADDRESS"))
    if not is_local or "CPU" not in (settings.device, settings.encoder_device) or usable_builds():
        return
    if settings.precision == "int16":
        raise SetupError(f"precision is int16, but {_CAUSE}: reinstall it {_REMEDY}, or leave precision out")
    if settings.precision in ("auto", "int8"):
        _warn_once()


@cache
def _warn_once() -> None:
    log.warning("%s, so it uses OpenVINO's. It is faster when reinstalled %s.", _CAUSE, _REMEDY)
