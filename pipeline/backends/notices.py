"""Tells a user about precisions: when int8 would pay, when it would not, and when our own kernels are missing."""

import logging
from functools import cache

from ...configs.errors import SetupError
from ...configs.settings import Settings, is_int8
from ...kernels.library import usable_builds
from ...workers.protocol import PoolConfig
from ..progress import Progress

log = logging.getLogger(__name__)

_LONG_RUN_S = 600
_TELLING_ANSWERS = 8  # Fewer say little about a run's length or its hits.
_CAUSE = "prefill-pool has no build of its own kernels for this CPU"
_REMEDY = "with a C compiler, on x86-64 Linux with AVX2"


def warn_if_int8_is_unused(config: PoolConfig) -> None:
    if config.settings.precision == "int8" and not is_int8(config.precisions.encoder):
        log.warning(
            "int8 gains only on an x86 CPU with VNNI, under Linux, which not every encoder has. Encoding in %s.",
            config.precisions.encoder,
        )


class Int8Hint:
    """Mentions int8 once, if a run proves long and cold and nobody chose a precision."""

    def __init__(self, config: PoolConfig) -> None:
        self._is_due = config.offers_int8 and config.settings.precision == "auto"

    def watch(self, progress: Progress) -> None:
        if self._is_due and _is_long_and_cold(progress):
            self._is_due = False
            log.warning(
                "This CPU encodes faster with --precision int8. That changes a few unsure answers, "
                "and a run that takes it up starts afresh."
            )


def _is_long_and_cold(progress: Progress) -> bool:
    """Eight questions about each new picture still spend most of their time in the encoder."""
    is_cold = progress.tiles_encoded > 0 and 8 * progress.tiles_encoded >= progress.tiles
    return progress.answered >= _TELLING_ANSWERS and is_cold and (progress.seconds_left or 0) >= _LONG_RUN_S


def check_kernels(settings: Settings) -> None:
    """For a pool that is about to start. A cluster's nodes have installations of their own, which it leaves alone."""
    if not settings.is_on_this_machine or "CPU" not in (settings.device, settings.encoder_device) or usable_builds():
        return
    if settings.precision == "int16":
        raise SetupError(f"precision is int16, but {_CAUSE}: reinstall it {_REMEDY}, or leave precision out")
    if settings.precision in ("auto", "int8"):
        _warn_once()


@cache
def _warn_once() -> None:
    log.warning("%s, so it uses OpenVINO's. It is faster when reinstalled %s.", _CAUSE, _REMEDY)
