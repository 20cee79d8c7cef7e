"""What a job with `agree` is likely to cost, before any answer is known."""

import math
from typing import NamedTuple

from ...configs.settings import Detail
from .guarantee import Guarantee
from .pilot import pilot_size

# For one question at 0.95, as medians of the benchmark in docs/performance.md. By the reference:
_PILOT_COST = {"low": 1.0, "medium": 1.2, "high": 1.5}  # of a row that gets every stage
_COST_AFTER_PROBE = {"low": 0.06, "medium": 0.06, "high": 0.05}  # of a row of a very large job, on average
_COST_WITHOUT_PROBE = {"low": 1.0, "medium": 0.45, "high": 0.25}
_AUDIT_ROWS = 6  # times the square root of all rows


class Forecast(NamedTuple):
    looks: float  # as a share of what asking about each row costs
    embeddings: int = 0  # that are not cached
    embedding_s: float = 0
    why_no_gain: str | None = None


def likely_share(rows: int, reference: Detail, guarantee: Guarantee, has_probe: bool) -> float:
    """Each further question, and a stricter share, leave more rows unsure."""
    strictness = math.sqrt(len(guarantee.recalls)) * 0.05 / (1 - guarantee.agree)
    usual = (_COST_AFTER_PROBE if has_probe else _COST_WITHOUT_PROBE)[reference]
    pilot = pilot_size(rows, reference, has_probe) * _PILOT_COST[reference] / rows
    return min(1, pilot + strictness * (usual + _AUDIT_ROWS / math.sqrt(rows)))
