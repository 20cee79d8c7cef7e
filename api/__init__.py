"""The public API. Nothing outside this package is public."""

from ..asking.questions import Answer
from ..configs.errors import RequestError, SetupError
from ..pipeline.runner import Progress, Result
from .pool import Pool, run

__all__ = ["Answer", "Pool", "Progress", "RequestError", "Result", "SetupError", "run"]
