"""A question as a request, and a response as an answer."""

import csv
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, ValidationError, field_validator

from ..configs.errors import SetupError, describe
from ..configs.settings import Detail
from ..media.reader import media_name
from ..models.layout import Kind
from ..pipeline.formats import MAX_CHOICES
from ..pipeline.responses import Json

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Question(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    text: Text
    choices: Annotated[tuple[Text, ...], Field(min_length=2, max_length=MAX_CHOICES)] | None = None
    max_tokens: PositiveInt | None = None

    @field_validator("choices")
    @classmethod
    def _refuse_repeats(cls, choices: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if choices and len(set(choices)) < len(choices):
            raise ValueError(f"{max(choices, key=choices.count)!r} is there twice")
        return choices

    def body(self, url: str, kind: Kind, detail: Detail | None = None) -> Json:
        """The picture comes first, so that questions share its KV. Listing the choices would cost accuracy."""
        source = {"url": url, "detail": detail or "auto"}
        content = [{"type": f"{kind}_url", f"{kind}_url": source}, {"type": "text", "text": self.text}]
        goal = (
            {"structured_outputs": {"choice": list(self.choices)}} if self.choices else {"max_tokens": self.max_tokens}
        )
        return {"messages": [{"role": "user", "content": content}], **goal}


@dataclass(frozen=True)
class Answer:
    """Either `answer` or `error` is None."""

    file: str
    question: str
    answer: str | None = None
    probability: float | None = None  # among the choices, if there are any
    error: str | None = None

    @classmethod
    def given(cls, file: str, question: Question, response: Json) -> Self:
        reply = response["choices"][0]
        probability = max((choice["prob"] for choice in reply.get("choice_logprobs") or []), default=None)
        return cls(file, question.text, reply["message"]["content"].strip(), probability)

    @classmethod
    def failed(cls, file: str, question: Question, url: str, message: str) -> Self:
        return cls(file, question.text, error=message.replace(media_name(url), file))


class _QuestionFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    question: list[Question]


def questions_from(texts: Sequence[str], choices: Sequence[str] | None, max_tokens: int | None) -> list[Question]:
    try:
        return [Question.model_validate({"text": text, "choices": choices, "max_tokens": max_tokens}) for text in texts]
    except ValidationError as error:
        raise SetupError(f"bad question: {describe(error)}") from None


def read_questions(path: Path) -> list[Question]:
    try:
        return _QuestionFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig"))).question
    except ValidationError as error:
        form = "Each [[question]], counted from 0, has a text, and may have choices or max_tokens."
        raise SetupError(f"{path}: {describe(error)}. {form}") from None
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path} as TOML in UTF-8: {error}") from None


def split_choices(listed: str) -> list[str]:
    """At commas, except within double quotes."""
    return next(csv.reader([" ".join(listed.splitlines())], skipinitialspace=True))
