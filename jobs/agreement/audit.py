"""A bound on how many of one question's cheap answers are wrong, from checking a random sample at full detail.

It is a test by betting. Every wrong answer, known or not, holds a stake that starts at 1. A round has a `step`, and
checks each open answer with its own probability `rate`, which is above `least = 1 - exp(-step)`. The stake of a wrong
answer that escapes grows by `exp(step)`, and that of one that is caught by `exp(step) * (1 - least / rate)`. That is a
fair bet, so by Ville's inequality the product of all stakes ever reaches `1 / doubt` with a probability of at most
`doubt`. The stakes of those caught are known, and each of the rest holds `exp(sum of steps)`, which bounds their count.

Nothing is assumed of the answers. Steps and rates may follow from all that earlier rounds showed, and the audit may end
at any time.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_STEPS = np.geomspace(0.8, 8, 12)  # as multiples of the step that would do if nothing were caught
_LONGEST_STEP = 3.0
_EFFORTS = np.array([*np.geomspace(1.1, 12, 11), np.inf])
_PRICES = np.geomspace(0.1, 100, 60)
_SPARE = 0.1  # A plan aims past the bound, or half of all rounds would fall just short of it.
Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Flags = NDArray[np.bool_]

# An answer's margin is the log of the odds between the two likeliest choices. Margins are sorted into grades.
_EDGES = np.array([0.15, 0.3, 0.5, 0.75, 1, 1.25, 1.5, 1.8, 2.1, 2.5, 3, 3.5, 4, 5, 6.5])
_MARGINS = (np.append(0, _EDGES) + np.append(_EDGES, 9)) / 2
GRADES = len(_MARGINS)

# Each curve falls from its risk at a tie, at its slope, to a floor: the share of answers that are sure and wrong.
# The floors' weights are hopeful, since a later round makes up for too small a sample, and none for too large a one.
_FLOORS = {0.001: 0.8, 0.005: 0.12, 0.02: 0.05, 0.06: 0.02, 0.15: 0.007, 0.4: 0.002, 0.8: 0.001}
_SHAPES = [(tie, slope) for tie in (0.05, 0.1, 0.2, 0.3, 0.5, 0.7) for slope in np.geomspace(0.3, 10, 11)]
_FALLS = np.array([2 * tie / (1 + np.exp(slope * _MARGINS)) for tie, slope in _SHAPES])
_CURVES = np.concatenate([floor + (1 - floor) * _FALLS for floor in _FLOORS])  # [curves, grades]
_PRIOR = np.log(np.repeat(list(_FLOORS.values()), len(_SHAPES)))


class Medium(NamedTuple):
    """What a look at medium detail would bring."""

    cost: float  # as a share of full detail's
    shares: Floats  # of its answers, in each grade


class Plan(NamedTuple):
    step: float
    efforts: Floats  # for each grade at low and then at medium detail; infinite where all are checked
    to_medium: Flags  # for each grade at low detail

    def rates(self, strata: Integers) -> Floats:
        return -np.expm1(-self.step * self.efforts[strata])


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

    def plan(self, allowed: int, counts: Integers, risks: Floats, medium: Medium | None = None) -> Plan:
        """The cheapest round that can be expected to bring the bound down to `allowed`.

        `counts` and `risks` are of the open answers in each stratum: a grade at low and then at medium detail.
        For each step and each price of evidence, every stratum takes the effort that is cheapest for it.
        """
        lacking = max(0, -math.log(self.doubt) - self.caught - (allowed + 1) * self.steps) + _SPARE
        steps = np.minimum(_STEPS * lacking / (allowed + 1), _LONGEST_STEP)[:, None]
        rates = -np.expm1(-steps * _EFFORTS)  # [steps, efforts]
        stakes = rates * (self.steps + steps + np.log1p(np.expm1(-steps) / rates))  # expected, of one wrong answer
        prices = _PRICES[:, None] * counts.sum() / (allowed + 1)
        best = (rates[:, None, None] - (prices * risks)[..., None] * stakes[:, None, None]).argmin(-1)
        by_step = np.arange(len(steps))[:, None, None]
        costs, gains = rates[by_step, best], risks * stakes[by_step, best]  # [steps, prices, strata]
        to_medium = np.zeros_like(costs[..., :GRADES], bool)
        if medium:
            cost, gain = (each[..., GRADES:] @ medium.shares[:, None] for each in (costs, gains))
            to_medium = medium.cost + cost - prices * gain < (costs - prices * gains)[..., :GRADES]
            np.copyto(costs[..., :GRADES], medium.cost + cost, where=to_medium)
            np.copyto(gains[..., :GRADES], gain, where=to_medium)
        totals = np.where((allowed + 1) * steps + gains @ counts >= lacking, costs @ counts, np.inf)
        step, price = np.unravel_index(totals.argmin(), totals.shape)
        if totals[step, price] >= counts.sum():
            return Plan(_LONGEST_STEP, np.full(2 * GRADES, np.inf), np.zeros(GRADES, bool))
        return Plan(float(steps[step, 0]), _EFFORTS[best[step, price]], to_medium[step, price])


def margin_of(probabilities: Iterable[float]) -> float:
    *_, second, first = sorted(probabilities)
    return math.log(first / second) if second else math.inf


def graded(margins: Floats) -> Integers:
    return np.searchsorted(_EDGES, margins)


def risks(grades: Integers, differed: Flags) -> Floats:
    """How often each grade is wrong: the mean of the curves, weighted by their fit. A poor guess costs only time."""
    wrong, right = (np.bincount(grades[which], minlength=GRADES) for which in (differed, ~differed))
    fit = _PRIOR + np.log(_CURVES) @ wrong + np.log1p(-_CURVES) @ right
    weights = np.exp(fit - fit.max())
    return np.asarray(weights @ _CURVES / weights.sum())
