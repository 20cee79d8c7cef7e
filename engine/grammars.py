"""Which tokens a grammar allows next, by llguidance."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ..configs.errors import RequestError
from ..models.registry import Model

# llguidance's own limits bound the time of a compilation and of each mask. A verbose error would repeat the grammar.
LIMITS = LLParserLimits(verbose_errors=False)
_MAX_COMPILED = 32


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
        """[vocabulary]"""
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
            cause = self._matcher.get_error().partition("\n")[0][:300]
            raise RequestError(f"the schema or regex cannot be followed: {cause}", code="invalid_grammar")


class Grammars:
    """Compiles beside the engine's steps, so that no other request waits for it, and keeps the results."""

    def __init__(self, model: Model) -> None:
        self._model, self._thread = model, ThreadPoolExecutor(1, "grammar")
        self._compiled: LRUCache[str, Future[Matcher]] = LRUCache(_MAX_COMPILED)

    def compile(self, source: str) -> Future[Matcher]:
        """A matcher at the grammar's start, which callers copy."""
        if source not in self._compiled:
            self._compiled[source] = self._thread.submit(self._compile, source)
        return self._compiled[source]

    def _compile(self, source: str) -> Matcher:
        return Matcher(LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS), self._tokenizer.vocab_size)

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
