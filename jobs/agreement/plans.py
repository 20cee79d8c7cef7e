"""The cheapest way to a bound: which answers go on to a dearer stage, and how many of the rest are checked.

It works on strata, each of which is a grade of sureness at a stage. Its risks are estimates, and the audit trusts none
of them: a poor estimate costs time, and never the guarantee.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .audit import Audit, Flags, Floats, Integers

# An answer's margin is the log of the odds between the two likeliest choices. It is negative if a probe overrules it.
_EDGES = np.array([-0.3, 0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 1, 1.25, 1.5, 1.8, 2.1, 2.5, 3, 3.5, 4, 5, 6.5])
_MARGINS = (np.append(-0.7, _EDGES) + np.append(_EDGES, 9)) / 2
GRADES = len(_MARGINS)

# Each curve falls from its risk at a tie, at its slope, to a floor: the share of answers that are sure and wrong.
# The floors' weights are hopeful, since a later round makes up for too small a sample, and none for too large a one.
_FLOORS = {1e-5: 0.4, 2e-4: 0.2, 0.001: 0.2, 0.005: 0.12, 0.02: 0.05, 0.06: 0.02, 0.15: 0.007, 0.4: 0.002, 0.8: 0.001}
_TIES = {0.001: 0.1, 0.01: 0.1, 0.05: 0.3, 0.1: 0.5, 0.2: 1, 0.3: 1, 0.4: 1, 0.5: 1}
_SHAPES = [(tie, slope) for tie in _TIES for slope in np.geomspace(0.3, 12, 12)]
_FALLS = np.array([2 * tie / (1 + np.exp(slope * _MARGINS)) for tie, slope in _SHAPES])
_CURVES = np.concatenate([floor + (0.999 - floor) * _FALLS for floor in _FLOORS])  # [curves, grades]
_PRIOR = np.log(np.outer(list(_FLOORS.values()), [_TIES[tie] for tie, _ in _SHAPES]).ravel())
_LOG_WRONG, _LOG_RIGHT = np.log(_CURVES), np.log1p(-_CURVES)
_TRUSTED_ERRORS = 10  # A grade's own checks outweigh the curves once they should have shown so many errors.
_NEARBY_GRADES = 2.5  # Answers within about this many grades are taken to fare alike at the next stage.

_STEPS = np.geomspace(0.8, 60, 14)  # as multiples of the step that would do if nothing were caught
_LONGEST_STEP = 3.0
_EFFORTS = np.array([*np.geomspace(1.1, 40, 11), np.inf])  # An answer is checked at the rate 1 - exp(-step * effort).
_PRICES = np.geomspace(0.02, 200, 48)  # of evidence
_SPARE = 0.1  # A plan aims past the bound, or half of all rounds would fall just short of it.


class Stage(NamedTuple):
    """The open answers of one stage that a claim is about, and what would become of them at the later ones."""

    cost: float  # of a look, as a share of the reference's
    counts: Floats  # [grades]
    risks: Floats  # [grades]
    onward: Mapping[int, Floats]  # by a later stage's place: [grades here, grades there], the shares that go to each


class Plan(NamedTuple):
    """Each array is [stages, grades]."""

    step: float
    rates: Floats  # at which answers are checked
    targets: Integers  # the place of the stage that they go on to: their own, or one past the last if all are checked
    costs: Floats  # of all that follows for one of them


def graded(margins: Floats) -> Integers:
    return np.searchsorted(_EDGES, margins, side="right")


def risks(grades: Integers, are_wrong: Flags) -> Floats:
    """How often each grade is wrong, after these answers were checked."""
    wrong, right = (np.bincount(grades[which], minlength=GRADES) for which in (are_wrong, ~are_wrong))
    fit = _PRIOR + _LOG_WRONG @ wrong + _LOG_RIGHT @ right
    weights = np.exp(fit - fit.max())
    expected = weights @ _CURVES / weights.sum()
    return np.asarray((wrong + _TRUSTED_ERRORS) / (wrong + right + _TRUSTED_ERRORS / expected))


def transitions(here: Integers, there: Integers, stays: Flags) -> Floats:
    """`Stage.onward`, from some answers' grades at both stages. One that `stays` is still the claim's concern there."""
    weights = np.exp(-abs(np.arange(GRADES)[:, None] - here) / _NEARBY_GRADES)
    return np.asarray(weights / weights.sum(1, keepdims=True) @ (np.eye(GRADES)[there] * stays[:, None]))


def plan(audit: Audit, allowed: int, stages: Sequence[Stage]) -> Plan:
    """The cheapest plan that can be expected to bring the audit's bound down to `allowed`.

    For each step and each price of evidence, every stratum takes what is cheapest for it, from the last stage back.
    """
    lacking, total = audit.lacking(allowed) + _SPARE, sum(stage.counts.sum() for stage in stages)
    steps = np.minimum(_STEPS * lacking / (allowed + 1), _LONGEST_STEP)[:, None]
    rates = -np.expm1(-steps * _EFFORTS)  # [steps, efforts]
    stakes = rates * (audit.steps + steps + np.log1p(np.expm1(-steps) / rates))  # expected, of one wrong answer
    prices, by_step = _PRICES[:, None] * total / (allowed + 1), np.arange(len(steps))[:, None, None]
    checked, costs, gains = np.zeros((3, len(stages), len(steps), len(prices), GRADES))
    targets = np.zeros(costs.shape, np.intp)
    for place, stage in reversed(list(enumerate(stages))):
        best = (rates[:, None, None] - (prices * stage.risks)[..., None] * stakes[:, None, None]).argmin(-1)
        checked[place] = costs[place] = rates[by_step, best]
        gains[place], targets[place] = (
            stage.risks * stakes[by_step, best],
            np.where(costs[place] < 1, place, len(stages)),
        )
        for later, shares in stage.onward.items():
            cost, gain = stages[later].cost + costs[later] @ shares.T, gains[later] @ shares.T
            pays = cost - prices * gain < costs[place] - prices * gains[place]
            costs[place][pays], gains[place][pays], targets[place][pays] = cost[pays], gain[pays], later
    counts = np.array([stage.counts for stage in stages])
    cost, gain = (np.einsum("lspg,lg->sp", each, counts) for each in (costs, gains))
    cost[(allowed + 1) * steps + gain < lacking] = np.inf
    step, price = np.unravel_index(cost.argmin(), cost.shape)
    if cost[step, price] >= total:
        return Plan(_LONGEST_STEP, np.ones(counts.shape), np.full(counts.shape, len(stages)), np.ones(counts.shape))
    return Plan(float(steps[step, 0]), checked[:, step, price], targets[:, step, price], costs[:, step, price])
