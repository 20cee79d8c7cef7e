"""How often a cheap answer differs from full detail's, by how sure it was. A poor guess here costs only time."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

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


def margin_of(probabilities: Iterable[float]) -> float:
    *_, second, first = sorted(probabilities)
    return math.log(first / second) if second else math.inf


def graded(margins: Floats) -> Integers:
    return np.searchsorted(_EDGES, margins)


def risks(grades: Integers, differed: Flags) -> Floats:
    """Of each grade, after these answers were checked: the mean of the curves, each weighted by how well it fits."""
    wrong, right = (np.bincount(grades[which], minlength=GRADES) for which in (differed, ~differed))
    fit = _PRIOR + np.log(_CURVES) @ wrong + np.log1p(-_CURVES) @ right
    weights = np.exp(fit - fit.max())
    return np.asarray(weights @ _CURVES / weights.sum())
