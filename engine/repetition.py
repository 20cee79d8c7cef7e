"""Notices that an answer has fallen into a loop."""

import re

import numpy as np

from .tasks import Repetition

_LOCATION = b"<loc_"
_COORDINATE = re.compile(_LOCATION + rb"\d+")
_TAG = re.compile(r"<[^<>]*>")
_CELL = re.compile(r"<([felux]cel|[cr]hed|srow|nl)>")
# What a real page can hold: a dotted leader is shorter than the first, and rows and columns are fewer than the second.
_MAX_REAL_RUN_TOKENS = 512
_MAX_REAL_COPIES = 100


class RepetitionDetector:
    """For each size of pattern, it counts how many tokens in a row have equalled the one that far before them."""

    def __init__(self, rule: Repetition) -> None:
        self._rule = rule
        self._sizes = np.arange(1, rule.max_pattern_size + 1)
        self._recent = np.full(rule.max_pattern_size, -1)  # the newest first, each as the number of its spelling
        self._matches = np.zeros(rule.max_pattern_size, int)
        self._matches_needed = np.maximum(self._sizes * rule.min_count, _MAX_REAL_RUN_TOKENS * rule.doctags)
        self._matches_needed -= self._sizes
        self._numbers: dict[bytes, int] = {}
        self._compared: list[tuple[int, bytes]] = []  # each token's place in the answer, and its spelling
        self._seen, self._tail = 0, b""

    def add(self, spelling: bytes) -> int | None:
        """Takes the next token. If it completes a loop, returns the place of the first token that only repeats."""
        self._seen += 1
        if self._rule.doctags and not (spelling := self._without_coordinates(spelling)):
            return None
        self._compared.append((self._seen - 1, spelling))
        number = self._numbers.setdefault(spelling, len(self._numbers))
        self._matches = (self._matches + 1) * (self._recent == number)
        self._recent[1:], self._recent[0] = self._recent[:-1], number
        shortest = self._rule.min_pattern_size
        sizes = self._sizes[(self._matches >= self._matches_needed) & (self._sizes >= shortest)]
        if not len(sizes) or (self._rule.doctags and self._may_be_real(int(sizes[0]))):
            return None
        return self._compared[-int(self._matches[sizes[0] - 1])][0]

    def _without_coordinates(self, spelling: bytes) -> bytes:
        """A `<loc_N>` is one token of some models, and several of others."""
        text = _COORDINATE.sub(_LOCATION, self._tail + spelling)
        spelling, self._tail = text[len(self._tail) :], text[-len(_LOCATION) :]
        return spelling

    def _may_be_real(self, size: int) -> bool:
        """Pages do repeat cells and rows, and what has no words, such as pictures and lines to write on."""
        pattern = b"".join(spelling for _, spelling in self._compared[-size:]).decode(errors="replace")
        before, bracket, after = pattern.partition("<")
        pattern = bracket + after + before  # It may have begun inside a tag.
        has_words = any(character.isalnum() for character in _TAG.sub("", pattern))
        is_common = bool(_CELL.search(pattern)) or not has_words
        return is_common and bool(self._matches[size - 1] < size * _MAX_REAL_COPIES)
