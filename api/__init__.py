"""The public API. Nothing outside this package is public."""

from ..configs.errors import RequestError, SetupError
from ..data.answers import Answer
from ..jobs.convert import Conversion
from ..pipeline.progress import Progress, Result
from .pool import Pool, run
from .stage import AskStage

__all__ = ["Answer", "AskStage", "Conversion", "Pool", "Progress", "RequestError", "Result", "SetupError", "run"]
