"""Chat templates, run in Jinja's sandbox as transformers runs them. Some, like Qwen3-VL's, drop system messages."""

import json
import secrets
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from cachetools import LRUCache
from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..configs.errors import RequestError, SetupError

_plain_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
History = list[dict[str, Any]]  # messages as a template gets them, in which a developer's has the role `system`
Render = Callable[[History], str]

# Digits pass through whatever a template does to case or quoting, and no request can hold these by design.
_MARK = f"{secrets.randbits(96):030}"


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options) if ensure_ascii or options else _plain_json(value)


_SANDBOX = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals["raise_exception"] = _raise_exception


class ChatTemplate:
    """The template in force, and a bounded cache of compiled ones by their text. Safe across threads."""

    def __init__(self, text: str, max_compiled: int = 8) -> None:
        self._lock = threading.Lock()
        self._compiled: LRUCache[str, Template] = LRUCache(max_compiled)
        self._hits = self._misses = 0
        self.replace(text)

    def replace(self, text: str) -> None:
        try:
            _SANDBOX.parse(text)
        except TemplateSyntaxError as error:
            raise SetupError(f"the chat template has an error on line {error.lineno}: {error.message}") from None
        with self._lock:
            self.text = text
            self._compiled.clear()

    def render(self, text: str | None = None, /, **variables: object) -> str:
        """Renders `text`, or else the template in force."""
        try:
            return self._compile(text).render(variables)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"the chat template failed: {error}", code="template_error") from None

    def take_counts(self) -> tuple[int, int]:
        """Hits and misses since the last call."""
        with self._lock:
            counts, self._hits, self._misses = (self._hits, self._misses), 0, 0
        return counts

    def _compile(self, text: str | None) -> Template:
        with self._lock:
            text = self.text if text is None else text
            if text in self._compiled:
                self._hits += 1
                return self._compiled[text]
            self._misses += 1
            template = self._compiled[text] = _SANDBOX.from_string(text)
            template.globals = dict(template.globals)  # each render copies them, which is slow from Jinja's ChainMap
            return template


def keep_system_messages(history: History, render: Render, continues_last: bool) -> History:
    """`history` itself if the template writes all of its system messages, and else with them joined at its start."""
    if (dropped := _first_dropped(history, render)) is None:
        return history
    fault = f"messages.{dropped}: the chat template would drop text of this system or developer message"
    system = [message for message in history if message["role"] == "system"]
    has_media = any(part["type"] != "text" for message in system for part in message["content"])
    if has_media or (continues_last and history[-1]["role"] == "system"):  # Moving these would change their meaning.
        raise RequestError(f"{fault}: put its text in the first message", code="template_error")
    text = "\n\n".join("".join(part["text"] for part in message["content"]) for message in system)
    joined = [system[0] | {"content": [{"type": "text", "text": text}]}]
    joined += [message for message in history if message["role"] != "system"]
    if _first_dropped(joined, render) is not None:
        raise RequestError(f"{fault}: put its text in a user message", code="template_error")
    return joined


def _first_dropped(history: History, render: Render) -> int | None:
    """Marks the end of each system text, since the same words may stand elsewhere in the prompt."""
    owners: list[int] = []  # for each mark, the index of its message

    def marked(part: dict[str, str], index: int) -> dict[str, str]:
        if not part.get("text", "").strip():
            return part
        owners.append(index)
        return part | {"text": f"{part['text']}{_MARK}{len(owners) - 1:09}"}

    probe = [
        message | {"content": [marked(part, index) for part in message["content"]]}
        if message["role"] == "system"
        else message
        for index, message in enumerate(history)
    ]
    try:
        written = {after[:9] for after in render(probe).split(_MARK)[1:]} if owners else set()
    except RequestError:  # Qwen3.5's refuses a later one outright.
        if not any(owners):
            raise
        return next(filter(None, owners))
    return next((index for number, index in enumerate(owners) if f"{number:09}" not in written), None)
