"""A table's columns, and answered rows as its lines: one for each answer, or with `wide` one for each row."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ...configs.errors import SetupError
from ...pipeline.responses import Json
from ..answers import Answer, AnsweredRow
from ..cells import FLAG, PROBABILITY, TEXT, Cells, Columns, column_type, fields_of
from ..media_note import MediaNote
from ..questions import Question
from ..sources.find import Sources

log = logging.getLogger(__name__)


class _Column(NamedTuple):
    name: str
    kind: Json
    read: Callable[[Answer], object]


class Measure(NamedTuple):
    """A column in place of a question's: a vector, or a score. Each answer has it as its `value`."""

    name: str
    kind: Json
    can_fail: bool = False  # whether failed rows are written, with the column `error`


_PROBABILITY = _Column("probability", PROBABILITY, attrgetter("probability"))
_CUT = _Column("cut", FLAG, lambda answer: None if answer.error else answer.cut)
_QUESTION, _ANSWER, _ERROR, _DETAIL = (
    _Column(name, TEXT, attrgetter(name)) for name in ("question", "answer", "error", "detail")
)


class TableLayout:
    def __init__(
        self,
        sources: Sources | None,
        questions: Sequence[Question],
        wide: bool,
        scores: bool,
        keeps_bytes: bool = False,
        details: bool = False,
        measure: Measure | None = None,
    ) -> None:
        """Without `sources`, it has only the answers' columns. Parquet and Arrow can keep the bytes of media too."""
        self.wide, self.scores, self.questions, self.measure = wide, scores, questions, measure
        self._details = [_DETAIL] * details
        manifests, has_files = (sources.manifests, sources.file_count > 0) if sources else ([], False)
        left_out = {manifest.media_column for manifest in manifests if manifest.holds_bytes and not keeps_bytes}
        given = sources.columns if sources else {}
        self.columns: Columns = {name: kind for name, kind in given.items() if name not in left_out}
        self.carried = list(self.columns)  # the manifests' own
        media_columns = {manifest.media_column for manifest in manifests}
        has_file = not has_files and "file" in self.columns and media_columns == {"file"}
        needs_file = not has_file and (not wide or has_files or left_out)
        self._file = self._add_fixed("file", TEXT) if needs_file else None
        media_column = min(media_columns) if len(media_columns) == 1 and not has_files else self._file
        self.media_note = MediaNote(media_column or "", sources.bases if sources else [])
        if measure:
            self._names = [self._add_fixed(measure.name, measure.kind)]
            self._by_question = [[_Column(self._names[0], measure.kind, attrgetter("value"))]]
            self._error = self._add_fixed("error", TEXT) if measure.can_fail else ""
        elif wide:
            self._names = _names(questions, self.carried)
            self._by_question = list(map(self._add_question, self._names, questions))
            self._error = self._add_fixed("error", TEXT)
        else:
            choices = dict.fromkeys(choice for question in questions for choice in question.choices or ())
            own = [_QUESTION, _ANSWER, _PROBABILITY, _ERROR, _CUT, *map(_score, choices if scores else ())]
            own += self._details
            self._by_answer = [column._replace(name=self._add_fixed(column.name, column.kind)) for column in own]

    def cells(self, rows: Iterable[AnsweredRow]) -> Iterator[Cells]:
        for row, answers in rows:
            about = {name: row.cells.get(name) for name in self.carried}
            about |= {self._file: row.name} if self._file else {}
            if self.wide:
                yield about | self._wide_cells(answers)
            else:
                for answer in answers.values():
                    yield about | {column.name: column.read(answer) for column in self._by_answer}

    def _wide_cells(self, answers: dict[int, Answer]) -> Cells:
        cells = {
            column.name: column.read(answers[place]) if place in answers else None
            for place, columns in enumerate(self._by_question)
            for column in columns
        }
        if not self._error:
            return cells
        errors = {self._names[place]: answer.error for place, answer in answers.items() if answer.error}
        if len(errors) == len(answers) and len(set(errors.values())) == 1:  # The fault is the row's.
            return cells | {self._error: errors.popitem()[1]}
        return cells | {self._error: "; ".join(f"{name}: {error}" for name, error in errors.items()) or None}

    def _add_fixed(self, name: str, kind: Json) -> str:
        """The user cannot rename this column, so it gives way to one of theirs."""
        free = name
        while free in self.columns:
            free = f"ask_{free}"
        if free != name:
            log.warning("There is a column %r already, so that of ask is named %r.", name, free)
        self.columns[free] = kind
        return free

    def _add_question(self, name: str, question: Question) -> list[_Column]:
        kind = column_type(question.json_schema) if question.json_schema is not None else None
        if kind is None:
            columns = [_Column(name, TEXT, _ANSWER.read)]
        elif fields := fields_of(kind):
            columns = [_Column(f"{name}_{field}", fields[field], _field_reader(field)) for field in fields]
        else:
            columns = [_Column(name, kind, attrgetter("value"))]
        extras = [_PROBABILITY, *map(_score, question.choices if self.scores else ())] if question.choices else [_CUT]
        columns += [extra._replace(name=f"{name}_{extra.name}") for extra in extras + self._details]
        for column in columns:
            if column.name in self.columns:
                raise SetupError(f"two columns would be named {column.name!r}: give the question {name} another name")
            self.columns[column.name] = column.kind
        return columns


def _names(questions: Sequence[Question], carried: Sequence[str]) -> list[str]:
    """Those without a name are q1, q2 and so on, or go on from where an earlier output's columns end."""
    numbers = [int(found[1]) for column in carried if (found := re.fullmatch(r"q([0-9]{1,6})(_.*)?", column))]
    is_taken = any(not question.name and number in numbers for number, question in enumerate(questions, 1))
    return [it.name or f"q{number}" for number, it in enumerate(questions, 1 + (max(numbers) if is_taken else 0))]


def _score(choice: str) -> _Column:
    return _Column(f"p_{choice}", PROBABILITY, lambda answer: (answer.scores or {}).get(choice))


def _field_reader(field: str) -> Callable[[Answer], object]:
    return lambda answer: answer.value.get(field) if isinstance(answer.value, dict) else None
