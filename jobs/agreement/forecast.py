"""What a job with `agree` is likely to cost, before any answer is known."""

import math
from typing import NamedTuple

from ...configs.settings import Detail
from .guarantee import Guarantee
from .pilot import pilot_size

# These follow the medians of the benchmark in docs/performance.md, which is of one question at 0.95. By the reference:
_PILOT_COST = {"low": 1.0, "medium": 1.2, "high": 1.5}  # of a row that gets every stage
_FIRST_LOOK_COST = {"low": 1.0, "medium": 0.23, "high": 0.1}  # which every row gets if there is no probe
_LATER_LOOKS, _FALL = 3, -0.31  # The later looks cost so much a row, times the number of rows to this power.


class Forecast(NamedTuple):
    looks: float  # as a share of what asking about each row costs
    embeddings: int = 0  # that are not cached
    embedding_s: float = 0
    why_no_gain: str | None = None


def likely_share(rows: int, reference: Detail, guarantee: Guarantee, has_probe: bool) -> float:
    """Each further question, and a stricter share, leave more rows unsure."""
    strictness = math.sqrt(len(guarantee.recalls)) * 0.05 / (1 - guarantee.agree)
    pilot = pilot_size(rows, reference, has_probe) * _PILOT_COST[reference] / rows
    later = strictness * _LATER_LOOKS * math.pow(rows, _FALL)
    return min(1, pilot + (0 if has_probe else _FIRST_LOOK_COST[reference]) + later)
