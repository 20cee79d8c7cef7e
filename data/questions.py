"""A question: as users give it, with `{column}` filled in, and as the body of a request."""

import csv
import json
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from ..configs.errors import SetupError, describe
from ..configs.files import read_toml
from ..configs.settings import Detail
from ..models.layout import Kind
from ..pipeline.formats import MAX_CHOICES
from ..pipeline.responses import Json
from .cells import as_text, find_column, listed

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_BRACES = re.compile(r"\{(\{[^{}]+\})\}|\{([^{}]+)\}")
_NAME = re.compile(r"\w[\w .-]*")  # Other text in braces, such as an example of JSON, is only text.


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, populate_by_name=True)

    text: Text
    choices: Annotated[tuple[Text, ...], Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    other: Text | None = None  # the choice that stands for all that the rest do not cover, whatever its name
    max_tokens: PositiveInt | None = None
    name: Text | None = None  # of its column in a wide table
    json_schema: dict[str, JsonValue] | None = Field(default=None, alias="schema")  # pydantic has taken `schema`
    system: Text | None = None
    _record_type: type[BaseModel] | None = PrivateAttr(None)

    def __hash__(self) -> int:
        return hash((self.text, self.choices, self.name))

    @field_validator("choices")
    @classmethod
    def _refuse_repeats(cls, choices: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if choices and len(set(choices)) < len(choices):
            raise ValueError(f"{max(choices, key=choices.count)!r} is there twice")
        return choices

    @model_validator(mode="wrap")
    @classmethod
    def _describe_record(cls, fields: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        schema = fields.get("schema") if isinstance(fields, Mapping) else None
        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            return validate(fields)
        question = validate({**fields, "schema": schema.model_json_schema()})
        question._record_type = schema
        return question

    @model_validator(mode="after")
    def _refuse_two_forms(self) -> Self:
        if self.choices and self.json_schema is not None:
            raise ValueError("give either choices or a schema")
        if self.other not in (None, *(self.choices or ())):
            raise ValueError(f"other is {self.other!r}, which is not one of the choices")
        return self

    @property
    def record_type(self) -> type[BaseModel] | None:
        """The pydantic model that was given as its schema."""
        return None if self.json_schema is None else self._record_type

    @property
    def identity(self) -> list[object]:
        """All that decides the answer, for a request's id. Saved replies hold these, so they must stay as they are."""
        plain: list[object] = [self.text, self.choices, self.max_tokens, *filter(None, [self.other])]
        if self.system is None and self.json_schema is None:
            return plain
        return [*plain, self.system, json.dumps(self.json_schema)]  # as text, since the order of its fields matters

    def body(self, url: str, kind: Kind, detail: Detail) -> Json:
        """The picture comes first, so that questions share its KV. Listing the choices would cost accuracy."""
        source = {"url": url, "detail": detail}
        content = [{"type": f"{kind}_url", f"{kind}_url": source}, {"type": "text", "text": self.text}]
        system = [{"role": "system", "content": self.system}] if self.system else []
        return {"messages": [*system, {"role": "user", "content": content}], **self._goal()}

    def _goal(self) -> Json:
        if self.choices:
            return {"structured_outputs": {"classify": {"choices": list(self.choices), "other": self.other}}}
        if self.json_schema is None:
            return {"max_tokens": self.max_tokens}
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.json_schema}}
        return {"max_tokens": self.max_tokens, "response_format": form}


class _QuestionFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    system: Text | None = None
    question: list[Question]


GivenQuestion = str | Mapping[str, Any] | os.PathLike[str]  # a text, a `[[question]]` table, or a file of those


def gather_questions(asked: Iterable[GivenQuestion], system: str | None = None, **form: Any) -> list[Question]:
    """`form`, such as `choices`, is for the plain texts. `system` is for all, and an empty one removes a file's."""
    questions, has_texts = list[Question](), False
    for given in asked:
        if isinstance(given, os.PathLike):
            questions += read_questions(Path(given))
        elif isinstance(given, str) and given.endswith(".toml") and Path(given).is_file():
            raise SetupError(f"{given} is a file: give it as --questions {given}, or in Python as a Path")
        else:
            has_texts |= not isinstance(given, Mapping)
            questions += questions_in([given if isinstance(given, Mapping) else {"text": given, **form}])
    if not has_texts and any(value is not None for value in form.values()):
        raise SetupError("--choices and --max-tokens need a QUESTION on the command line; a file gives its own")
    if not questions:
        raise SetupError("there is no question: give one after the sources, or --questions FILE.toml")
    if system is not None:
        questions = [question.model_copy(update={"system": system.strip() or None}) for question in questions]
    return list(dict.fromkeys(questions))


def questions_in(tables: Sequence[Mapping[str, Any]], system: str | None = None) -> list[Question]:
    """Each table is what a file has under `[[question]]`."""
    try:
        return [Question.model_validate({"system": system, **table}) for table in tables]
    except ValidationError as error:
        raise SetupError(f"bad question: {describe(error)}") from None


def read_questions(path: Path) -> list[Question]:
    try:
        file = _QuestionFile.model_validate(read_toml(path))
    except ValidationError as error:
        form = "Each [[question]], counted from 0, has a text, and may have a name, max_tokens, and choices or a schema"
        raise SetupError(f"{path}: {describe(error)}. {form}.") from None
    return [question.model_copy(update={"system": question.system or file.system}) for question in file.question]


def split_choices(listed: str) -> list[str]:
    """At commas, except within double quotes."""
    return next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))


class Template:
    """Parsed once, so that nothing in a cell is ever taken for a placeholder."""

    def __init__(self, question: Question, tables: Mapping[str, Collection[str]]) -> None:
        """`tables` has each table's columns by its name. Without any, braces mean nothing."""
        self.question, self._texts, self.columns = question, [""], list[str]()
        columns = {column for own in tables.values() for column in own}
        end = 0
        for match in _BRACES.finditer(question.text) if tables else ():
            name = match[2] or match[1][1:-1]
            if find_column(name, columns) or _NAME.fullmatch(name):
                self._texts[-1] += question.text[end : match.start()] + (match[1] or "")
                end = match.end()
                if match[2]:
                    self.columns.append(_checked(find_column(name, columns) or name, tables))
                    self._texts.append("")
        self._texts[-1] += question.text[end:]
        self._plain = question.model_copy(update={"text": self._texts[0]})

    def about(self, cells: Mapping[str, object]) -> Question:
        return self._plain.model_copy(update={"text": self.text_about(cells)}) if self.columns else self._plain

    def text_about(self, cells: Mapping[str, object]) -> str:
        text = self._texts[0]
        for column, after in zip(self.columns, self._texts[1:], strict=True):
            text += as_text(cells.get(column)) + after
        return text


def _checked(column: str, tables: Mapping[str, Collection[str]]) -> str:
    for name, columns in tables.items():
        if column not in columns:
            raise SetupError(
                f"a question has {{{column}}}, but the columns of {name} are {listed(columns)}. "
                f"For the braces themselves, write {{{{{column}}}}}."
            )
    return column
