"""How often the answers are right, where the user knows the truth."""

import heapq
import math
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ..data.answers import Answer, AnsweredRow
from ..data.cells import as_text
from ..data.rows import Row
from ..data.templates import plain_form
from ..data.truth import Truth
from ..pipeline.responses import Json

_Z = 1.959964  # standard deviations, for 95% confidence
_KEPT_MISTAKES, _SHOWN_MISTAKES = 20, 3
_MAX_PAIRS = 10_000  # of a truth and an answer, since free text has no end of them
_WIDEST_TABLE = 10  # in labels
_FOLDS, _FEWEST_FOR_THRESHOLD = 10, 5  # rows of each choice


class Evaluation:
    def __init__(self, truths: Mapping[int, Truth], names: Sequence[str], empty_is_answer: bool) -> None:
        """An empty answer is a document's word that it lacks the field, and otherwise a question that was skipped."""
        self._scores = {place: _Score(truth) for place, truth in truths.items()}
        self._names, self._empty_is_answer = names, empty_is_answer

    def scoring(self, rows: Iterable[AnsweredRow]) -> Iterator[AnsweredRow]:
        for answered in rows:
            for place, score in self._scores.items():
                if (answer := answered.answers.get(place)) and (self._empty_is_answer or not answer.is_empty):
                    score.add(answered.row, answer)
            yield answered

    def report(self) -> Json:
        return {self._names[place]: score.report() for place, score in self._scores.items()}


class _Score:
    def __init__(self, truth: Truth) -> None:
        self._truth, self._choices = truth, truth.question.choices or ()
        self._rows = self._right = self._failed = 0
        self._pairs, self._mistakes = Counter[tuple[str, str]](), list[tuple[float, int, Json]]()
        self._shares, self._is_first = array("d"), array("b")  # of the first of two choices

    def add(self, row: Row, answer: Answer) -> None:
        if not (true := self._truth.of(row)):
            return
        if answer.error:
            self._failed += 1
            return
        given = as_text(answer.answer if answer.cut else answer.value)
        is_right = given == true if self._choices else plain_form(given) == plain_form(true)
        self._rows, self._right = self._rows + 1, self._right + is_right
        if (pair := (true, true if is_right else given)) in self._pairs or len(self._pairs) < _MAX_PAIRS:
            self._pairs[pair] += 1
        if not is_right:
            mistake = {"file": answer.file, "truth": true, "answer": given, "probability": answer.probability}
            push = heapq.heappush if len(self._mistakes) < _KEPT_MISTAKES else heapq.heappushpop
            push(self._mistakes, (answer.probability or 0, -self._rows, mistake))
        if len(self._choices) == 2 and answer.scores and not answer.detail and true in self._choices:
            self._shares.append(answer.scores[self._choices[0]])
            self._is_first.append(true == self._choices[0])

    def report(self) -> Json:
        confusion = {choice: dict.fromkeys(self._choices, 0) for choice in self._choices[:_WIDEST_TABLE]}
        confusion = confusion if len(self._choices) <= _WIDEST_TABLE else {}
        for (true, given), count in self._pairs.most_common():
            confusion.setdefault(true, {})[given] = count
        report = {
            "question": self._truth.question.text,
            "rows": self._rows,
            "failed": self._failed,
            "accuracy": self._right / self._rows if self._rows else None,
            "interval": wilson_interval(self._right, self._rows),
            "confusion": confusion,
            "mistakes": [mistake for *_, mistake in sorted(self._mistakes, reverse=True)],
        }
        shares, is_first = np.array(self._shares), np.array(self._is_first, bool)
        if min(is_first.sum(), (~is_first).sum()) < _FEWEST_FOR_THRESHOLD:
            return report
        return report | {
            "threshold": best_threshold(shares, is_first),
            "threshold_accuracy": held_out(shares, is_first),
        }


def wilson_interval(right: int, rows: int) -> list[float]:
    middle, spread = right + _Z**2 / 2, _Z * math.sqrt(right * (rows - right) / max(1, rows) + _Z**2 / 4)
    return [max(0, (middle - spread) / (rows + _Z**2)), min(1, (middle + spread) / (rows + _Z**2))]


def best_threshold(shares: NDArray[np.float64], is_first: NDArray[np.bool_]) -> float:
    """The one that gets most rows right, in as few digits as will do. Of equals, it is that in the widest gap."""
    order = shares.argsort()
    edges = np.concatenate([[0], shares[order], [1]])
    gains, gaps = np.concatenate([[0], np.where(is_first[order], -1, 1).cumsum()]), np.diff(edges)
    best = np.lexsort((gaps, gains, gaps > 0))[-1]
    low, high = edges[best : best + 2].tolist()
    rounded = (round((low + high) / 2, digits) for digits in range(1, 17))
    return float(next((it for it in rounded if low < it < high), high))


def held_out(shares: NDArray[np.float64], is_first: NDArray[np.bool_]) -> float:
    """The accuracy where each tenth of the rows gets the threshold that is best for the others."""
    folds, right = np.random.default_rng(0).permutation(len(shares)) % _FOLDS, 0
    for own in (folds == fold for fold in range(_FOLDS)):
        right += int(((shares[own] >= best_threshold(shares[~own], is_first[~own])) == is_first[own]).sum())
    return right / len(shares)


def summary(evaluation: Json) -> Iterator[str]:
    """For a person, a line at a time."""
    for name, it in evaluation.items():
        yield f"{name}: {it['question']}"
        if not it["rows"]:
            yield "  No row has both an answer and a truth."
            continue
        failed = f", and {it['failed']} more failed" if it["failed"] else ""
        low, high = it["interval"]
        yield f"  {it['accuracy']:.1%} right (likely {low:.1%} to {high:.1%}) of {it['rows']} rows{failed}"
        yield from _table(it["confusion"])
        for mistake in it["mistakes"][:_SHOWN_MISTAKES]:
            sure = f" ({mistake['probability']:.0%})" if mistake["probability"] else ""
            yield f"  wrong: {mistake['file']} is {mistake['truth']}, not {mistake['answer'][:60] or 'empty'}{sure}"
        if "threshold" in it:
            judged = f"{it['threshold_accuracy']:.1%} right, judged on rows that it was not fitted on"
            yield f"  threshold = {it['threshold']} would get {judged}"


def _table(confusion: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    answers = list(dict.fromkeys(answer for counts in confusion.values() for answer in counts))
    if max(len(confusion), len(answers)) <= _WIDEST_TABLE and all(len(answer) <= 24 for answer in answers):
        lines = [["truth \\ answer", *(answer or "empty" for answer in answers)]]
        lines += [[true, *(str(counts.get(answer, 0)) for answer in answers)] for true, counts in confusion.items()]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        yield from ("  " + "  ".join(map(str.rjust, line, widths)) for line in lines)
