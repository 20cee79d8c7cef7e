"""Tool calls. One that is demanded is an answer that keeps to the tool's schema, so any model can make it.

A model can choose for itself only if its template has tools. Those that we run then write a call between two tags:
as JSON, or as further tags with one for each argument.
"""

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from ..configs.errors import RequestError
from ..engine.tasks import Grammar
from .formats import Schema, checked_grammar, json_rule
from .records import Label, Record

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_TAGGED = re.compile(f"{OPENING}(.*?){CLOSING}", re.DOTALL)
FUNCTION_TAG = "<function="
_TAGGED_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_TAGGED_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template itself writes those
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class FunctionName(Record):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")


class Function(FunctionName):
    harmless = frozenset({"strict"})  # A demanded call always keeps to its schema.

    description: str | None = None
    parameters: Schema = _NO_PARAMETERS


class Tool(Record):
    type: Literal["function"]
    function: Function


class NamedChoice(Record):
    type: Literal["function"]
    function: FunctionName


class Invocation(Record):
    harmless = frozenset({"parsed_arguments"})  # the `openai` client's copy

    name: Label
    arguments: str


class ToolCall(Record):
    """One that the assistant made earlier in the chat."""

    harmless = frozenset({"id", "index"})

    type: Literal["function"] = "function"
    function: Invocation

    @property
    def text(self) -> str:
        return _opening_of(self.function.name) + self.function.arguments + "}"

    def for_template(self, as_tags: bool) -> dict[str, Any]:
        """A template that writes the arguments as tags needs them parsed, and would drop a text without a word."""
        call = self.model_dump()
        if as_tags:
            with contextlib.suppress(ValueError, RecursionError):
                call["function"]["arguments"] = json.loads(self.function.arguments or "{}")
            if not isinstance(call["function"]["arguments"], dict):
                raise RequestError(f"tool_calls: the arguments of {self.function.name} must be a JSON object")
        return call


@dataclass(frozen=True)
class Calling:
    """The tools that an answer may call."""

    functions: tuple[Function, ...]
    is_demanded: bool
    is_parallel: bool

    def grammar(self, lead: str) -> Grammar:
        """Where there is only one tool, the model need not spell its name."""
        rules = [json_rule(it.parameters or _NO_PARAMETERS, lead, f"tools: {it.name}") for it in self.functions]
        if len(rules) == 1:
            return checked_grammar(rules[0], lead, "tools")
        calls = (f'{json.dumps(_opening_of(it.name))} tool{at} "}}"' for at, it in enumerate(self.functions))
        return checked_grammar(
            " | ".join(calls) + "".join(f"\ntool{at}: {it}" for at, it in enumerate(rules)), lead, "tools"
        )

    def choice(self, choice: dict[str, Any], call_id: str) -> dict[str, Any]:
        """A chat completion's, with the calls taken out of its text. A call that is cut or malformed stays text."""
        text, calls = choice["message"]["content"], list[tuple[str, str]]()

        def take(found: str) -> bool:
            try:
                call = self._of_tags(found) or json.loads(found)
                if is_call := call["name"] in [it.name for it in self.functions] and isinstance(
                    call["arguments"], dict
                ):
                    calls.append((call["name"], json.dumps(call["arguments"], ensure_ascii=False)))
            except (ValueError, LookupError, TypeError, RecursionError):
                return False
            return is_call

        if choice["finish_reason"] != "stop":
            return choice
        if not self.is_demanded:
            text = _TAGGED.sub(lambda found: "" if take(found[1]) else found[0], text)
        elif len(self.functions) == 1:
            text, calls = "", [(self.functions[0].name, text.strip())]
        elif take(text):
            text = ""
        made = [
            {"id": f"call_{call_id}{at}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for at, (name, arguments) in enumerate(calls if self.is_parallel else calls[:1])
        ]
        message = choice["message"] | {"content": text.strip() or None, "tool_calls": made}
        return choice | {"message": message, "finish_reason": "tool_calls"} if made else choice

    def _of_tags(self, text: str) -> dict[str, Any] | None:
        """An argument is JSON, unless the tool's schema allows it to be a text."""
        if not (found := _TAGGED_FUNCTION.fullmatch(text)) or _TAGGED_ARGUMENT.sub("", found[2]).strip():
            return None
        schemas: Any = {it.name: it.parameters for it in self.functions}[found[1]].get("properties", {})
        arguments = {}
        for name, value in _TAGGED_ARGUMENT.findall(found[2]):
            arguments[name] = value
            if not _may_be_text(schemas.get(name)):
                with contextlib.suppress(ValueError):
                    arguments[name] = _PYTHON_WORDS[value] if value in _PYTHON_WORDS else json.loads(value)
        return {"name": found[1], "arguments": arguments}


def _may_be_text(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    kinds = schema.get("type", [])
    return "string" in ([kinds] if isinstance(kinds, str) else kinds) or any(map(_may_be_text, schema.get("anyOf", ())))


def _opening_of(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '
