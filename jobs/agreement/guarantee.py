"""What `agree` and `recall` promise, and which claims about the open answers must still be proved for that."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from ...configs.errors import SetupError
from ...data.questions import Question
from .audit import Audit, Flags, Integers

CONFIDENCE = 0.95  # that all bounds of a job hold together
_DOUBT_OF_CHOICES = 0.01  # Of the rest, this goes to the bounds for single choices, and the remainder to agreement.
# Unasked, each choice keeps half of its answers. To prove that of a choice that is nowhere to be seen, every row would
# have to be checked. So a choice may lose this share of the rows in any case, up to this many.
_DEFAULT_RECALL, _NEGLIGIBLE_SHARE, _NEGLIGIBLE_ROWS = 0.5, 0.005, 500
_FALSE_SHARE = 0.2  # of a rare choice's answers, that an audit of them leaves in doubt


@dataclass(frozen=True)
class Guarantee:
    agree: float
    recalls: Sequence[Mapping[int, float]]  # for each question, by the place of a choice

    @classmethod
    def of(cls, agree: float | None, recall: Mapping[str, float] | None, questions: Sequence[Question]) -> Self | None:
        """A recall holds for every question that has its choice, in any letter case."""
        if agree is None:
            if recall:
                raise SetupError(
                    "--recall needs --agree, such as 0.95: without it, the model gives every answer itself"
                )
            return None
        if not 0 < agree <= 1:
            raise SetupError(f"agree is {agree}, but must be a share above 0 and up to 1, such as 0.95")
        recalls: list[dict[int, float]] = [{} for _ in questions]
        for name, share in (recall or {}).items():
            if not 0 < share <= 1:
                raise SetupError(f"the recall of {name!r} is {share}, but must be above 0 and up to 1, such as 0.9")
            places = [_place_of(name, question.choices or ()) for question in questions]
            if all(place is None for place in places):
                raise SetupError(f"--recall names {name!r}, which is none of the questions' choices")
            for own, place in zip(recalls, places, strict=True):
                own |= {} if place is None else {place: share}
        return cls(agree, recalls)

    def can_gain(self, rows: int, pilot: int) -> bool:
        """A job that must check most of its rows, even if all agree, gains nothing in practice."""
        least_rate: float = 1 - _doubt_of_agreement(len(self.recalls)) ** (1 / (_allowed(rows, self.agree) + 1))
        return least_rate * rows + pilot < 0.6 * rows


def parse_recalls(texts: Sequence[str]) -> dict[str, float]:
    try:
        return {text[: text.rindex("=")].strip(): float(text.rpartition("=")[2]) for text in texts}
    except ValueError:
        raise SetupError("--recall takes a choice and a share, such as Yes=0.9, and may be repeated") from None


class Claim(NamedTuple):
    """That few open answers of a question are wrong: of all, for lack of a choice, or in giving that choice."""

    kind: Literal["wrong", "missed", "false"]
    choice: int
    audit: Audit

    def concerns(self, given: Integers) -> Flags:
        if self.kind == "wrong":
            return np.ones(len(given), bool)
        return np.asarray((given == self.choice) == (self.kind == "false"))

    def is_broken(self, given: Integers, true: Integers) -> Flags:
        return np.asarray(self.concerns(given) & (true == self.choice if self.kind == "missed" else true != given))


class Tally(NamedTuple):
    """One question's answers, by their choice."""

    open: Integers  # from a cheap look
    sure: Integers  # from the reference


class Bounds(NamedTuple):
    answers: int
    wrong: int  # at most
    given: list[int]  # for each choice
    missed: list[int]  # at most: the rows that the reference gives a choice, and we give another
    found: list[int]  # at least: the rows that both give it


class Proof:
    """The audits of one question."""

    def __init__(self, guarantee: Guarantee, question: int, choices: Sequence[int]) -> None:
        """`choices` has the number of each question's."""
        self._agree, self._recalls = guarantee.agree, guarantee.recalls[question]
        self._wrong = Claim("wrong", 0, Audit(_doubt_of_agreement(len(choices))))
        doubt = _DOUBT_OF_CHOICES / (2 * sum(choices))
        self._missed = [Claim("missed", choice, Audit(doubt)) for choice in range(choices[question])]
        self._false = [Claim("false", choice, Audit(doubt)) for choice in range(choices[question])]
        self.claims = [self._wrong, *self._missed, *self._false]

    def bounds(self, tally: Tally, wrong: int | None = None) -> Bounds:
        """With `wrong`, as they will be once that many is the bound for all wrong answers."""
        unchecked, given = int(tally.open.sum()), (tally.open + tally.sure).tolist()
        wrong = self._wrong.audit.most_wrong(unchecked) if wrong is None else wrong
        missed = [min(wrong, it.audit.most_wrong(unchecked - int(tally.open[it.choice]))) for it in self._missed]
        found = [given[it.choice] - min(wrong, it.audit.most_wrong(int(tally.open[it.choice]))) for it in self._false]
        return Bounds(sum(given), wrong, given, missed, found)

    def unproved(self, tally: Tally, expected: Callable[[Claim], float]) -> Iterator[tuple[Claim, int]]:
        """Each claim that the next round should serve, with the bound to aim at. `expected` guesses a claim's truth."""
        bounds = self.bounds(tally)
        if bounds.wrong > (allowed := _allowed(bounds.answers, self._agree)):
            yield self._wrong, allowed
            bounds = self.bounds(tally, allowed)  # That alone covers a common choice.
        for choice, (given, missed, found) in enumerate(zip(bounds.given, bounds.missed, bounds.found, strict=True)):
            if missed <= self._may_miss(choice, found, bounds.answers):
                continue
            if found < (confirmed := given - math.floor(given * _FALSE_SHARE)):
                yield self._false[choice], given - confirmed
                found = confirmed
            if missed > (allowed := self._may_miss(choice, found, bounds.answers)):
                # Each miss that is caught is one more that is found, and so allows others.
                share = max(_DEFAULT_RECALL, self._recalls.get(choice, 0))
                hoped = self._may_miss(choice, share * (found + expected(self._missed[choice])), bounds.answers)
                yield self._missed[choice], hoped if allowed < hoped < missed else allowed

    def _may_miss(self, choice: int, found: float, answers: int) -> int:
        most = max(found * (1 / _DEFAULT_RECALL - 1), min(answers * _NEGLIGIBLE_SHARE, _NEGLIGIBLE_ROWS))
        if share := self._recalls.get(choice):
            most = min(most, found * (1 / share - 1))
        return math.floor(most + 1e-9)


def _place_of(name: str, choices: Sequence[str]) -> int | None:
    alike = [place for place, choice in enumerate(choices) if choice.casefold() == name.casefold()]
    return choices.index(name) if name in choices else next(iter(alike), None)


def _doubt_of_agreement(questions: int) -> float:
    return (1 - CONFIDENCE - _DOUBT_OF_CHOICES) / questions


def _allowed(answers: int, agree: float) -> int:
    return math.floor(answers * (1 - agree) + 1e-9)
