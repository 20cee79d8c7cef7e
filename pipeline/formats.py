"""The forms that a request can ask its answer to take, and the grammars that enforce them."""

import contextlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from llguidance import regex_to_lark
from pydantic import BeforeValidator, Field, model_validator

from ..configs.errors import RequestError
from ..engine.grammars import MAX_GRAMMAR_CHARACTERS, grammar_fault
from ..engine.tasks import Grammar
from .records import Label, Record, Text

MAX_CHOICES = 1000
# The time of one mask grows with the square of these two, and a worker's step waits for it.
_MAX_PATTERN_CHARACTERS = 4096
_MAX_PROPERTIES = 1000
# With fixed spacing, all punctuation is forced and costs no decode step, and no answer can loop on white space.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OTHER_NAMES = ("other", "none")  # If a question has both, the first stands for the rest.
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")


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


class Classification(Record):
    """Choices as people mean them, where `choice` takes them as they are spelled."""

    choices: list[Label] = Field(min_length=2, max_length=MAX_CHOICES)
    other: Text | None = None

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if not all(map(str.strip, self.choices)) or len(set(self.choices)) < len(self.choices):
            raise ValueError("a choice is empty, or is there twice")
        if self.other not in (None, *self.choices):
            raise ValueError("other must be one of the choices")
        return self


def other_among(choices: Sequence[str], named: str | None) -> int | None:
    """The place of the choice that stands for all that the rest do not cover."""
    if named is not None:
        return choices.index(named)
    folded = [choice.strip().casefold() for choice in choices]
    return next((folded.index(name) for name in _OTHER_NAMES if name in folded), None)


class StructuredOutputs(Record):
    """vLLM's way, with `classify` added."""

    choice: list[Text] | None = Field(None, min_length=1, max_length=MAX_CHOICES)
    classify: Classification | None = None
    json_schema: Schema | None = Field(None, alias="json")
    regex: Text | None = None

    @model_validator(mode="after")
    def _check_one_form(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give one of choice, classify, json and regex")
        return self

    def grammar(self, lead: str) -> Grammar:
        if self.regex is None:
            return _json_grammar(self.json_schema or {}, lead, "structured_outputs.json")
        _check_size(len(self.regex), _MAX_PATTERN_CHARACTERS, "characters", "structured_outputs.regex")
        return checked_grammar(f"/{regex_to_lark(self.regex, use_ascii='d')}/", lead, "structured_outputs.regex")


def _json_grammar(schema: dict[str, Any], lead: str, field: str) -> Grammar:
    return checked_grammar(json_rule(schema, lead, field), lead, field)


def json_rule(schema: dict[str, Any], lead: str, field: str) -> str:
    def checked(part: dict[str, Any]) -> dict[str, Any]:
        if isinstance(properties := part.get("properties"), dict):
            _check_size(len(properties), _MAX_PROPERTIES, "properties in one object", field)
        for pattern in [part.get("pattern"), *part]:  # The names in `patternProperties` are patterns too.
            if isinstance(pattern, str):
                _check_size(len(pattern), _MAX_PATTERN_CHARACTERS, "characters in a pattern or name", field)
        return part

    text = json.dumps(schema | {"x-guidance": _JSON_STYLE})
    _check_size(len(text), MAX_GRAMMAR_CHARACTERS, "characters", field)
    json.loads(text, object_hook=checked)
    if grammar_fault(_source(f"%json {text}", lead)):
        with contextlib.suppress(RecursionError):  # Then the first fault is reported.
            text = json.dumps(_enforceable(schema) | {"x-guidance": _JSON_STYLE})
    return f"%json {text}"


def _check_size(size: int, limit: int, unit: str, field: str) -> None:
    if size > limit:
        raise RequestError(f"{field}: it has {size} {unit}, and the limit is {limit}", code="invalid_grammar")


def _source(answer: str, lead: str) -> str:
    return f"start: {json.dumps(lead) if lead else ''} answer\nanswer: {answer}"


def checked_grammar(answer: str, lead: str, field: str) -> Grammar:
    if fault := grammar_fault(source := _source(answer, lead)):
        raise RequestError(f"{field} is not supported: {fault}", code="invalid_grammar")
    return Grammar(source, lead)


def _enforceable(schema: Any) -> Any:
    """A copy without unknown formats, which JSON Schema says to ignore, or branches of `anyOf` that are refused."""
    if isinstance(schema, list):
        return [_enforceable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept = schema | {name: _enforceable(schema[name]) for name in _SCHEMAS if name in schema}
    for name in _MAPS_OF_SCHEMAS:
        if isinstance(members := kept.get(name), dict):
            kept[name] = {key: _enforceable(member) for key, member in members.items()}
    if isinstance(kept.get("format"), str) and _is_refused(json.dumps({"type": "string", "format": kept["format"]})):
        del kept["format"]
    if isinstance(branches := kept.get("anyOf"), list):
        usable = [branch for branch in branches if not _is_refused(_without_references(branch))]
        # With only null left, every answer would be null, so the schema had better be refused.
        if any(not isinstance(branch, dict) or branch.get("type") != "null" for branch in usable):
            kept["anyOf"] = usable
    return kept


def _without_references(branch: Any) -> str:
    """A branch is judged by its own keywords. A fault in what it refers to is the whole schema's."""
    return json.dumps(json.loads(json.dumps(branch), object_hook=lambda part: {} if "$ref" in part else part))


@lru_cache(maxsize=256)
def _is_refused(schema: str) -> bool:
    return schema.startswith("{") and bool(grammar_fault(f"start: %json {schema}"))
