"""The two errors that users see."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

log = logging.getLogger(__name__)


class SetupError(Exception):
    """Nothing could run: a bad setting, file, model or device."""


class RequestError(Exception):
    """One request failed, with the HTTP status that says whose fault it was."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message, status, code)
        self.message, self.status, self.code = message, status, code

    def __str__(self) -> str:
        return self.message


def as_request_error(error: BaseException) -> RequestError:
    """Any other error is a fault of ours, and is logged."""
    if isinstance(error, RequestError):
        return RequestError(*error.args)  # without the traceback, which holds pixels
    log.error("a request met a fault in prefill-pool", exc_info=error)
    return RequestError(f"internal error: {error!r}", 500, "internal_error")


class Invalid(Protocol):
    """A validation error of pydantic's or FastAPI's."""

    def errors(self) -> Sequence[Any]: ...


def describe(error: Invalid) -> str:
    """Names the first few faulty fields, and leaves out their values, which may be huge or secret."""
    faults = []
    for fault in error.errors()[:3]:
        cause = "unknown or not supported" if fault["type"] == "extra_forbidden" else fault["msg"]
        field = ".".join(map(str, fault["loc"]))
        faults.append(f"{field}: {cause}" if field else cause)
    return "; ".join(faults).replace("Value error, ", "")
