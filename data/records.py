"""One record a document, from the answers about its pages.

A small model gives a value for any page. So it is asked back whether its own answer is right, which it mostly denies
where it has made that up. Of the pages that pass, the surest has the field.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from .answers import Answer, AnsweredRow
from .questions import Check, Question
from .rows import Row
from .sources.documents import by_document
from .templates import plain_form

_LEAST_EVIDENCE = 0.5
_SENTENCE = re.compile(r"The (?P<subject>[^.:]{1,60}?) (?:is|are|was):? (?P<value>.+)")
_WORD = re.compile(r"\w{3,}")


@dataclass(frozen=True)
class Field(Answer):
    page: int | None = None  # that has it


class Records:
    def __init__(self, questions: Sequence[Question]) -> None:
        self._questions = questions
        self._checked = [place for place, question in enumerate(questions) if not _is_closed(question)]
        checks = [Check.of(questions[place], place) for place in self._checked]
        self.asked = [*(it if _is_closed(it) else it.with_probability() for it in questions), *checks]  # of each page

    def of(self, rows: Iterable[Row], answered: Iterable[AnsweredRow]) -> Iterator[AnsweredRow]:
        """A document of which a limit has left anything unasked has no record."""
        remaining, start = iter(answered), 0
        coming = next(remaining, None)
        for pages in by_document(rows):
            own, start = list[AnsweredRow](), start + len(pages)
            while coming and coming.place < start:
                own.append(coming)
                coming = next(remaining, None)
            if sum(len(page.answers) for page in own) == len(pages) * len(self.asked):
                name, places = pages[0].document, range(len(self._questions))
                yield AnsweredRow(pages[0]._replace(name=name), {at: self._field(at, name, own) for at in places})

    def _field(self, place: int, name: str, pages: Sequence[AnsweredRow]) -> Answer:
        """It fails with any page, since that one may be where it stands."""
        question, answers = self._questions[place], [page.answers[place] for page in pages]
        check = len(self._questions) + self._checked.index(place) if place in self._checked else place
        if error := next((it for page in pages for at in (place, check) if (it := page.answers[at].error)), None):
            return Field(name, answers[0].question, error=error)
        found = [
            (evidence * (answer.probability or 1), page.row.page or 1, evidence, answer)
            for page, answer in zip(pages, answers, strict=True)
            if (evidence := _evidence(question, answer, page.answers[check])) is not None
        ]
        if found:
            _, number, evidence, answer = max(found, key=lambda it: it[0])
            answer = answer if _is_closed(question) else replace(_bare(answer, question), probability=evidence)
            return Field(**vars(replace(answer, file=name)), page=number)
        if denials := [answer for answer in answers if _denies(question, answer)]:
            return replace(min(denials, key=lambda it: it.probability or 0), file=name)
        return Field(name, answers[0].question)


def _is_closed(question: Question) -> bool:
    return bool(question.choices) or (question.json_schema or {}).get("type") == "boolean"


def _denies(question: Question, answer: Answer) -> bool:
    """Such an answer is the document's only if no page has another."""
    is_negative = plain_form(answer.value) == "no" or answer.answer == question.rest
    return _is_closed(question) and answer.answer is not None and is_negative


def _evidence(question: Question, answer: Answer, check: Answer) -> float | None:
    """How likely it is that the page has this answer. None if it is too unlikely."""
    if (answer.value in (None, "") and not answer.cut) or _denies(question, answer):
        return None
    if _is_closed(question):
        can_deny = question.rest or "no" in map(plain_form, question.choices or ["no"])
        return 1 if can_deny or (answer.probability or 0) >= _LEAST_EVIDENCE else None
    evidence = (check.scores or {}).get("Yes", 0)
    return evidence if evidence >= _LEAST_EVIDENCE else None


def _bare(answer: Answer, question: Question) -> Answer:
    """Without the words that only repeat the question, as in "The total is $5."."""
    if question.json_schema is not None or not answer.answer:
        return answer
    text, asked = answer.answer, set(_WORD.findall(answer.question.lower())) - {"the"}
    if (found := _SENTENCE.fullmatch(text)) and asked & set(_WORD.findall(found["subject"].lower())):
        text = found["value"]
    text = text if ". " in text else text.removesuffix(".")
    return replace(answer, answer=text, value=None if answer.cut else text)
