"""A bound on how many of some cheap answers are wrong, from checking a random sample of them at the reference.

It is a test by betting. Every wrong answer, known or not, holds a stake that starts at 1. A round has a `step`, and
checks each open answer with its own probability `rate`, which is above `least = 1 - exp(-step)`. The stake of a wrong
answer that escapes grows by `exp(step)`, and that of one that is caught by `exp(step) * (1 - least / rate)`. That is a
fair bet, so by Ville's inequality the product of all stakes ever reaches `1 / doubt` with a probability of at most
`doubt`. The stakes of those caught are known, and each of the rest holds `exp(sum of steps)`, which bounds their count.

Nothing is assumed of the answers. Steps and rates may follow from all that earlier rounds showed, and the audit may end
at any time.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Flags = NDArray[np.bool_]


@dataclass
class Audit:
    doubt: float  # the probability that its bound is ever wrong
    steps: float = 0.0
    caught: float = 0.0  # the log of the product of those stakes

    def record(self, step: float, rates_of_caught: Floats) -> None:
        self.steps += step
        self.caught += float(np.sum(self.steps + np.log1p(math.expm1(-step) / rates_of_caught)))

    def most_wrong(self, unchecked: int) -> int:
        if not self.steps:
            return unchecked
        return min(unchecked, max(0, math.ceil((-math.log(self.doubt) - self.caught) / self.steps) - 1))

    def lacking(self, allowed: int) -> float:
        """The evidence that is missing for a bound of `allowed`, as the log of a product of stakes."""
        return max(0, -math.log(self.doubt) - self.caught - (allowed + 1) * self.steps)
