"""A question as a request, and a response as an answer."""

import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveInt,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from ..configs.errors import SetupError, describe
from ..configs.settings import Detail
from ..configs.toml_files import read_toml
from ..media.reader import media_name
from ..models.layout import Kind
from ..pipeline.formats import MAX_CHOICES
from ..pipeline.responses import Json

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, populate_by_name=True)

    text: Text
    choices: Annotated[tuple[Text, ...], Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    other: Text | None = None  # the choice that stands for all that the rest do not cover, whatever its name
    max_tokens: PositiveInt | None = None
    name: Text | None = None  # of its column in a wide table
    json_schema: dict[str, JsonValue] | None = Field(default=None, alias="schema")  # pydantic has taken `schema`
    system: Text | None = None

    def __hash__(self) -> int:
        return hash((self.text, self.choices, self.name))

    @field_validator("choices")
    @classmethod
    def _refuse_repeats(cls, choices: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if choices and len(set(choices)) < len(choices):
            raise ValueError(f"{max(choices, key=choices.count)!r} is there twice")
        return choices

    @field_validator("json_schema", mode="before")
    @classmethod
    def _describe_model(cls, schema: object) -> object:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @model_validator(mode="after")
    def _refuse_two_forms(self) -> Self:
        if self.choices and self.json_schema is not None:
            raise ValueError("give either choices or a schema")
        if self.other not in (None, *(self.choices or ())):
            raise ValueError(f"other is {self.other!r}, which is not one of the choices")
        return self

    @property
    def identity(self) -> list[object]:
        """All that decides the answer, for a custom id. Users' saved rows hold these, so they must stay as they are."""
        plain: list[object] = [self.text, self.choices, self.max_tokens, *filter(None, [self.other])]
        if self.system is None and self.json_schema is None:
            return plain
        return [*plain, self.system, json.dumps(self.json_schema)]  # as text, since the order of its fields matters

    def body(self, url: str, kind: Kind, detail: Detail | None = None) -> Json:
        """The picture comes first, so that questions share its KV. Listing the choices would cost accuracy."""
        source = {"url": url, "detail": detail or "auto"}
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


class Reading(NamedTuple):
    """What an answer offers beyond its five fields."""

    value: Any = None
    scores: dict[str, float] | None = None
    cut: bool = False
    detail: Detail | None = None


@dataclass(frozen=True)
class Answer:
    """Either `answer` or `error` is None."""

    # Programs make rows of `asdict`, `astuple` and `vars`, so the reading has a slot that none of them sees.
    __slots__ = ("__dict__", "__weakref__", "_reading")

    file: str
    question: str
    answer: str | None = None
    probability: float | None = None  # that the model means this choice, if there are choices
    error: str | None = None

    @classmethod
    def given(cls, file: str, question: Question, response: Json, detail: Detail | None = None) -> Self:
        reply = response["choices"][0]
        text, cut = reply["message"]["content"].strip(), reply["finish_reason"] == "length"
        scores = {choice["choice"]: choice["prob"] for choice in reply.get("choice_logprobs") or []}
        try:
            value = None if cut else text if question.json_schema is None else json.loads(text)
        except ValueError as error:
            return cls(file, question.text, error=f"the answer {text!r} cannot be read as JSON: {error}")
        probability = max(scores.values(), default=None)
        return cls.read_as(Reading(value, scores or None, cut, detail), file, question.text, text, probability)

    @classmethod
    def failed(cls, file: str, question: Question, url: str, message: str) -> Self:
        return cls(file, question.text, error=message.replace(media_name(url), file))

    @classmethod
    def read_as(cls, reading: Reading, *fields: Any) -> Self:
        answer = cls(*fields)
        object.__setattr__(answer, "_reading", reading)
        return answer

    @property
    def value(self) -> Any:
        """The answer, parsed if its question has a schema. None if it was cut or failed."""
        return self._read().value

    @property
    def scores(self) -> dict[str, float] | None:
        """The probability of each choice, if there are any."""
        return self._read().scores

    @property
    def cut(self) -> bool:
        """Whether the answer ended at its token limit, or in a loop."""
        return self._read().cut

    @property
    def detail(self) -> Detail | None:
        """The detail that gave the answer, if `agree` chose it."""
        return self._read().detail

    def _read(self) -> Reading:
        return getattr(self, "_reading", None) or Reading(self.answer)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.read_as, (self._read(), *astuple(self))


class _QuestionFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    system: Text | None = None
    question: list[Question]


def questions_from(
    texts: Sequence[str],
    choices: Sequence[str] | None,
    max_tokens: int | None,
    system: str | None = None,
    schema: Json | type[BaseModel] | None = None,
) -> list[Question]:
    shared = {"choices": choices, "max_tokens": max_tokens, "system": system, "schema": schema}
    return questions_in([{"text": text, **shared} for text in texts])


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
        form = (
            "Each [[question]], counted from 0, has a text, and may have a name, max_tokens, and choices or a schema."
        )
        raise SetupError(f"{path}: {describe(error)}. {form}") from None
    return [question.model_copy(update={"system": question.system or file.system}) for question in file.question]


def split_choices(listed: str) -> list[str]:
    """At commas, except within double quotes."""
    return next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
