"""A question: as users give it, and as the body of a request."""

import csv
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    PositiveInt,
    PrivateAttr,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..configs.errors import SetupError, describe
from ..configs.files import read_toml
from ..configs.settings import Detail
from ..pipeline.formats import MAX_CHOICES, other_among
from ..pipeline.responses import Json
from ..storage.reader import is_local
from .cells import as_text, find_column
from .rows import Row
from .sources.objects import row_of
from .sources.references import Reference

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


class Example(BaseModel):
    """The model sees it as an earlier turn of the chat."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    media: Annotated[tuple[Text | Path, ...], BeforeValidator(_as_list), Field(min_length=1)]
    answer: Annotated[Text, BeforeValidator(as_text)]
    text: Text | None = None  # in place of the question's
    _rows: list[Row] = PrivateAttr()

    @model_validator(mode="after")
    def _find_media(self, info: ValidationInfo) -> Self:
        """The context is the folder that paths are relative to."""
        self._rows = getattr(self, "_rows", None) or [
            _example_row(str(it), info.context or Path()) for it in self.media
        ]
        return self


def _example_row(name: str, folder: Path) -> Row:
    if is_local(name) and not name.startswith("file://"):
        if not os.path.isfile(file := folder / Reference.parse(name, folder).file):  # noqa: PTH113
            raise ValueError(f"there is no file {file}")
        name = str(folder / name)
    return row_of(name, name, ("image", "video"))


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, populate_by_name=True)

    text: Text
    choices: Annotated[tuple[Text, ...], Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    other: Text | None = None  # the choice that stands for all that the rest do not cover, whatever its name
    max_tokens: PositiveInt | None = None
    name: Text | None = None  # of its column in a wide table
    json_schema: dict[str, JsonValue] | None = Field(default=None, alias="schema")  # pydantic has taken `schema`
    system: Text | None = None
    # It is asked only where each of these earlier questions got that answer, or one of those.
    when: dict[Text, Annotated[tuple[str | bool | int | float, ...], BeforeValidator(_as_list)]] = {}
    truth: Text | None = None  # the column that has the right answers
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None  # the least probability at which the first choice wins
    examples: tuple[Example, ...] = Field(default=(), alias="example")
    _record_type: type[BaseModel] | None = PrivateAttr(None)
    _wants_probability: bool = PrivateAttr(False)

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
        if self.threshold and len(self.choices or ()) != 2:
            raise ValueError("a threshold needs exactly two choices")
        for example in self.examples if self.choices else ():
            if not find_column(example.answer.removesuffix("."), [it.removesuffix(".") for it in self.choices or ()]):
                raise ValueError(f"an example's answer is {example.answer!r}, which is not one of the choices")
        return self

    @property
    def rest(self) -> str | None:
        """The choice that stands for all that the others do not cover."""
        place = other_among(choices := self.choices or (), self.other)
        return None if place is None else choices[place]

    def with_probability(self) -> Self:
        """A copy whose answers have a probability, though it has no choices."""
        (copy := self.model_copy())._wants_probability = True
        return copy

    def weighed(self, shares: Sequence[float]) -> Sequence[float]:
        """The choices' probabilities, shifted so that the one which the threshold picks is the larger."""
        if not self.threshold:
            return shares
        first, second = shares[0] * (1 - self.threshold), (1 - shares[0]) * self.threshold
        return [first / (first + second), second / (first + second)]

    @property
    def record_type(self) -> type[BaseModel] | None:
        """The pydantic model that was given as its schema."""
        return None if self.json_schema is None else self._record_type

    @property
    def identity(self) -> list[object]:
        """All that decides the answer, for a request's id. Saved replies hold these, so they must stay as they are."""
        plain: list[object] = [self.text, self.choices, self.max_tokens, *filter(None, [self.other])]
        if self.system is None and self.json_schema is None and not self.examples:
            return plain
        examples = [[list(map(str, it.media)), it.text, it.answer] for it in self.examples]
        return [*plain, self.system, json.dumps(self.json_schema), *examples]  # The order of a schema's fields matters.

    def body(self, media: Sequence[Row], detail: Detail) -> Json:
        """All rows share the KV of the examples, and a row's questions that of its pictures, so those come first.

        Listing the choices would cost accuracy.
        """
        messages: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        for it in self.examples:
            messages += [_asking(it._rows, it.text or self.text, detail), {"role": "assistant", "content": it.answer}]
        return {"messages": [*messages, _asking(media, self.text, detail)], **self._goal()}

    def _goal(self) -> Json:
        if self.choices:
            return {"structured_outputs": {"classify": {"choices": list(self.choices), "other": self.other}}}
        goal: Json = {"max_tokens": self.max_tokens} | ({"logprobs": True} if self._wants_probability else {})
        if self.json_schema is None:
            return goal
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.json_schema}}
        return goal | {"response_format": form}


class Check(Question):
    """An earlier question again, followed by "Is it ANSWER?"."""

    subject: int  # that question's place

    @classmethod
    def of(cls, question: Question, place: int) -> Self:
        return cls(text=question.text, system=question.system, choices=("Yes", "No"), subject=place)

    def _goal(self) -> Json:
        return {"structured_outputs": {"choice": list(self.choices or ())}}


def _asking(media: Sequence[Row], text: str, detail: Detail) -> Json:
    parts = [{"type": f"{it.kind}_url", f"{it.kind}_url": {"url": it.url, "detail": detail}} for it in media]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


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
        file = _QuestionFile.model_validate(read_toml(path), context=path.parent)
    except ValidationError as error:
        form = "Each [[question]], counted from 0, has a text, and may have a name, max_tokens, and choices or a schema"
        raise SetupError(f"{path}: {describe(error)}. {form}.") from None
    return [question.model_copy(update={"system": question.system or file.system}) for question in file.question]


def split_choices(listed: str) -> list[str]:
    """At commas, except within double quotes."""
    return next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
