"""Chat templates, run in Jinja's sandbox with the helpers that transformers gives them."""

import json
import threading
from typing import Any, NoReturn

from cachetools import LRUCache
from jinja2 import Template, TemplateError, TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..configs.errors import RequestError, SetupError

_plain_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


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
