"""Notices that an answer has fallen into a loop."""

import re

import numpy as np

from .tasks import Repetition

_LOCATION = b"<loc_"
_COORDINATE = re.compile(_LOCATION + rb"\d+")
_BOX = re.compile(rb"<loc_(\d{1,9})>" * 4)
_MAX_BOX_BYTES = 64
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
        self._places = _Places()

    def add(self, spelling: bytes) -> int | None:
        """Takes the next token. If it completes a loop, returns the place of the first token that only repeats."""
        self._seen += 1
        if self._rule.doctags:
            self._places.add(spelling)
            if not (spelling := self._without_coordinates(spelling)):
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
        """Pages do repeat cells and rows, what has no words, and anything at all in different places."""
        pattern = b"".join(spelling for _, spelling in self._compared[-size:]).decode(errors="replace")
        before, bracket, after = pattern.partition("<")
        pattern = bracket + after + before  # It may have begun inside a tag.
        has_words = any(character.isalnum() for character in _TAG.sub("", pattern))
        is_common = bool(_CELL.search(pattern)) or not has_words
        are_few = bool(self._matches[size - 1] < size * _MAX_REAL_COPIES)
        taken_in_a_row = self._places.equal_in_a_row if are_few else self._places.overlapping_in_a_row
        has_new_places = _LOCATION.decode() in pattern and taken_in_a_row < self._rule.min_count - 1
        return has_new_places or (is_common and are_few)


class _Places:
    """Counts how many of the latest boxes on a page lie where an earlier box does."""

    def __init__(self) -> None:
        self.equal_in_a_row = self.overlapping_in_a_row = 0
        self._boxes = np.zeros((0, 2, 2), int)  # [box, corner, axis]
        self._text = b""

    def add(self, spelling: bytes) -> None:
        self._text = self._text[-_MAX_BOX_BYTES:] + spelling
        if not (found := _BOX.search(self._text)):
            return
        self._text = self._text[found.end() :]
        box = np.sort(np.reshape([int(side) for side in found.groups()], (2, 2)), 0)
        # Two boxes overlap if each holds the other's centre, which a form and one of its fields do not.
        distances = np.abs(self._boxes.mean(1) - box.mean(0))
        reaches = np.minimum(np.ptp(self._boxes, 1), np.ptp(box, 0)) / 2
        self.overlapping_in_a_row = self.overlapping_in_a_row + 1 if (distances <= reaches).all(1).any() else 0
        self.equal_in_a_row = self.equal_in_a_row + 1 if (self._boxes == box).all((1, 2)).any() else 0
        self._boxes = np.append(self._boxes, [box], 0)
