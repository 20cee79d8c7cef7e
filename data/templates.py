"""A question among the others of its job: the cells and earlier answers that it takes in, and when it is asked."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence

from ..configs.errors import SetupError
from .answers import Answer
from .cells import as_text, find_column, listed
from .questions import Check, Question

Tables = Mapping[str, Collection[str]]  # each table's columns, by its name
Earlier = Mapping[int, Answer]  # a row's answers so far, by their questions' places

_NO_ANSWERS: Earlier = {}
_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_NAME = re.compile(r"\w[\w .-]*")  # Other text in braces, such as an example of JSON, is only text.


def templates_of(questions: Sequence[Question], tables: Tables) -> list["Template"]:
    return [Template(question, tables, questions, place) for place, question in enumerate(questions)]


def plain_form(answer: object) -> str:
    """What two spellings of one answer have in common."""
    text = unicodedata.normalize("NFC", " ".join(as_text(answer).split())).casefold().removesuffix(".")
    return {"true": "yes", "false": "no"}.get(text, text)


class Template:
    """Parsed once, so that nothing in a cell or an answer is ever taken for a placeholder."""

    def __init__(self, question: Question, tables: Tables, questions: Sequence[Question] = (), place: int = 0) -> None:
        """`questions` are the job's, with this one at `place`. Without tables, braces mean only their names."""
        self.question, self._place = question, place
        self._names = [it.name or f"q{number}" for number, it in enumerate(questions, 1)]
        self._texts, self._slots = [""], list[str | int]()  # A slot is a column, or an earlier question's place.
        self._parse(tables)
        if isinstance(question, Check):
            self._texts[-1:], self._slots = [f"{self._texts[-1]} Is it ", "?"], [*self._slots, question.subject]
        self.columns = [slot for slot in self._slots if isinstance(slot, str)]
        self._wanted = {self._earlier(name): wanted for name, wanted in question.when.items()}
        for earlier, wanted in self._wanted.items():
            _check_possible(wanted, questions[earlier], self._names[earlier])
        self.needs = sorted({*self._wanted, *(slot for slot in self._slots if isinstance(slot, int))})
        if self._slots and not all(example.text for example in question.examples):
            raise SetupError(f"{question.text!r} differs from row to row, so give each of its examples its own text")
        self._plain = question.model_copy(update={"text": self._texts[0]})

    def is_asked(self, earlier: Earlier) -> bool:
        """`earlier` has all that it needs, and none of them has failed."""
        meets = (_said(earlier[place]) in map(plain_form, wanted) for place, wanted in self._wanted.items())
        return not any(earlier[place].answer is None for place in self.needs) and all(meets)

    def about(self, cells: Mapping[str, object], earlier: Earlier = _NO_ANSWERS) -> Question:
        return self._plain.model_copy(update={"text": self.text_about(cells, earlier)}) if self._slots else self._plain

    def text_about(self, cells: Mapping[str, object], earlier: Earlier = _NO_ANSWERS) -> str:
        """An answer that is not there stays `{NAME}`."""
        text = self._texts[0]
        for slot, after in zip(self._slots, self._texts[1:], strict=True):
            if isinstance(slot, str):
                text += as_text(cells.get(slot)) + after
            elif (answer := earlier.get(slot)) and answer.answer is not None:
                text += (answer.answer if answer.cut else as_text(answer.value)).removesuffix(".") + after
            else:
                text += f"{{{self._names[slot]}}}{after}"
        return text

    def _parse(self, tables: Tables) -> None:
        text, end, columns = self.question.text, 0, {column for own in tables.values() for column in own}
        for match in _BRACES.finditer(text):
            column = find_column(name := match[2] or match[1][1:-1], columns)
            is_answer = not column and find_column(name, self._names[: self._place] + self._names[self._place + 1 :])
            if column or is_answer or (tables and _NAME.fullmatch(name)):
                self._texts[-1] += text[end : match.start()] + (match[1] or "")
                end = match.end()
                if match[2]:
                    self._slots.append(self._earlier(name) if is_answer else _checked(column or name, tables))
                    self._texts.append("")
        self._texts[-1] += text[end:]

    def _earlier(self, name: str) -> int:
        if found := find_column(name, names := self._names[: self._place]):
            return names.index(found)
        before = f"the questions before it are {listed(names)}" if names else "no question comes before it"
        raise SetupError(f"{self.question.text!r} needs the answer to {name!r}, but {before}")


def _said(answer: Answer) -> str:
    return plain_form(answer.answer if answer.cut else answer.value)


def _check_possible(wanted: Sequence[object], question: Question, name: str) -> None:
    for answer in wanted if question.choices else ():
        if plain_form(answer) not in map(plain_form, question.choices or ()):
            raise SetupError(f"when: {answer!r} is none of the choices of {name}: {listed(question.choices or ())}")


def _checked(column: str, tables: Tables) -> str:
    for name, columns in tables.items():
        if column not in columns:
            raise SetupError(
                f"a question has {{{column}}}, but the columns of {name} are {listed(columns)}. "
                f"For the braces themselves, write {{{{{column}}}}}."
            )
    return column
