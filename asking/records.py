"""Findings as the rows of a table: one row an answer, or with `wide` one row an item."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ..configs.errors import SetupError
from ..pipeline.responses import Json
from .cells import FLAG, PROBABILITY, TEXT, Columns, Row
from .questions import Answer, Question
from .schemas import column_type, fields_of
from .sources import Sources
from .survey import Finding

log = logging.getLogger(__name__)


class _Column(NamedTuple):
    name: str
    kind: Json
    read: Callable[[Answer], object]


_PROBABILITY = _Column("probability", PROBABILITY, attrgetter("probability"))
_CUT = _Column("cut", FLAG, lambda answer: None if answer.error else answer.cut)
_QUESTION, _ANSWER, _ERROR, _DETAIL = (
    _Column(name, TEXT, attrgetter(name)) for name in ("question", "answer", "error", "detail")
)


class Records:
    def __init__(
        self,
        sources: Sources,
        questions: Sequence[Question],
        wide: bool,
        scores: bool,
        parquet: bool = False,
        details: bool = False,
    ) -> None:
        """Parquet has room for the bytes of media too."""
        self.wide, self.scores, self.questions = wide, scores, questions
        self._details = [_DETAIL] * details
        left_out = {manifest.media_column for manifest in sources.manifests if manifest.holds_bytes and not parquet}
        self.columns: Columns = {name: kind for name, kind in sources.columns.items() if name not in left_out}
        self.carried = list(self.columns)  # the manifests' own
        has_file = not sources.files and "file" in self.columns
        has_file &= all(manifest.media_column == "file" for manifest in sources.manifests)
        needs_file = not has_file and (not wide or sources.files or left_out)
        self._file = self._add_fixed("file", TEXT) if needs_file else None
        if wide:
            self._names = [question.name or f"q{number}" for number, question in enumerate(questions, 1)]
            self._by_question = list(map(self._add_question, self._names, questions))
            self._error = self._add_fixed("error", TEXT)
        else:
            choices = dict.fromkeys(choice for question in questions for choice in question.choices or ())
            own = [_QUESTION, _ANSWER, _PROBABILITY, _ERROR, _CUT, *map(_score, choices if scores else ())]
            own += self._details
            self._by_answer = [column._replace(name=self._add_fixed(column.name, column.kind)) for column in own]

    def rows(self, findings: Iterable[Finding]) -> Iterator[Row]:
        for item, answers in findings:
            about = {name: item.cells.get(name) for name in self.carried}
            about |= {self._file: item.name} if self._file else {}
            if self.wide:
                yield about | self._wide_cells(answers)
            else:
                for answer in answers.values():
                    yield about | {column.name: column.read(answer) for column in self._by_answer}

    def _wide_cells(self, answers: dict[int, Answer]) -> Row:
        cells = {
            column.name: column.read(answers[place]) if place in answers else None
            for place, columns in enumerate(self._by_question)
            for column in columns
        }
        errors = {self._names[place]: answer.error for place, answer in answers.items() if answer.error}
        if len(errors) == len(answers) and len(set(errors.values())) == 1:  # The fault is the item's.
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


def _score(choice: str) -> _Column:
    return _Column(f"p_{choice}", PROBABILITY, lambda answer: (answer.scores or {}).get(choice))


def _field_reader(field: str) -> Callable[[Answer], object]:
    return lambda answer: answer.value.get(field) if isinstance(answer.value, dict) else None
