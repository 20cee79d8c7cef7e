"""Which items to ask about at which detail, so that enough answers equal full detail's. It does no I/O itself."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from blake3 import blake3

from ...configs.settings import Detail
from .audit import GRADES, Audit, Flags, Floats, Integers, Medium, Plan, graded, risks

DETAILS: tuple[Detail, ...] = ("low", "medium", "high")
LOW, MEDIUM, FULL = range(3)
CONFIDENCE = 0.95  # that the bounds of all questions hold together
FAILED = -1  # in place of a choice

_MOST_ROUNDS = 20
_LARGEST_PILOT = 200
_PILOT_LEAN = 0.5  # to the unsure. With more, it would show too little of the sure answers' risk.
# Plans take these shares of the estimated risks, since a step too small can be made up for, and one too large cannot.
_HOPE_IN_MEDIUM, _HOPE_AT_FIRST = 0.5, 0.75
_WORTHWHILE = 0.6  # A job that must check a larger share of its items, even if all agree, gains nothing in practice.


@dataclass(frozen=True)
class Replies:
    """To every question about some items, at one detail."""

    choices: Integers  # [items, questions]
    margins: Floats  # [items, questions]
    tiles: Integers  # [items]
    tokens: Integers  # [items], of the prompt: a measure of cost that suits every family

    @classmethod
    def blank(cls, items: int, questions: int) -> Self:
        shape = items, questions
        return cls(np.full(shape, FAILED), np.zeros(shape), np.zeros(items, np.intp), np.zeros(items, np.intp))


Look = Callable[[Detail, Integers], Replies]  # asks about the items at these places, which ascend


class Outcome(NamedTuple):
    levels: Integers  # for each item, the place in `DETAILS` of the detail that gives its answers
    bounds: list[float]  # for each question, the least share of its answers that equal full detail's
    replies: list[Replies]  # at each detail, about all items; blank where there was no look


def can_gain(pictures: int, questions: int, agree: float) -> bool:
    least_rate: float = 1 - ((1 - CONFIDENCE) / questions) ** (1 / (_allowed(pictures, agree) + 1))
    return least_rate * pictures + _pilot_size(pictures) < _WORTHWHILE * pictures


def draws_for(keys: Iterable[str]) -> Floats:
    """Two uniform numbers for each item. They follow from its key, so that a job that grows keeps its sample."""
    uses, drawn = Counter[str](), bytearray()
    for key in keys:
        uses[key] += 1
        drawn += blake3(f"agree {uses[key]} {key}".encode(errors="backslashreplace")).digest(8)
    return np.asarray(np.frombuffer(drawn, "<u4").reshape(-1, 2) / 2.0**32)


def _allowed(answers: int, agree: float) -> int:
    return math.floor(answers * (1 - agree) + 1e-9)


def _pilot_size(pictures: int) -> int:
    return min(_LARGEST_PILOT, 10 + pictures // 25)


class Cascade:
    """All of an item's questions share one detail. The same replies always lead to the same looks."""

    def __init__(self, look: Look, draws: Floats, questions: int, agree: float) -> None:
        self._ask, self._agree = look, agree
        self._pilot_draws, self._audit_draws = draws.T
        self._levels = np.full(len(draws), LOW)
        self._replies = [Replies.blank(len(draws), questions) for _ in DETAILS]
        self._audits = [Audit((1 - CONFIDENCE) / questions) for _ in range(questions)]

    def run(self, cheap: Flags) -> Outcome:
        """Items that are not `cheap` go straight to full detail."""
        self._look(LOW, cheap)
        pilot = self._pilot()
        self._look(MEDIUM, pilot)
        self._look(FULL, pilot | self._failed())
        # An audit is of fixed answers, so all looks at medium detail come before it.
        self._look(MEDIUM, self._unsure(pilot))
        self._look(FULL, self._failed() & self._open())
        self._sample()
        bounds = [1 - self._most_wrong(question) / max(1, self._answers(question)) for question in self._questions()]
        return Outcome(self._levels, bounds, self._replies)

    def _pilot(self) -> Flags:
        """A first sample, which shows the risks. It leans to the unsure, which are likely to need a closer look."""
        places = np.flatnonzero(~self._failed())
        order = np.log(self._pilot_draws[places] + 1e-12) + _PILOT_LEAN * self._replies[LOW].margins[places].min(1)
        pilot = np.zeros(len(self._levels), bool)
        pilot[places[np.argsort(order, kind="stable")[: _pilot_size(len(places))]]] = True
        return pilot

    def _unsure(self, pilot: Flags) -> Flags:
        """Those that one question needs at medium detail, unless another needs them at full."""
        low, medium, full = self._replies
        wanted, needs_full = np.zeros_like(pilot), np.zeros_like(pilot)
        compared = pilot & (medium.tokens > 0) & (full.tokens > 0)
        for question in self._unproved() if compared.any() else ():
            shares = np.bincount(graded(medium.margins[compared, question]), minlength=GRADES) / compared.sum()
            plan = self._plan(question, Medium(medium.tokens[compared].sum() / full.tokens[compared].sum(), shares))
            grades = graded(low.margins[:, question])
            wanted |= plan.to_medium[grades]
            needs_full |= ~plan.to_medium[grades] & np.isinf(plan.efforts[grades])
        return wanted & ~needs_full & self._open()

    def _sample(self) -> None:
        """Grows until every question has its bound.

        An item is checked at the highest rate that any question asks for. Each audit records that very rate, which was
        fixed before the draw, so one question's checks are fair evidence for the others.
        """
        escaped = np.ones(len(self._levels))  # the probability that each item had of escaping all rounds so far
        for done in range(_MOST_ROUNDS):
            plans = {question: self._plan(question) for question in self._unproved()}
            if not plans:
                return
            if not done:  # The pilot says little of the sure answers, so the first round goes only half the way.
                plans = {question: plan._replace(step=plan.step / 2) for question, plan in plans.items()}
            rates = np.max([plan.rates(self._strata(question)) for question, plan in plans.items()], 0)
            escaped *= 1 - rates
            checked, before = self._open() & (self._audit_draws >= escaped), self._choices()
            self._look(FULL, checked)
            caught = before != self._choices()
            for question, audit in enumerate(self._audits):
                audit.record(plans[question].step if question in plans else 0, rates[caught[:, question]])
        if self._unproved():
            self._look(FULL, self._open())

    def _plan(self, question: int, medium: Medium | None = None) -> Plan:
        full, by_level = self._replies[FULL].choices[:, question], []
        for cheap in self._replies[:FULL]:
            choices, margins = cheap.choices[:, question], cheap.margins[:, question]
            both = (choices != FAILED) & (full != FAILED)
            by_level.append(risks(graded(margins[both]), choices[both] != full[both]))
        counts = np.bincount(self._strata(question)[self._open()], minlength=2 * GRADES)
        allowed = _allowed(self._answers(question), self._agree)
        audit, (at_low, at_medium) = self._audits[question], by_level
        if medium:
            return audit.plan(allowed, counts, np.append(at_low, _HOPE_IN_MEDIUM * at_medium), medium)
        return audit.plan(allowed, counts, np.append(at_low, at_medium) * (1 if audit.steps else _HOPE_AT_FIRST))

    def _look(self, level: int, which: Flags) -> None:
        if which.any():
            for name, values in vars(self._ask(DETAILS[level], np.flatnonzero(which))).items():
                getattr(self._replies[level], name)[which] = values
            self._levels[which] = level

    def _choices(self) -> Integers:
        return np.asarray(np.choose(self._levels[:, None], [replies.choices for replies in self._replies]))

    def _strata(self, question: int) -> Integers:
        low, medium = (graded(replies.margins[:, question]) for replies in self._replies[:FULL])
        return np.where(self._levels == LOW, low, GRADES + medium)

    def _open(self) -> Flags:
        return self._levels < FULL

    def _failed(self) -> Flags:
        return np.asarray((self._choices() == FAILED).any(1))

    def _answers(self, question: int) -> int:
        return int(np.sum(self._choices()[:, question] != FAILED))

    def _most_wrong(self, question: int) -> int:
        return self._audits[question].most_wrong(int(self._open().sum()))

    def _questions(self) -> range:
        return range(len(self._audits))

    def _unproved(self) -> list[int]:
        return [it for it in self._questions() if self._most_wrong(it) > _allowed(self._answers(it), self._agree)]
