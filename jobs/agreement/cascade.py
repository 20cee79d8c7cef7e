"""Which rows get which look, so that the guarantee holds at the least cost. It does no I/O itself.

After the pilot, every row gets the first stage that pays. Unsure ones go on to dearer stages, and then a random sample
is checked at the reference until every claim is proved. All of a row's questions share one stage. The same replies
always lead to the same looks.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, cast

import numpy as np

from ...configs.settings import Detail
from .audit import Flags, Floats, Integers
from .guarantee import Bounds, Claim, Guarantee, Proof, Tally
from .pilot import Pilot, predictions
from .plans import GRADES, Plan, Stage, graded, plan, risks, transitions
from .stages import FAILED, LOW, PROBE, STAGES, Embeddings, Look, Replies

_MOST_ROUNDS = 60
# A round checks no more than these rows, or this share of those checked before, so that it corrects the risks.
_SMALLEST_ROUND, _GROWTH = 50, 0.25
# Costs are in prompt tokens, and never in seconds, so that a rerun takes the same looks.
EMBEDDING_TOKENS = 14  # A picture's vector costs as much as these, with their tiles.
_CACHED_SHARE = 0.2  # of a look's cost, that is left if its tiles are cached
_PROBE_SAY = 0.3  # in the margin of a later stage's answer


class Outcome(NamedTuple):
    levels: Integers  # for each row, the place in `STAGES` of the stage that gives its answers
    bounds: list[Bounds]  # for each question
    replies: list[Replies]  # at each stage, about all rows; blank where there was no look
    probed: list[Floats]  # for each question, [rows, choices]: the probe's probabilities, if it was used


class _Rows(NamedTuple):
    """The open rows that a plan is for."""

    places: Integers
    levels: Integers
    weight: float = 1  # how many each stands for


class Cascade:
    def __init__(
        self, look: Look, reference: Detail, guarantee: Guarantee, choices: Sequence[int], audit_draws: Floats
    ) -> None:
        """`choices` has the number of each question's, and `audit_draws` a uniform number for each row."""
        self._ask, self._last, self._choices, self._draws = look, STAGES.index(reference), choices, audit_draws
        self._levels = np.full(len(audit_draws), PROBE)
        self._replies = [Replies.blank(len(audit_draws), len(choices)) for _ in range(self._last + 1)]
        self._proofs = [Proof(guarantee, question, choices) for question in range(len(choices))]
        self._probed = list[Floats]()
        self._has_probe = False

    def run(self, pilot: Pilot, trial: Integers, cheap: Flags, embeddings: Embeddings | None) -> Outcome:
        """Rows that are not `cheap` go straight to the reference. Those of the pilot and the trial audit nothing."""
        self._take_in(pilot)
        if pilot.probes and embeddings:
            self._probe(pilot, embeddings, trial)
        for level in range(LOW, self._last + 1):
            self._look(level, trial)
        self._pilot = np.union1d(pilot.places, trial)
        self._look(self._last, np.flatnonzero(~cheap))
        if (first := self._first_stage(pilot, embeddings)) == PROBE:
            assert embeddings
            self._probe(pilot, embeddings, self._open().places)
        else:
            self._look(first, self._open().places)
        # An audit is of fixed answers, so all cheap looks come before it.
        for level in range(first, self._last):
            failed = (self._levels == level) & (self._replies[level].choices == FAILED).any(1)
            self._look(self._last, np.flatnonzero(failed))
            if level < self._last - 1:
                self._pass_on(level)
        self._sample()
        bounds = [proof.bounds(self._tally(question, self._open())) for question, proof in enumerate(self._proofs)]
        return Outcome(self._levels, bounds, self._replies, self._probed)

    def _take_in(self, pilot: Pilot) -> None:
        self._levels[pilot.places], self._costs = self._last, [0.0]
        self._hard = pilot.places[~pilot.is_random]  # They were picked for that, and would make any grade look risky.
        if pilot.held_out:
            self._replies[PROBE].put(pilot.places, pilot.held_out)
        for detail, replies in pilot.replies.items():
            self._replies[STAGES.index(detail)].put(pilot.places, replies)
            is_cached = 2 * replies.were_cached.sum() > np.count_nonzero(replies.tokens)
            self._costs.append(max(1, replies.tokens.mean()) * (_CACHED_SHARE if is_cached else 1))

    def _first_stage(self, pilot: Pilot, embeddings: Embeddings | None) -> int:
        """The one from which the whole job is expected to cost least, going by the pilot's random rows."""
        rest, costs = self._open().places, {self._last: 1.0}
        if pilot.probes and embeddings and len(rest):
            uncached = 1 - embeddings.cached_share(rest[self._draws[rest].argsort()[:500]])
            self._costs[PROBE] = EMBEDDING_TOKENS * uncached
        for level in range(PROBE if pilot.probes else LOW, self._last):
            self._has_probe, sample = level == PROBE, np.setdiff1d(self._pilot, self._hard)
            if len(sample := sample[(self._replies[level].choices[sample] != FAILED).all(1)]):
                rows = _Rows(sample, np.full(len(sample), level), len(rest) / len(sample))
                later = self._by_row(rows, self._plans(rows, may_go_on=True), "costs").mean()
                costs[level] = self._costs[level] / self._costs[-1] + later
        first = min(costs, key=costs.__getitem__)
        self._has_probe = first == PROBE
        return first

    def _probe(self, pilot: Pilot, embeddings: Embeddings, places: Integers) -> None:
        self._probed, done = [np.zeros((len(self._levels), count), np.float32) for count in self._choices], 0
        for vectors in embeddings.of(places):
            some, replies = places[done : (done := done + len(vectors))], predictions(pilot.probes, vectors)
            self._replies[PROBE].put(some, replies)
            for known, new in zip(self._probed, replies.probabilities, strict=True):
                known[some] = new

    def _pass_on(self, level: int) -> None:
        """A row goes to the dearest stage that any claim wants for it. If that is the reference, the audit takes it."""
        rows = self._open()
        targets = self._by_row(rows, self._plans(rows, may_go_on=True), "targets")
        for later in range(level + 1, self._last):
            self._look(later, rows.places[(rows.levels == level) & (targets == later)])

    def _sample(self) -> None:
        """Grows until every claim is proved.

        A row is checked at the highest rate that any claim asks for. Each audit records that very rate, which was fixed
        before the draw, so one claim's checks are fair evidence for the others.
        """
        escaped = np.ones(len(self._levels))  # the probability that each row had of escaping all rounds so far
        for _ in range(_MOST_ROUNDS):
            if not any(plans := self._plans(rows := self._open(), may_go_on=False)):
                return
            rates = self._by_row(rows, plans, "rates")
            size = max(_SMALLEST_ROUND, _GROWTH * (len(self._levels) - len(rates)))
            rates *= (part := min(1, size / max(1, rates.sum())))
            escaped[rows.places] *= 1 - rates
            is_checked = self._draws[rows.places] >= escaped[rows.places]
            checked = _Rows(rows.places[is_checked], rows.levels[is_checked])
            self._look(self._last, checked.places)
            for question, proof in enumerate(self._proofs):
                given, true = self._given(question, checked)[0], self._replies[-1].choices[checked.places, question]
                steps = {id(claim): -np.log1p(part * np.expm1(-it.step)) for claim, it in plans[question]}
                for claim in proof.claims:
                    claim.audit.record(steps.get(id(claim), 0), rates[is_checked][claim.is_broken(given, true)])
        if any(self._plans(rows := self._open(), may_go_on=False)):
            self._look(self._last, rows.places)

    def _plans(self, rows: _Rows, may_go_on: bool) -> list[list[tuple[Claim, Plan]]]:
        """For each question, a plan for each claim that is not proved yet."""
        plans = []
        for question, proof in enumerate(self._proofs):
            given, strata = self._given(question, rows)
            size = self._last * GRADES
            counts = np.bincount(given * size + strata, minlength=self._choices[question] * size).reshape(-1, size)
            stages = partial(self._stages, question, counts.astype(float) * rows.weight, may_go_on)

            def expected(claim: Claim, stages: partial[list[Stage]] = stages) -> float:
                return float(sum(stage.counts @ stage.risks for stage in stages(claim)))

            unproved = proof.unproved(self._tally(question, rows), expected) if len(rows.places) else ()
            plans.append([(claim, plan(claim.audit, allowed, stages(claim))) for claim, allowed in unproved])
        return plans

    def _stages(self, question: int, counts: Floats, may_go_on: bool, claim: Claim) -> list[Stage]:
        """`counts` is [choices, strata]."""
        own = counts[claim.concerns(np.arange(len(counts)))].sum(0).reshape(-1, GRADES)
        checked = np.flatnonzero(self._levels == self._last)
        true = self._replies[-1].choices[checked, question]
        given = [self._replies[level].choices[checked, question] for level in range(self._last)]
        grades = [self._grades(question, level, checked) for level in range(self._last)]
        is_known = [(choices != FAILED) & (true != FAILED) for choices in given]
        counted = [known & claim.concerns(choices) for known, choices in zip(is_known, given, strict=True)]
        stages, in_pilot, is_typical = [], np.isin(checked, self._pilot), ~np.isin(checked, self._hard)
        for level, which in enumerate(counted):
            onward = {
                later: transitions(grades[level][both], grades[later][both], counted[later][both])
                for later in range(level + 1, self._last)
                if may_go_on and (both := which & in_pilot & is_known[later]).any()
            }
            risk = risks(grades[level][which & is_typical], claim.is_broken(given[level], true)[which & is_typical])
            stages.append(Stage(self._costs[level] / self._costs[-1], own[level], risk, onward))
        return stages

    def _by_row(self, rows: _Rows, plans: list[list[tuple[Claim, Plan]]], field: str) -> Floats:
        """For each row, the largest value of a plan's field among the claims that concern it."""
        values = np.zeros(len(rows.places))
        for question, its_plans in enumerate(plans):
            table = np.zeros((self._choices[question], self._last * GRADES))
            for claim, it in its_plans:
                concerned = claim.concerns(np.arange(len(table)))
                table[concerned] = np.maximum(table[concerned], getattr(it, field).ravel())
            values = np.maximum(values, table[self._given(question, rows)])
        return values

    def _given(self, question: int, rows: _Rows) -> tuple[Integers, Integers]:
        """The rows' choices, and their strata."""
        choices, strata = np.zeros((2, len(rows.places)), np.intp)
        for level in range(self._last):
            places = rows.places[which := rows.levels == level]
            choices[which] = self._replies[level].choices[places, question]
            strata[which] = level * GRADES + self._grades(question, level, places)
        return np.maximum(choices, 0), strata  # A failure waits for its turn to go to the reference.

    def _grades(self, question: int, level: int, places: Integers) -> Integers:
        """A look's answer is surer if the probe agrees with it."""
        own, probe = self._replies[level], self._replies[PROBE]
        margins = own.margins[places, question]
        if level != PROBE and self._has_probe:
            sign = np.where(own.choices[places, question] == probe.choices[places, question], 1, -1)
            margins = (1 - _PROBE_SAY) * margins + _PROBE_SAY * sign * probe.margins[places, question]
        return graded(margins)

    def _tally(self, question: int, rows: _Rows) -> Tally:
        count, sure = self._choices[question], self._replies[-1].choices[:, question]
        unchecked = np.bincount(self._given(question, rows)[0], minlength=count) * rows.weight
        return Tally(unchecked.round().astype(np.intp), np.bincount(sure[sure != FAILED], minlength=count))

    def _open(self) -> _Rows:
        places = np.flatnonzero(self._levels < self._last)
        return _Rows(places, self._levels[places])

    def _look(self, level: int, places: Integers) -> None:
        if len(places):
            self._replies[level].put(places, self._ask(cast(Detail, STAGES[level]), places))
            self._levels[places] = level
