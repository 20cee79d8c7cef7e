"""Which tokens a grammar allows next, by llguidance."""

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property, lru_cache

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..models.registry import Model

# llguidance's own limits bound the time of a compilation and of each mask. A verbose error would repeat the grammar.
_LIMITS = LLParserLimits(verbose_errors=False)
_MAX_COMPILED = 32
MAX_GRAMMAR_CHARACTERS = 100_000
# llguidance recurses once for each reference that it follows, and a stack overflow ends the process. This is room for
# the deepest grammar of that length. Only the pages that are touched take memory.
_STACK_BYTES = 256 << 20
_starting = threading.Lock()


@lru_cache(maxsize=2 * _MAX_COMPILED)
def grammar_fault(source: str) -> str:
    """Why a grammar cannot be compiled, or nothing. A driver asks this, so that no worker meets such a grammar."""
    is_error, messages = _compiler().submit(LLMatcher.validate_grammar_with_warnings, source, limits=_LIMITS).result()
    return _without_source(messages[0]) if is_error else ""


def _compiler() -> ThreadPoolExecutor:
    with _starting:  # The size of new stacks is the whole process's, so a second caller could put the usual one back.
        return _start_compiler()


@cache
def _start_compiler() -> ThreadPoolExecutor:
    thread, usual_bytes = ThreadPoolExecutor(1, "grammar"), threading.stack_size(_STACK_BYTES)
    try:
        thread.submit(int)  # The first job starts the thread.
    finally:
        threading.stack_size(usual_bytes)
    return thread


def _without_source(error: str) -> str:
    """An error begins with a place in our Lark, and ends by quoting it. The user has seen neither."""
    return " ".join(
        re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*|\^{2,}|<non-verbose/>", "", error, flags=re.DOTALL).split()
    )[-300:]


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher, self._vocabulary_size = matcher, vocabulary_size

    @property
    def is_complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._vocabulary_size)

    def allowed(self) -> NDArray[np.bool_]:
        """[vocabulary]: whether each token may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary_size, bitorder="little").view(np.bool_)

    def forced(self) -> list[int]:
        """The tokens that must come next, whatever the model would say."""
        return self._matcher.compute_ff_tokens()

    def advance(self, token_ids: list[int]) -> None:
        self._matcher.consume_tokens(token_ids)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = _without_source(self._matcher.get_error())
            raise RequestError(f"the schema or regex cannot be followed: {cause}", code="invalid_grammar")


class Grammars:
    """Compiles beside the engine's steps, so that no other request waits for it, and keeps the results."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._compiled: LRUCache[str, Future[Matcher]] = LRUCache(_MAX_COMPILED)

    def compile(self, source: str) -> Future[Matcher]:
        """A matcher at the grammar's start, which callers copy."""
        if source not in self._compiled:
            self._compiled[source] = _compiler().submit(self._compile, source)
        return self._compiled[source]

    def _compile(self, source: str) -> Matcher:
        return Matcher(LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS), self._tokenizer.vocab_size)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Vocabulary(self._model)), eos_token=sorted(self._model.end_tokens))


class _Vocabulary:
    """Our tokenizer in the form that llguidance takes. Through it, text that spells a special token stays text."""

    def __init__(self, model: Model) -> None:
        self._tokenizer = model.tokenizer
        self.eos_token_id, self.bos_token_id = min(model.end_tokens), None
        self.tokens = list(map(model.tokenizer.token_bytes, range(model.family.decoder.config.vocab_size)))
        self.special_token_ids = [each for each in model.tokenizer.special_ids.values() if each < len(self.tokens)]

    def __call__(self, text: bytes) -> list[int]:
        return self._tokenizer.encode_text(text.decode())
