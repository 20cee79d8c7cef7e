"""The right answers that the user knows: in a manifest's column, or as the name of each picture's folder."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from ..configs.errors import SetupError
from .cells import FORMULA, as_text, find_column, listed
from .questions import Question
from .rows import Row
from .templates import plain_form

log = logging.getLogger(__name__)

FOLDER = "folder"
_FLAGS = {"1": "yes", "0": "no", "1.0": "yes", "0.0": "no", "y": "yes", "n": "no"}
_LISTED_LABELS = 10


class Truth:
    """One question's."""

    def __init__(self, question: Question, column: str | None) -> None:
        """Without a `column`, it is the folder."""
        self.question, self.column = question, column
        self._choices = {plain_form(choice): choice for choice in question.choices or ()}

    def of(self, row: Row) -> str:
        """Spelled as the choice that it means, if any. Empty where it is not known."""
        label = self.label(row)
        return label and (self.choice(label) or self.question.rest or label)

    def label(self, row: Row) -> str:
        label = as_text(row.cells.get(self.column)).strip() if self.column else row.folder
        return label[1:] if label.startswith("'") and FORMULA.match(label[1:]) else label  # as a CSV of ours guards it

    def choice(self, label: str) -> str | None:
        if label in (self.question.choices or ()):
            return label
        form = plain_form(label)
        near = self._choices.get(_FLAGS.get(form, "")) or self._choices.get(form.replace("_", " "))
        return self._choices.get(form) or near


def truths_of(
    questions: Sequence[Question], names: Sequence[str], given: str | None, columns: Sequence[str], rows: Iterable[Row]
) -> dict[int, Truth]:
    """By the question's place. `given` is for those that name none, as far as its labels fit their choices."""
    truths = {
        place: Truth(question, _column(question.truth or given or "", "" if question.truth else name, columns))
        for place, (question, name) in enumerate(zip(questions, names, strict=True))
        if question.truth or given is not None
    }
    if len({names[place] for place in truths}) < len(truths):
        raise SetupError("two questions have one name, so their scores could not be told apart")
    fitting, strays = Counter[int](), {place: dict[str, None]() for place in truths}
    for row in rows if truths else ():
        for place, truth in truths.items():
            if (label := truth.label(row)) and (not truth.question.choices or truth.choice(label)):
                fitting[place] += 1
            elif label and len(strays[place]) < _LISTED_LABELS:
                strays[place][label] = None
    for place, truth in truths.items():
        labels, question = f"such as {listed(strays[place])}", truth.question
        if not fitting[place]:
            cause = f"none of its labels, {labels}, is one of its choices" if strays[place] else "no row has a label"
            if question.truth or not fitting:
                raise SetupError(f"{names[place]} cannot be scored: {cause}")
            log.warning("%s is not scored: %s.", names[place], cause)
        elif strays[place]:
            counted = f"as {question.rest}" if question.rest else "against it"
            log.warning("Labels that are no choice of %s count %s, %s.", names[place], counted, labels)
    return {place: truth for place, truth in truths.items() if fitting[place]}


def _column(wanted: str, name: str, columns: Sequence[str]) -> str | None:
    """A gallery's corrections to several questions have a column `truth_NAME` for each."""
    if (found := find_column(f"{wanted}_{name}", columns) or find_column(wanted, columns)) or wanted == FOLDER:
        return found
    there = f"the columns are {listed(columns)}" if columns else "there is no manifest"
    raise SetupError(f"the truth is to be in {wanted!r}, but {there}. Name a column, or {FOLDER}")
