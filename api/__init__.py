"""The public API. Nothing outside this package is public."""

from ..configs.errors import RequestError, SetupError
from ..pipeline.runner import Progress
from .pool import Pool, run
from .session import Result

__all__ = ["Pool", "Progress", "RequestError", "Result", "SetupError", "run"]
