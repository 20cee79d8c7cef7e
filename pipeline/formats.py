"""The forms that a request can ask its answer to take, and the grammars that enforce them."""

import json
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from llguidance import LLMatcher, regex_to_lark
from pydantic import BeforeValidator, Field, model_validator

from ..configs.errors import RequestError
from ..engine.grammars import LIMITS
from ..engine.tasks import Grammar
from .records import Record, Text

MAX_CHOICES = 1000
MAX_GRAMMAR_CHARACTERS = 100_000
# With fixed spacing, all punctuation is forced and costs no decode step, and no answer can loop on white space.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _parse_text(value: Any) -> Any:
    """vLLM takes a schema as text too."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("is nested too deeply") from None


Schema = Annotated[dict[str, Any], BeforeValidator(_parse_text)]


class NamedSchema(Record):
    harmless = frozenset({"name", "description", "strict"})  # The model sees no schema, and each is kept strictly.

    json_schema: Schema = Field(alias="schema")


class ResponseFormat(Record):
    """OpenAI's way to ask."""

    type: Literal["json_schema", "json_object"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema needs the field json_schema, and no other type takes it")
        return self

    def grammar(self, lead: str) -> Grammar:
        schema = self.json_schema.json_schema if self.json_schema else {"type": "object"}
        return _json_grammar(schema, lead, "response_format")


class StructuredOutputs(Record):
    """vLLM's way."""

    choice: list[Text] | None = Field(None, min_length=1, max_length=MAX_CHOICES)
    json_schema: Schema | None = Field(None, alias="json")
    regex: Text | None = None

    @model_validator(mode="after")
    def _check_one_form(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of choice, json and regex")
        return self

    def grammar(self, lead: str) -> Grammar:
        if self.regex is None:
            return _json_grammar(self.json_schema or {}, lead, "structured_outputs.json")
        _check_size(self.regex, "structured_outputs.regex")
        return _grammar(f"/{regex_to_lark(self.regex, use_ascii='d')}/", lead, "structured_outputs.regex")


def _json_grammar(schema: dict[str, Any], lead: str, field: str) -> Grammar:
    _check_size(text := json.dumps(schema | {"x-guidance": _JSON_STYLE}), field)
    return _grammar(f"%json {text}", lead, field)


def _check_size(text: str, field: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"{field}: it has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}"
        raise RequestError(message, code="invalid_grammar")


def _grammar(answer: str, lead: str, field: str) -> Grammar:
    source = f"start: {json.dumps(lead) if lead else ''} answer\nanswer: {answer}"
    if fault := _fault(source):
        raise RequestError(f"{field} is not supported: {fault}", code="invalid_grammar")
    return Grammar(source, lead)


@lru_cache(maxsize=64)
def _fault(source: str) -> str:
    """Found here, so that a worker never meets it."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    return messages[0][:300] if is_error else ""
