"""A reply as its user sees it."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from pydantic import ValidationError

from ..configs.errors import describe
from ..configs.settings import StageName
from ..pipeline.replies import error_message
from ..pipeline.responses import Json
from ..storage.reader import media_name
from .questions import Question
from .rows import Row


@dataclass(frozen=True)
class Answer:
    """Either `answer` or `error` is None, and both are if the question was skipped."""

    file: str
    question: str
    answer: str | None = None
    probability: float | None = None  # that the model means this choice, if there are choices
    error: str | None = None
    value: Any = field(default=None, compare=False)  # parsed, if its question has a schema; None if cut or failed
    scores: dict[str, float] | None = field(default=None, compare=False)  # the probability of each choice
    cut: bool = field(default=False, compare=False)  # whether it ended at its token limit, or in a loop
    detail: StageName | None = field(default=None, compare=False)  # that gave it, if `agree` chose that

    @property
    def is_empty(self) -> bool:
        return self.answer is None and self.error is None

    @classmethod
    def of(cls, row: Row, question: Question, reply: Json, detail: StageName | None = None) -> Self:
        if not (reply["error"] or reply["response"]):
            return cls(row.name, question.text)
        if error := error_of(row, reply):
            return cls(row.name, question.text, error=error)
        choice = reply["response"]["body"]["choices"][0]
        text, cut = choice["message"]["content"].strip(), choice["finish_reason"] == "length"
        try:
            value = None if cut else text if question.json_schema is None else json.loads(text)
            if question.record_type and not cut:  # Its own validators can ask for more than its schema does.
                question.record_type.model_validate_json(text)
        except ValidationError as invalid:
            return cls(row.name, question.text, error=f"{text} is no valid {invalid.title}: {describe(invalid)}")
        except ValueError as cause:
            return cls(row.name, question.text, error=f"the answer {text!r} cannot be read as JSON: {cause}")
        scores = {score["choice"]: score["prob"] for score in choice.get("choice_logprobs") or []}
        probability = max(scores.values(), default=None)
        if tokens := (choice.get("logprobs") or {}).get("content"):
            probability = math.exp(max(-700, sum(token["logprob"] for token in tokens)))  # It stays above 0.
        if question.threshold and question.choices and detail != "probe":  # A probe is fitted to weighed answers.
            text = value = question.choices[scores[question.choices[0]] < question.threshold]
            probability = scores[text]
        return cls(row.name, question.text, text, probability, None, value, scores or None, cut, detail)


class AnsweredRow(NamedTuple):
    row: Row
    answers: dict[int, Answer]  # by the question's place; a limit may have left some out
    place: int = 0  # among the job's rows


def error_of(row: Row, reply: Json) -> str | None:
    """A file whose pages could not be counted may have an answer all the same: a saved one, or from a later read."""
    if reply["error"]:
        message = error_message(reply)
        for medium in row.media:
            message = message.replace(media_name(medium.url), medium.name) if medium.url else message
        return row.fault or message
    is_about_a_part = row.fault and any("pages" in it for it in reply["response"]["body"]["prefill_pool"]["items"][-1:])
    return row.fault if is_about_a_part else None
