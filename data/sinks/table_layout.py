"""A table's columns, and answered rows as its lines: one for each answer, or with `wide` one for each row."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from ...configs.errors import SetupError
from ...pipeline.responses import Json
from ..answers import Answer, AnsweredRow
from ..cells import FLAG, NUMBER, PROBABILITY, TEXT, Cells, Columns, column_type, fields_of
from ..media_note import MediaNote
from ..questions import Question
from ..rows import Row
from ..sources.find import Sources
from ..truth import FOLDER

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
_CUT = _Column("cut", FLAG, lambda answer: None if answer.error or answer.is_empty else answer.cut)
_INTEGER = {"type": "integer"}
_PAGE = _Column("page", _INTEGER, lambda answer: getattr(answer, "page", None))  # of a field that a document has
_QUESTION, _ANSWER, _ERROR, _DETAIL = (
    _Column(name, TEXT, attrgetter(name)) for name in ("question", "answer", "error", "detail")
)

_OfRow = dict[str, tuple[Json, Callable[[Row], object]]]  # columns about the row itself: their types, and their cells
_OF_PAGES: _OfRow = {
    "document": (TEXT, lambda row: row.document if row.is_page else None),
    "page": (_INTEGER, lambda row: row.page or 1 if row.is_page else None),
}
_OF_VIDEOS: _OfRow = {
    "start_s": (NUMBER, lambda row: row.times_s and float(row.times_s[0])),
    "end_s": (NUMBER, lambda row: row.times_s and float(row.times_s[1])),
}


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
        folders: bool = False,
    ) -> None:
        """Without `sources`, it has only the answers' columns. Parquet and Arrow can keep the bytes of media too."""
        self.wide, self.scores, self.questions, self.measure = wide, scores, questions, measure
        self.sources, self.model = sources, ""  # A job names its model once it knows it.
        self.is_per_document = bool(sources and sources.options.per == "document")
        self._extras = [_PAGE] * self.is_per_document + [_DETAIL] * details
        manifests, has_files = (sources.manifests, sources.file_count > 0) if sources else ([], False)
        left_out = {column for manifest in manifests for column in manifest.byte_columns if not keeps_bytes}
        given = sources.columns if sources else {}
        self.columns: Columns = {name: kind for name, kind in given.items() if name not in left_out}
        self.carried, self.names = list(self.columns), names_of(questions, self.columns)  # the manifests' own columns
        media_columns = {tuple(manifest.media_columns) for manifest in manifests}
        self._media_columns = list(min(media_columns)) if len(media_columns) == 1 and not has_files else []
        # A manifest's row becomes several if it has a long video, or if each of its pictures gets a vector.
        may_split = bool(sources and sources.has_videos) or (measure and any(it.has_several for it in manifests))
        has_file = self._media_columns == ["file"] and "file" in self.columns
        needs_file = may_split or (not has_file and (not wide or has_files or left_out))
        self._file = self._add_fixed("file", TEXT) if needs_file else None
        self._of_row: dict[str, Callable[[Row], object]] = {self._file: attrgetter("name")} if self._file else {}
        if sources and wide and not measure:
            self._add_of_row(_OF_PAGES if sources.has_pages and not self.is_per_document else {})
            self._add_of_row(_OF_VIDEOS if sources.has_videos else {})
        self._add_of_row({FOLDER: (TEXT, attrgetter("folder"))} if folders else {})
        if measure:
            self.names = [self._add_fixed(measure.name, measure.kind)]
            self._by_question = [[_Column(self.names[0], measure.kind, attrgetter("value"))]]
            self._error = self._add_fixed("error", TEXT) if measure.can_fail else ""
        elif wide:
            self._by_question = list(map(self._add_question, self.names, questions))
            self._error = self._add_fixed("error", TEXT)
        else:
            choices = dict.fromkeys(choice for question in questions for choice in question.choices or ())
            own = [_QUESTION, _ANSWER, _PROBABILITY, _ERROR, _CUT, *map(_score, choices if scores else ())]
            own += self._extras
            self._by_answer = [column._replace(name=self._add_fixed(column.name, column.kind)) for column in own]

    @property
    def media_note(self) -> MediaNote:
        is_own = self._media_columns and not (self.sources and self.sources.has_segments)
        return MediaNote(
            self._media_columns if is_own else [self._file or ""], self.sources.bases if self.sources else []
        )

    def cells(self, rows: Iterable[AnsweredRow]) -> Iterator[Cells]:
        for row, answers, _ in rows:
            about = {name: row.cells.get(name) for name in self.carried}
            about |= {name: read(row) for name, read in self._of_row.items()}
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
        errors = {self.names[place]: answer.error for place, answer in answers.items() if answer.error}
        if len(errors) == len(answers) and len(set(errors.values())) == 1:  # The fault is the row's.
            return cells | {self._error: errors.popitem()[1]}
        return cells | {self._error: "; ".join(f"{name}: {error}" for name, error in errors.items()) or None}

    def _add_of_row(self, columns: _OfRow) -> None:
        if not columns.keys() <= self.columns.keys():  # An earlier output has them already.
            taken = self.names if self.wide else ()
            self._of_row |= {self._add_fixed(name, kind, taken): read for name, (kind, read) in columns.items()}

    def _add_fixed(self, name: str, kind: Json, taken: Sequence[str] = ()) -> str:
        """The user cannot rename this column, so it gives way to one of theirs."""
        free = name
        while free in self.columns or free in taken:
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
        extras = [_PROBABILITY, *extras] if self.is_per_document and not question.choices else extras
        columns += [extra._replace(name=f"{name}_{extra.name}") for extra in extras + self._extras]
        for column in columns:
            if column.name in self.columns:
                raise SetupError(f"two columns would be named {column.name!r}: give the question {name} another name")
            self.columns[column.name] = column.kind
        return columns


def names_of(questions: Sequence[Question], carried: Iterable[str]) -> list[str]:
    """Those without a name are q1, q2 and so on, or go on from where an earlier output's columns end."""
    numbers = [int(found[1]) for column in carried if (found := re.fullmatch(r"q([0-9]{1,6})(_.*)?", column))]
    is_taken = any(not question.name and number in numbers for number, question in enumerate(questions, 1))
    return [it.name or f"q{number}" for number, it in enumerate(questions, 1 + (max(numbers) if is_taken else 0))]


def _score(choice: str) -> _Column:
    return _Column(f"p_{choice}", PROBABILITY, lambda answer: (answer.scores or {}).get(choice))


def _field_reader(field: str) -> Callable[[Answer], object]:
    return lambda answer: answer.value.get(field) if isinstance(answer.value, dict) else None
