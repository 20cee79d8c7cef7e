"""The public API. Nothing outside this package is public."""

from ..asking.questions import Answer
from ..configs.errors import RequestError, SetupError
from ..pipeline.runner import Progress, Result
from .pool import Pool, run
from .stage import AskStage

__all__ = ["Answer", "AskStage", "Pool", "Progress", "RequestError", "Result", "SetupError", "run"]
